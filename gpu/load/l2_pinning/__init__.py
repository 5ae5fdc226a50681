"""L2 pinning on a device: choosing a scheme, and applying it as batches come."""
