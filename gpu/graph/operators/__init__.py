"""ONNX operators, one function each: it takes the builder, then the inputs, and the attributes as keywords.

It returns its output, or a list of them. It calls `require` for what has no kernel, which sends the node to
the host, and `fits` for shapes that are wrong anywhere.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpu.graph.builder import BOOL
from gpu.graph.operators import convolution, elementwise, movement, reduction, resize
from gpu.graph.operators.elementwise import binary, unary, variadic


@dataclass(frozen=True)
class OperatorGroup:
    """A row of the manual's table. `limits` says which of its nodes still run on the host."""

    limits: str
    operators: Mapping[str, Callable[..., Any]]


FAMILIES = (
    OperatorGroup(
        "with three spatial axes, or computed weights",
        {"Conv": convolution.conv, "ConvTranspose": convolution.conv_transpose},
    ),
    OperatorGroup("on integers", {"Gemm": convolution.gemm, "MatMul": convolution.matmul}),
    OperatorGroup(
        "with three spatial axes, on integers, for the indices, or with a window larger than its input",
        {"AveragePool": convolution.average_pool, "MaxPool": convolution.max_pool},
    ),
    OperatorGroup(
        "on integers",
        {
            "Abs": unary("abs(x)"),
            "Ceil": unary("ceil(x)"),
            "Clip": elementwise.clip,
            "Cos": unary("cos(x)"),
            "Div": elementwise.div,
            "Elu": unary("elu(x, alpha)", alpha=1.0),
            "Erf": unary("erf(x)"),
            "Exp": unary("exp(x)"),
            "Floor": unary("floor(x)"),
            "Gelu": elementwise.gelu,
            "HardSigmoid": unary("minimum(relu(alpha * x + beta), 1)", alpha=0.2, beta=0.5),
            "HardSwish": unary("x * minimum(relu(x * 0.16666666666666666 + 0.5), 1)"),
            "LeakyRelu": unary("leaky(x, alpha)", alpha=0.01),
            "Log": unary("log(x)"),
            "Max": variadic("maximum(a, b)"),
            "Mean": elementwise.mean,
            "Min": variadic("minimum(a, b)"),
            "Mish": unary("x * tanh(softplus(x))"),
            "Neg": unary("-x"),
            "Pow": elementwise.power,
            "PRelu": elementwise.prelu,
            "Reciprocal": unary("1 / x"),
            "Relu": unary("relu(x)"),
            "Round": unary("round(x)"),
            "Selu": unary("gamma * elu(x, alpha)", alpha=1.6732631921768188, gamma=1.0507010221481323),
            "Sigmoid": unary("sigmoid(x)"),
            "Sin": unary("sin(x)"),
            "Softplus": unary("softplus(x)"),
            "Sqrt": unary("sqrt(x)"),
            "Sum": variadic("a + b"),
            "Swish": elementwise.swish,
            "Tanh": unary("tanh(x)"),
        },
    ),
    OperatorGroup(
        "",
        {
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
        "in training mode",
        {"BatchNormalization": elementwise.batch_normalization, "Dropout": elementwise.dropout},
    ),
    OperatorGroup(
        "on integers, or with `select_last_index`",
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
            "ReduceL1": reduction.reduction("sum", "abs(x)"),
            "ReduceL2": reduction.reduction("sum", "x * x", "sqrt(x)"),
            "ReduceMax": reduction.reduction("max"),
            "ReduceMean": reduction.reduction("mean"),
            "ReduceMin": reduction.reduction("min"),
            "ReduceSum": reduction.reduction("sum"),
            "ReduceSumSquare": reduction.reduction("sum", "x * x"),
            "Softmax": reduction.softmax(log=False),
        },
    ),
    OperatorGroup(
        "where a shape, an index or a bound depends on an input's values",
        {
            "Concat": movement.concat,
            "DepthToSpace": movement.depth_to_space,
            "Expand": movement.expand,
            "Flatten": movement.flatten,
            "Gather": movement.gather,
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
        "with `tf_crop_and_resize`, interpolating integers, or antialiasing over more than 16 pixels",
        {"Resize": resize.resize, "Upsample": resize.upsample},
    ),
)
OPERATORS = {name: operator for family in FAMILIES for name, operator in family.operators.items()}
