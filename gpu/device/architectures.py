"""The compute capabilities that the locked Triton and cuDNN can both target."""

import os

from gpu.errors import DeviceError

# The most shared memory that a block can have, by compute capability.
SHARED_BYTES = {
    80: 163 << 10, 86: 99 << 10, 87: 163 << 10, 89: 99 << 10, 90: 227 << 10,
    100: 227 << 10, 103: 227 << 10, 120: 99 << 10, 121: 99 << 10,
}  # fmt: skip


def usable_arch(gpu: str, arch: int) -> int:
    """The compute capability to plan and compile for: the GPU's own, or an 8.x that TRITON_OVERRIDE_ARCH
    names. Raises DeviceError for one that cannot be targeted."""
    if arch not in SHARED_BYTES:
        known = ", ".join(f"{each / 10:.1f}" for each in SHARED_BYTES)
        raise DeviceError(
            f"{gpu} has compute capability {arch / 10:.1f}; this release's Triton and cuDNN target {known}"
        )
    allowed = {f"sm{each}": each for each in SHARED_BYTES if each == arch or each < min(arch, 90)}
    if (wanted := os.environ.get("TRITON_OVERRIDE_ARCH") or f"sm{arch}") not in allowed:
        raise DeviceError(f"TRITON_OVERRIDE_ARCH is {wanted!r}, and {gpu} can run {', '.join(allowed)}")
    return allowed[wanted]
