"""The context's set-aside for persisting lines."""

from gpu.runtime.driver import check, cu

_LIMIT = cu.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE


def set_aside_bytes() -> int:
    status, nbytes = cu.cuCtxGetLimit(_LIMIT)
    return 0 if status == cu.CUresult.CUDA_ERROR_UNSUPPORTED_LIMIT else int(check((status, nbytes)))


def resize_set_aside(nbytes: int) -> int:
    """Makes every persisting line a normal one, and returns the size granted, which is rounded up."""
    check(cu.cuCtxSynchronize())
    check(cu.cuCtxResetPersistingL2Cache())
    check(cu.cuCtxSetLimit(_LIMIT, nbytes))
    return set_aside_bytes()
