"""Loading models on a device: fit the memory limit, plan, load, check and pin."""
