"""The device interface, and its two implementations: CUDA, and Triton's interpreter."""
