"""Problems, launch descriptions, the Triton sources in `jit`, and a NumPy reference."""
