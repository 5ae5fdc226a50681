"""Changes of layout and type at the model's edges."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next


@jit
def convert(
    x: tl.tensor, y: tl.tensor, plane: tl.tensor,
    C: tl.constexpr, PACKED_C: tl.constexpr, PACK: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """[N, C, plane] to [N, plane, PACKED_C] with zeros in the added channels, or back."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    blocks = tl.cdiv(plane, BLOCK_P)
    image = tl.program_id(0) // blocks
    pixel = (tl.program_id(0) % blocks * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    planar = (image * C + channel) * plane + pixel
    packed = (image * plane + pixel) * PACKED_C + channel
    real = (pixel < plane) & (channel < C)
    if PACK:
        value = tl.load(x + planar, real, 0.0).to(tl.float32)
        tl.store(y + packed, value, (pixel < plane) & (channel < PACKED_C))
    else:
        tl.store(y + planar, tl.load(x + packed, real).to(tl.float32), real)
