"""Quantised files, against ONNX Runtime's float arithmetic with the same rounding."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

from gpu.kernels.problems import ConvProblem
from tests.devices import network_of, plan_of, run_with_plan, session_of
from tests.onnx_models import (
    Builder,
    bottlenecks,
    cross_stage_network,
    mobile_network,
    quantized,
    random_inputs,
    reference,
    relative_error,
    residual_network,
    save,
)
from tests.random_graphs import random_graph

UNSIGNED = {"activation_type": QuantType.QUInt8}
FORMS = {
    "defaults": {},
    "per channel": {"per_channel": True},
    "unsigned weights": UNSIGNED | {"weight_type": QuantType.QUInt8},
    "symmetric, with weights as a pair": {
        "extra_options": {
            "ActivationSymmetric": True,
            "AddQDQPairToWeight": True,
            "QDQKeepRemovableActivations": True,
        }
    },
    "operators": UNSIGNED | {"quant_format": QuantFormat.QOperator, "reduce_range": True},
}


def pools_and_upsampling():
    b = Builder()
    x = b.LeakyRelu(b.conv(b.input("N", 16, 6, 6), 16, 16))
    low = b.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, count_include_pad=1)
    padded = b.Pad(low, np.array([0, 0, 0, 0, 0, 0, 2, 2]))
    low = b.Conv(padded, b.normal(16, 8, 3, 3) / 8, b.normal(16), group=2)
    doubled, widened = (
        b.Resize(low, "", np.array([1.0, 1, 2, 2])),
        b.ConvTranspose(low, b.normal(16, 8, 2, 2) / 4, strides=[2, 2]),
    )
    return b.model(b.conv(b.Concat(widened, b.conv(doubled, 16, 16), x, axis=1), 40, 3, name="y"))


def as_written(model, inputs, output="y"):
    """The outputs with no node fused. On some CPUs, ONNX Runtime's own 8-bit kernels saturate their sums."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run([output], inputs)[0]


def steps_apart(actual, expected):
    """The differences, in steps of the quantised output."""
    return np.rint(np.abs(actual - expected) / np.diff(np.unique(expected)).min())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("network", [bottlenecks, mobile_network, cross_stage_network, pools_and_upsampling])
def test_a_statically_quantised_file_runs_in_int8_with_no_host_step(device, tmp_path, network, form):
    model = quantized(network(), tmp_path, **FORMS[form])
    inputs = random_inputs(model)
    outputs, steps = run_with_plan(device, model, inputs, "int8")
    expected = as_written(model, inputs)
    assert all(step.is_captured for step in steps)
    assert {step.choice.math for step in steps if step.convolutions and step.op_type != "ConvTranspose"} == {
        "int8"
    }
    assert steps_apart(outputs["y"], expected).max() <= 2
    assert relative_error(outputs["y"], expected) < 0.02


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_quantised_file_keeps_its_rounding_in_a_float_precision(device, tmp_path, precision):
    model = quantized(residual_network(), tmp_path)
    inputs = random_inputs(model)
    outputs, steps = run_with_plan(device, model, inputs, precision)
    assert {step.choice.math for step in steps if step.convolutions} == {precision}
    assert steps_apart(outputs["y"], as_written(model, inputs)).max() <= (0 if precision == "fp32" else 3)


@pytest.mark.parametrize(("zero", "size"), [(np.uint8(200), 3), (np.int8(-6), 3), (np.uint8(0), 1)])
def test_padding_is_the_zero_point_and_every_integer_is_exact(device, zero, size):
    b, limits = Builder(), np.iinfo(zero.dtype)
    weights = b.random.integers(-64, 64, (24, 32, size, size), np.int8)
    scales = b.random.uniform(0.001, 0.002, 24), np.zeros(24, np.int8)
    bias = b.random.integers(-9999, 9999, 24, np.int32)
    x = b.input("N", 32, 5, 6, dtype=zero.dtype)
    y = b.QLinearConv(x, 0.02, zero, weights, *scales, 0.07, zero, bias, pads=[1] * 4, name="y")
    model, inputs = (
        b.model(y, dtype=zero.dtype),
        {"x": b.random.integers(limits.min, limits.max, (2, 32, 5, 6), zero.dtype)},
    )
    outputs, steps = run_with_plan(device, model, inputs, "int8")
    assert [step.choice.math for step in steps if step.convolutions] == ["int8"]
    np.testing.assert_array_equal(outputs["y"], reference(model, inputs)["y"])


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_keeps_its_results(device, tmp_path, seed):
    model = quantized(random_graph(seed), tmp_path, per_channel=bool(seed % 2))
    inputs = random_inputs(model)
    outputs, steps = run_with_plan(device, model, inputs, "int8")
    assert all(step.is_captured for step in steps)
    for name, actual in outputs.items():
        assert relative_error(actual, as_written(model, inputs, name)) < 0.03


def test_a_linear_resize_of_8_bit_integers_truncates(device):
    b = Builder()
    y = b.Resize(b.input("N", 3, 4, 5, dtype="uint8"), "", np.array([1.0, 1, 2, 2]), mode="linear", name="y")
    model, inputs = b.model(y, dtype="uint8"), {"x": b.random.integers(0, 256, (2, 3, 4, 5), np.uint8)}
    np.testing.assert_array_equal(run_with_plan(device, model, inputs)[0]["y"], as_written(model, inputs))


def test_a_dense_block_takes_one_rounding_step_for_each_concat(tmp_path):
    b = Builder()
    parts = [b.conv(b.input("N", 16, 4, 4), 16, 16)]
    for count in range(1, 9):
        parts.append(b.Relu(b.conv(b.Concat(*parts, axis=1), 16 * count, 16)))
    [program] = plan_of(network_of(quantized(b.model(parts[-1]), tmp_path)), "int8").programs
    assert len(program.steps) <= 2 * len(parts) + 6


def test_a_dynamically_quantised_file_runs_on_the_device(device, tmp_path):
    quantize_dynamic(
        save(residual_network(), tmp_path / "float.onnx"),
        tmp_path / "int8.onnx",
        reduce_range=True,
        weight_type=QuantType.QUInt8,
    )
    model = onnx.load(tmp_path / "int8.onnx")
    inputs = random_inputs(model)
    outputs, steps = run_with_plan(device, model, inputs, "tf32")
    assert {"ConvInteger", "MatMulInteger"} <= {step.op_type for step in steps}
    assert all(step.is_captured for step in steps)
    assert relative_error(outputs["y"], reference(model, inputs)["y"]) < 0.01


def test_a_resnets_activations_stay_8_bit_and_its_layers_fuse_as_in_floats(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(bottlenecks().SerializeToString(), options)
    model = quantized(onnx.load(tmp_path / "folded.onnx"), tmp_path, per_channel=True)
    [program] = plan_of(network_of(model), "int8").programs
    convolutions = [step for step in program.steps if isinstance(step.problem, ConvProblem)]
    assert {(step.problem.types.x, step.problem.types.y) for step in convolutions} == {("int8", "int8")}
    assert [step.choice.algorithm.split("_")[0] for step in program.steps[:5]] == [
        "pack",
        "stem",
        "gemm",
        "implicit",
        "chain",
    ]


def test_a_quantised_file_passes_the_check_at_load(device, tmp_path):
    network = network_of(quantized(mobile_network(), tmp_path, **UNSIGNED, reduce_range=True), [1, 2])
    with session_of(device, network, "int8", check=True) as session:
        [check] = session.plan("model").checks
    assert (check.precision, check.passed) == ("int8", True)
