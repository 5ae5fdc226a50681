"""The operators that ONNX Runtime's optimiser writes, each as the standard ones that it stands for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu.graph.builder import Argument, Builder, Ints, constant, require
from gpu.graph.operators import convolution, elementwise, products, reduction
from gpu.graph.tensors import Tensor

# Each activation that can be fused, and the names of its parameters in order.
_ACTIVATIONS = {
    "Clip": (elementwise.clip, ("min", "max")),
    **{name: (operator, ("alpha", "beta")) for name, operator in elementwise.ACTIVATIONS.items()},
}


def fused_conv(
    g: Builder, x: Argument, w: Argument, b: Argument | None = None, z: Argument | None = None, *,
    activation: str = "", activation_params: Sequence[float] = (), auto_pad: str = "NOTSET",
    dilations: Ints = (), group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Argument:  # fmt: skip
    g.source = g.source._replace(op_type="Conv")
    y = convolution.conv(
        g, x, w, b, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    return _activated(g, y if z is None else g.map("a + b", a=y, b=z), activation, activation_params)


def fused_gemm(
    g: Builder, a: Argument, b: Argument, c: Argument | None = None, *, activation: str = "",
    activation_alpha: float | None = None, activation_beta: float | None = None, alpha: float = 1.0,
    beta: float = 1.0, transA: int = 0, transB: int = 0,  # noqa: N803
) -> Argument:  # fmt: skip
    g.source = g.source._replace(op_type="Gemm")
    y = products.gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(g, y, activation, [activation_alpha, activation_beta])


def fused_matmul(
    g: Builder, a: Argument, b: Argument, *, alpha: float = 1.0,
    transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,  # noqa: N803
) -> Tensor:  # fmt: skip
    def transposed(x: Argument, batch: int, matrix: int) -> Argument:
        x = g.tensor(x).transposed((*range(1, x.ndim - 1), 0, -1)) if batch else x
        return products.flipped(x) if matrix and x.ndim > 1 else x

    g.source = g.source._replace(op_type="MatMul")
    y = products.matmul(g, transposed(a, transBatchA, transA), transposed(b, transBatchB, transB))
    return y if alpha == 1 else g.map("y * alpha", y=y, alpha=alpha)


def quick_gelu(g: Builder, x: Argument, *, alpha: float = 1.702) -> Tensor:
    return elementwise.swish(g, x, alpha=alpha)


def bias_gelu(g: Builder, x: Argument, bias: Argument) -> Tensor:
    return elementwise.gelu(g, _sum(g, x, bias))


def fast_gelu(g: Builder, x: Argument, bias: Argument | None = None) -> Tensor:
    return elementwise.gelu(g, _sum(g, x, bias), approximate="tanh")


def skip_layer_normalization(
    g: Builder, x: Argument, skip: Argument, gamma: Argument, beta: Argument | None = None,
    bias: Argument | None = None, *, epsilon: float = 1e-12,
) -> list[Tensor]:  # fmt: skip
    total = _sum(g, x, bias, skip)
    return [*reduction.layer_normalization(g, total, gamma, beta, epsilon=epsilon), total]


def skip_simplified_layer_normalization(
    g: Builder, x: Argument, skip: Argument, gamma: Argument, bias: Argument | None = None, *,
    epsilon: float = 1e-12,
) -> list[Argument]:  # fmt: skip
    total = _sum(g, x, bias, skip)
    y, inverse = reduction.rms_normalization(g, total, gamma, epsilon=epsilon)
    return [y, np.zeros(inverse.shape, inverse.dtype), inverse, total]


def attention(
    g: Builder, x: Argument, weights: Argument, bias: Argument | None = None,
    mask_index: Argument | None = None,
    past: Argument | None = None, attention_bias: Argument | None = None, *, num_heads: int,
    mask_filter_value: float = -10000.0, qkv_hidden_sizes: Ints = (), scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:  # fmt: skip
    require(past is None, "it has a key-value cache")
    packed = _sum(g, products.matmul(g, x, weights), bias)
    sizes = qkv_hidden_sizes or [packed.shape[2] // 3] * 3
    query, key, value = (packed.sliced(2, range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(3))
    return multi_head_attention(
        g, query, key, value, None, mask_index, attention_bias, num_heads=num_heads,
        mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
    )  # fmt: skip


def multi_head_attention(
    g: Builder, query: Argument, key: Argument, value: Argument, bias: Argument | None = None,
    key_padding_mask: Argument | None = None, attention_bias: Argument | None = None, *, num_heads: int,
    mask_filter_value: float = -10000.0, scale: float = 0.0, unidirectional: int = 0,
) -> Tensor:  # fmt: skip
    require(all(x is not None and x.ndim == 3 for x in (query, key, value)), "its inputs are packed")
    require(not unidirectional, "it is unidirectional")
    heads, start = [], 0
    for x in (query, key, value):
        own = None if bias is None else constant(bias)[start : (start := start + x.shape[2])]
        split = g.reshape(_sum(g, x, own), (*x.shape[:2], num_heads, x.shape[2] // num_heads))
        heads.append(split.transposed((0, 2, 1, 3)))
    scores = products.matmul(g, heads[0], products.flipped(heads[1]))
    scores = _sum(g, g.map("x * scale", x=scores, scale=scale or heads[0].shape[3] ** -0.5), attention_bias)
    if key_padding_mask is not None:
        require(key_padding_mask.shape == key.shape[:2], "its mask is not one value for each key")
        mask = g.reshape(key_padding_mask, (key.shape[0], 1, 1, key.shape[1]))
        scores = g.map("where(0 < mask, x, x + fill)", x=scores, mask=mask, fill=mask_filter_value)
    y = products.matmul(g, reduction.softmax_along(g, scores, 3), heads[2])
    return g.reshape(y.transposed((0, 2, 1, 3)), (*query.shape[:2], value.shape[2]))


def _sum(g: Builder, x: Argument, *others: Argument | None) -> Tensor:
    total = g.floats(x)
    for other in others:
        total = total if other is None else g.map("a + b", a=total, b=other)
    return total


def _activated(g: Builder, y: Tensor, activation: str, parameters: Sequence[float | None]) -> Argument:
    if not activation:
        return y
    require(activation in _ACTIVATIONS, f"its activation is {activation}")
    operator, names = _ACTIVATIONS[activation]
    given: dict[str, Any] = {
        name: value for name, value in zip(names, parameters, strict=False) if value is not None
    }
    return operator(g, y, **given)
