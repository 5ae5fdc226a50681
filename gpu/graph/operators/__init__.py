"""ONNX operators, one function each: it takes the builder, then the inputs, and the attributes as keywords.

It returns its output, or a list of them. It calls `require` for what has no kernel, which sends the node to
the host, and `fits` for shapes that are wrong anywhere.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpu.graph.builder import BOOL
from gpu.graph.operators import (
    convolution,
    elementwise,
    fused,
    indexing,
    movement,
    pooling,
    products,
    quantized,
    reduction,
    resize,
    sampling,
    selection,
)
from gpu.graph.operators.elementwise import binary, numeric, unary, variadic


@dataclass(frozen=True)
class OperatorGroup:
    """A row of the manual's table. `limits` says which of its nodes still run on the host."""

    limits: str
    operators: Mapping[str, Callable[..., Any]]


FAMILIES = (
    OperatorGroup(
        "on integers",
        {
            "Col2Im": sampling.col2im,
            "Conv": convolution.conv,
            "ConvTranspose": convolution.conv_transpose,
            "Einsum": products.einsum,
            "Gemm": products.gemm,
            "MatMul": products.matmul,
        },
    ),
    OperatorGroup(
        "on integers, for the indices, or with a window larger than its input",
        {"AveragePool": pooling.average_pool, "MaxPool": pooling.max_pool},
    ),
    OperatorGroup(
        "with three spatial axes, for DeformConv and for a cubic GridSample",
        {
            "DeformConv": sampling.deform_conv,
            "GridSample": sampling.grid_sample,
            "RoiAlign": sampling.roi_align,
        },
    ),
    OperatorGroup(
        "on integers",
        {
            **elementwise.ACTIVATIONS,
            "Ceil": unary("ceil(x)"),
            "Celu": unary("alpha * elu(x / alpha, 1)", alpha=1.0),
            "Cos": unary("cos(x)"),
            "Erf": unary("erf(x)"),
            "Exp": unary("exp(x)"),
            "Floor": unary("floor(x)"),
            "Gelu": elementwise.gelu,
            "IsInf": elementwise.is_inf,
            "IsNaN": elementwise.is_nan,
            "Log": unary("log(x)"),
            "Mean": elementwise.mean,
            "Mish": unary("x * tanh(softplus(x))"),
            "Pow": elementwise.power,
            "PRelu": elementwise.prelu,
            "Reciprocal": elementwise.reciprocal,
            "Round": unary("round(x)"),
            "Shrink": unary(
                "where(x < -lambd, x + bias, where(lambd < x, x - bias, 0))", lambd=0.5, bias=0.0
            ),
            "Sin": unary("sin(x)"),
            "Sqrt": unary("sqrt(x)"),
            "Swish": elementwise.swish,
        },
    ),
    OperatorGroup(
        "",
        {
            "Abs": numeric("abs(x)"),
            "Clip": elementwise.clip,
            "Div": elementwise.div,
            "Max": variadic("maximum(a, b)"),
            "Min": variadic("minimum(a, b)"),
            "Mod": elementwise.mod,
            "Neg": numeric("-x"),
            "Sign": numeric("where(x == x, {type}(0 < x) - {type}(x < 0), x)"),
            "Sum": variadic("a + b"),
            "Xor": binary("a & ~b | ~a & b"),
            "Add": binary("a + b"),
            "And": binary("a & b"),
            "Cast": elementwise.cast,
            "CastLike": elementwise.cast_like,
            "Equal": binary("a == b", BOOL),
            "Greater": binary("b < a", BOOL),
            "GreaterOrEqual": binary("b <= a", BOOL),
            "Less": binary("a < b", BOOL),
            "LessOrEqual": binary("a <= b", BOOL),
            "Mul": elementwise.mul,
            "Not": elementwise.logical_not,
            "Or": binary("a | b"),
            "Sub": binary("a - b"),
            "Where": elementwise.where,
        },
    ),
    OperatorGroup(
        "in blocks, or for types other than integers of 8, 16 and 32 bits",
        {
            "ConvInteger": quantized.conv_integer,
            "DequantizeLinear": quantized.dequantize_linear,
            "DynamicQuantizeLinear": quantized.dynamic_quantize_linear,
            "MatMulInteger": quantized.matmul_integer,
            "QLinearConv": quantized.qlinear_conv,
            "QLinearMatMul": quantized.qlinear_matmul,
            "QuantizeLinear": quantized.quantize_linear,
        },
    ),
    OperatorGroup(
        "in training mode",
        {"BatchNormalization": elementwise.batch_normalization, "Dropout": elementwise.dropout},
    ),
    OperatorGroup(
        "on integers (but for sums, maxima and minima), with `select_last_index`, or for an LRN over 16",
        {
            "ArgMax": reduction.arg_extreme("x"),
            "ArgMin": reduction.arg_extreme("-x"),
            "GlobalAveragePool": reduction.global_pool("mean"),
            "GlobalMaxPool": reduction.global_pool("max"),
            "GroupNormalization": reduction.group_normalization,
            "InstanceNormalization": reduction.instance_normalization,
            "LayerNormalization": reduction.layer_normalization,
            "LogSoftmax": reduction.softmax(log=True),
            "LpNormalization": reduction.lp_normalization,
            "LRN": reduction.lrn,
            "ReduceL1": reduction.reduction("sum", "abs(x)"),
            "ReduceL2": reduction.reduction("sum", "x * x", "sqrt(x)"),
            "ReduceMax": reduction.reduction("max"),
            "ReduceMean": reduction.reduction("mean"),
            "ReduceMin": reduction.reduction("min"),
            "ReduceSum": reduction.reduction("sum"),
            "ReduceSumSquare": reduction.reduction("sum", "x * x"),
            "RMSNormalization": reduction.rms_normalization,
            "Softmax": reduction.softmax(log=False),
        },
    ),
    OperatorGroup(
        "where a shape, an axis, a count or a bound depends on an input's values",
        {
            "Concat": movement.concat,
            "DepthToSpace": movement.depth_to_space,
            "Expand": movement.expand,
            "Flatten": movement.flatten,
            "CumSum": indexing.cumsum,
            "Gather": indexing.gather,
            "GatherElements": indexing.gather_elements,
            "GatherND": indexing.gather_nd,
            "NonMaxSuppression": selection.non_max_suppression,
            "Scatter": indexing.scatter_elements,
            "ScatterElements": indexing.scatter_elements,
            "ScatterND": indexing.scatter_nd,
            "TopK": selection.top_k,
            "Trilu": elementwise.trilu,
            "Identity": elementwise.identity,
            "Pad": movement.pad,
            "Reshape": movement.reshape,
            "Slice": movement.slice_,
            "SpaceToDepth": movement.space_to_depth,
            "Split": movement.split,
            "Squeeze": movement.squeeze,
            "Tile": movement.tile,
            "Transpose": movement.transpose,
            "Unsqueeze": movement.unsqueeze,
        },
    ),
    OperatorGroup(
        "with `tf_crop_and_resize`, interpolating integers other than 8-bit ones linearly, "
        "or antialiasing over more than 16 pixels",
        {"Resize": resize.resize, "Upsample": resize.upsample},
    ),
)
OPERATORS = {name: operator for family in FAMILIES for name, operator in family.operators.items()}
# These are imported as the function bodies that ONNX defines them with, as is any other that has one.
EXPANDED = (
    "AffineGrid",
    "Attention",
    "MeanVarianceNormalization",
    "ReduceLogSum",
    "RotaryEmbedding",
)

# ONNX Runtime's own operators, by domain and name.
CONTRIB_OPERATORS: Mapping[tuple[str, str], Callable[..., Any]] = {
    ("", "SimplifiedLayerNormalization"): reduction.rms_normalization,
    ("com.microsoft", "Attention"): fused.attention,
    ("com.microsoft", "BiasGelu"): fused.bias_gelu,
    ("com.microsoft", "DequantizeLinear"): quantized.dequantize_linear,
    ("com.microsoft", "DynamicQuantizeMatMul"): quantized.dynamic_quantize_matmul,
    ("com.microsoft", "FastGelu"): fused.fast_gelu,
    ("com.microsoft", "FusedConv"): fused.fused_conv,
    ("com.microsoft", "FusedGemm"): fused.fused_gemm,
    ("com.microsoft", "FusedMatMul"): fused.fused_matmul,
    ("com.microsoft", "Gelu"): elementwise.gelu,
    ("com.microsoft", "GridSample"): sampling.grid_sample,
    ("com.microsoft", "MatMulIntegerToFloat"): quantized.matmul_integer_to_float,
    ("com.microsoft", "MultiHeadAttention"): fused.multi_head_attention,
    ("com.microsoft", "QGemm"): quantized.qgemm,
    ("com.microsoft", "QLinearAdd"): quantized.qlinear_binary("a + b"),
    ("com.microsoft", "QLinearAveragePool"): quantized.qlinear_unary(pooling.average_pool),
    ("com.microsoft", "QLinearConcat"): quantized.qlinear_concat,
    ("com.microsoft", "QLinearConv"): quantized.qlinear_conv,
    ("com.microsoft", "QLinearGlobalAveragePool"): quantized.qlinear_unary(reduction.global_pool("mean")),
    ("com.microsoft", "QLinearLeakyRelu"): quantized.qlinear_unary(elementwise.ACTIVATIONS["LeakyRelu"]),
    ("com.microsoft", "QLinearMul"): quantized.qlinear_binary("a * b"),
    ("com.microsoft", "QLinearSigmoid"): quantized.qlinear_unary(elementwise.ACTIVATIONS["Sigmoid"]),
    ("com.microsoft", "QLinearSoftmax"): quantized.qlinear_unary(reduction.softmax(log=False)),
    ("com.microsoft", "QLinearWhere"): quantized.qlinear_where,
    ("com.microsoft", "QuantizeLinear"): quantized.quantize_linear,
    ("com.microsoft", "QuickGelu"): fused.quick_gelu,
    ("com.microsoft", "SkipLayerNormalization"): fused.skip_layer_normalization,
    ("com.microsoft", "SkipSimplifiedLayerNormalization"): fused.skip_simplified_layer_normalization,
}


def find_operator(domain: str, op_type: str) -> Callable[..., Any] | None:
    return (None if domain else OPERATORS.get(op_type)) or CONTRIB_OPERATORS.get((domain, op_type))
