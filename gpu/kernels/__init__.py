"""Launch descriptions of the kernels in `jit`. They import without Triton."""
