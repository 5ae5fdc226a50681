"""Each operator, through the importer and its kernel, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.devices import assert_matches_reference, run, run_with_plan
from tests.onnx_models import Builder, cross_stage_network, mobile_network, reference


def pooled(b, x):
    return b.GlobalAveragePool(x)


def flat(b, x):
    return b.Flatten(pooled(b, x))


def sequence(b, x):
    return b.Reshape(x, np.array([0, 5, 72]))


def view_by_computed_shape(b, x):
    rows = b.Unsqueeze(b.Gather(b.Shape(x), np.array(0)), np.array([0]))
    return b.Reshape(pooled(b, x), b.Concat(rows, np.array([-1]), axis=0))


def constant_weight(b, x):
    weight = b.Constant(value=onnx.numpy_helper.from_array(b.normal(5, 4, 1, 1).astype("float32")))
    return b.Conv(x, b.Transpose(weight, perm=[1, 0, 2, 3]))


# Each takes a builder and an input of [N, 5, 9, 8].
CASES = {
    "conv with bias": lambda b, x: b.Conv(x, b.normal(7, 5, 3, 3), b.normal(7), pads=[1] * 4),
    "conv uneven": lambda b, x: b.Conv(x, b.normal(8, 5, 2, 3), strides=[2, 1], pads=[0, 2, 1, 0]),
    "conv dilated": lambda b, x: b.Conv(x, b.normal(8, 5, 3, 3), dilations=[2, 3], pads=[2, 1, 2, 1]),
    "conv same upper": lambda b, x: b.Conv(x, b.normal(3, 5, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    "conv same lower": lambda b, x: b.Conv(x, b.normal(3, 5, 2, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    "conv valid": lambda b, x: b.Conv(x, b.normal(3, 5, 3, 3), auto_pad="VALID"),
    "conv of a folded constant": constant_weight,
    "depthwise": lambda b, x: b.Conv(x, b.normal(5, 1, 3, 5), group=5, strides=[2, 1], auto_pad="SAME_LOWER"),
    "depthwise with a multiplier": lambda b, x: b.Conv(x, b.normal(10, 1, 3, 3), group=5, dilations=[2, 1]),
    "groups that are joined": lambda b, x: b.Conv(b.conv(x, 5, 72, 1), b.normal(54, 4, 3, 1), group=18),
    "conv of a sequence": lambda b, x: b.Conv(sequence(b, x), b.normal(6, 5, 4), strides=[3], pads=[2, 0]),
    "depthwise of a sequence": lambda b, x: b.Conv(
        sequence(b, x), b.normal(5, 1, 31), group=5, dilations=[2]
    ),
    "transposed": lambda b, x: b.Relu(b.ConvTranspose(x, b.normal(5, 8, 2, 2), b.normal(8), strides=[2, 2])),
    "transposed uneven": lambda b, x: b.ConvTranspose(
        x,
        b.normal(5, 2, 4, 3),
        b.normal(10),
        strides=[2, 3],
        pads=[1, 4, 3, 0],
        output_padding=[1, 2],
        group=5,
    ),
    "transposed same": lambda b, x: b.ConvTranspose(
        x, b.normal(5, 3, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"
    ),
    "transposed sequence": lambda b, x: b.ConvTranspose(
        sequence(b, x), b.normal(5, 2, 7), strides=[4], dilations=[2]
    ),
    "reflected padding": lambda b, x: b.conv(
        b.Pad(x, np.array([0, 0, 2, 1, 0, 0, -1, 3]), mode="reflect"), 5, 4
    ),
    "pool of a sequence": lambda b, x: b.AveragePool(
        sequence(b, x), kernel_shape=[3], strides=[2], ceil_mode=1
    ),
    "corners aligned at an uneven scale": lambda b, x: b.Resize(
        x, "", np.array([1, 1, 0.6, 1.7]), mode="linear", coordinate_transformation_mode="align_corners"
    ),
    "attention": lambda b, x: b.MatMul(b.Softmax(b.MatMul(x, b.Transpose(x, perm=[0, 1, 3, 2]))), x),
    "a long sum": lambda b, x: b.ReduceSum(
        b.Abs(b.Expand(b.Flatten(x), np.array([30, 1, 1]))), np.array([0, 2])
    ),
    "max pool": lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "max pool ceil": lambda b, x: b.MaxPool(
        x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, dilations=[2, 1]
    ),
    "average pool": lambda b, x: b.AveragePool(x, kernel_shape=[3, 4], strides=[2, 2], pads=[1, 0, 1, 2]),
    "average pool with padding": lambda b, x: b.AveragePool(
        x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    ),
    "global pool": pooled,
    "reduce mean": lambda b, x: b.ReduceMean(x, axes=[-1, -2], keepdims=0),
    "pre-activation": lambda b, x: b.Relu(b.norm(x, 5)),
    "normalisation": lambda b, x: b.Div(b.Sub(x, b.normal(1, 5, 1, 1)), 2 + b.normal(5, 1, 1) / 4),
    "scalar arithmetic": lambda b, x: b.Add(np.array(2.0), b.Mul(np.array([3.0]), b.conv(x, 5, 8))),
    "a tensor added to itself": lambda b, x: b.Add(y := b.conv(x, 5, 8), y),
    "norm after a residual": lambda b, x: b.norm(b.Add(b.conv(x, 5, 5), x), 5),
    "norm after an activation": lambda b, x: b.norm(b.Relu(b.conv(x, 5, 8)), 8),
    "two residuals": lambda b, x: b.Add(b.Add(b.conv(x, 5, 5), x), b.Relu(x)),
    "gemm": lambda b, x: b.Gemm(flat(b, x), b.normal(5, 6), b.normal(1, 6), alpha=0.5, beta=2.0),
    "matmul and add": lambda b, x: b.Add(b.MatMul(flat(b, x), b.normal(5, 6)), b.normal(6)),
    "softmax": lambda b, x: b.Softmax(b.MatMul(flat(b, x), 9 * b.normal(5, 3000))),
    "squeeze": lambda b, x: b.Squeeze(pooled(b, x), np.array([2, 3])),
    "reshape": lambda b, x: b.Reshape(b.Reshape(pooled(b, x), np.array([0, -1])), np.array([-1, 5, 1, 1])),
    "reshape by computed shape": view_by_computed_shape,
    "nodes that do nothing": lambda b, x: b.Cast(b.Dropout(b.Identity(x)), to=onnx.TensorProto.FLOAT),
}


def model_of(case):
    b = Builder()
    return b.model(CASES[case](b, b.input("N", 5, 9, 8)))


@pytest.mark.parametrize("case", CASES)
def test_an_operator_matches_onnx_runtime(device, case):
    steps = assert_matches_reference(device, model_of(case))
    assert all(step.choice.provider != "host" for step in steps)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("make", [mobile_network, cross_stage_network])
def test_a_fused_block_matches_onnx_runtime(device, make, precision):
    assert_matches_reference(device, make(), precision, batch=3)


def test_inputs_and_outputs_may_be_of_any_ordinary_type(device):
    b = Builder()
    pixels = b.Cast(b.input("N", 6, 5, 3, dtype="uint8"), to=onnx.TensorProto.FLOAT)
    y = b.conv(b.Transpose(b.Div(pixels, np.array(255.0)), perm=[0, 3, 1, 2]), 3, 4)
    y = b.Mul(y, b.Cast(b.input("N", 1, 1, 1, name="gain", dtype="float64"), to=onnx.TensorProto.FLOAT))
    best = b.Add(b.ArgMax(y, axis=1, keepdims=0), b.input("N", 1, 1, name="first", dtype="int64"))
    mask = b.And(b.Greater(y, np.array(0.0)), b.input("N", 1, 6, 5, name="wanted", dtype="bool"))
    model, random = b.model(best, mask, dtype=["int64", "bool"]), np.random.default_rng(0)
    inputs = {
        "x": random.integers(0, 256, (2, 6, 5, 3), "uint8"),
        "gain": np.array([2.0, -1]).reshape(2, 1, 1, 1),
        "first": np.array([2**40, -7]).reshape(2, 1, 1),
        "wanted": random.random((2, 1, 6, 5)) < 0.7,
    }
    actual, steps = run_with_plan(device, model, inputs)
    assert {step.choice.provider for step in steps} <= {"triton", "cudnn"}
    for name, expected in reference(model, inputs).items():
        np.testing.assert_array_equal(actual[name], expected, strict=True)


def test_a_variance_that_overflows_float16_is_kept_wide(device):
    b = Builder()
    x = b.Conv(b.input("N", 8, 4, 4), 300 * b.normal(8, 8, 1, 1))
    centred = b.Sub(x, b.ReduceMean(x, axes=[1]))
    y = b.Div(centred, b.Sqrt(b.ReduceMean(b.Pow(centred, np.array(2.0)), axes=[1])))
    assert_matches_reference(device, b.model(y), "fp16")


def row(*values):
    return {"x": np.array(values, "float32").reshape(1, 1, 1, -1)}


def test_same_upper_pads_at_the_end(device):
    b = Builder()
    y = b.Conv(b.input(1, 1, 1, 4), np.ones((1, 1, 1, 3)), strides=[1, 2], auto_pad="SAME_UPPER")
    assert run(device, b.model(y), row(1, 2, 3, 4))[y].ravel().tolist() == [6, 7]


def test_a_ceil_mode_mean_counts_padding_but_not_what_lies_past_it(device):
    b = Builder()
    attributes = {"kernel_shape": [1, 7], "strides": [1, 3], "pads": [0, 0, 0, 3]}
    y = b.AveragePool(b.input(1, 1, 1, 9), ceil_mode=1, count_include_pad=1, **attributes)
    assert run(device, b.model(y), row(*range(1, 10)))[y].ravel() == pytest.approx([4, 39 / 7, 4])


def test_a_ceil_mode_window_never_starts_in_the_padding(device):
    b = Builder()
    y = b.MaxPool(b.input(1, 1, 2, 2), kernel_shape=[3, 3], strides=[3, 3], pads=[1] * 4, ceil_mode=1)
    x = np.array([[[[1, 2], [4, 3]]]], "float32")
    assert run(device, b.model(y), {"x": x})[y].tolist() == [[[[4]]]]


def test_a_large_mean_accumulates_in_float32(device):
    b = Builder()
    y = b.GlobalAveragePool(b.input(1, 1, 512, 512))
    assert run(device, b.model(y), {"x": np.ones((1, 1, 512, 512), "float32")}, "fp16")[y].item() == 1


def test_batch_norm_is_folded_before_it_is_narrowed(device):
    b = Builder()
    x = b.Conv(b.input("N", 8, 4, 4), 1000 * b.normal(8, 8, 1, 1))
    y = b.BatchNormalization(x, np.ones(8), np.zeros(8), 1000 * b.normal(8), np.full(8, 1e7))
    assert_matches_reference(device, b.model(y), "fp16")
