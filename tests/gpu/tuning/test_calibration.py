"""Calibrating float models, and running them in INT8."""

import numpy as np
import pytest

from gpu.kernels.precision import Precision
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.calibration import with_calibration
from gpu.plan.int8_storage import has_int8_kernel
from gpu.plan.planner import ModelRequest
from gpu.progress import silent
from gpu.tuning.calibration import calibrate
from gpu.tuning.emulation import Emulator, layer_roundings
from gpu.tuning.ranges import Histogram
from tests.devices import network_of
from tests.onnx_models import Builder, bottlenecks, random_inputs, reference, relative_error
from tests.random_graphs import random_graph


def calibrated(model, **fields):
    request = ModelRequest("model", network_of(model, [1, 2]), Precision.INT8, **fields)
    samples = [random_inputs(model, 1, seed) for seed in range(8)]
    return with_calibration(request, calibrate(request, samples, "minmax", "", silent))


def joined_and_depthwise():
    b = Builder()
    x = b.Relu(b.conv(b.input("N", 3, 6, 6), 3, 32, name="first"))
    y = b.Conv(x, b.normal(32, 1, 3, 3) / 3, group=32, pads=[1] * 4, name="depthwise")
    y = b.conv(b.Mul(y, b.Sigmoid(y)), 32, 16, 1, name="project")
    pooled = b.MaxPool(b.Concat(x, y, axis=1), kernel_shape=[2, 2], strides=[2, 2])
    return b.model(b.conv(pooled, 48, 8, name="y"))


def one_outlier_channel():
    """One channel that nothing uses sets the range of the input of "narrow"."""
    b = Builder()
    gains = np.r_[3000, np.ones(31)].reshape(-1, 1, 1, 1)
    x = b.Relu(b.conv(b.input("N", 32, 4, 4), 32, 32, name="first"))
    x = b.Conv(x, gains * b.normal(32, 32, 1, 1) / 6, name="wide")
    x = b.Conv(x, (gains == 1).reshape(1, -1, 1, 1) * b.normal(32, 32, 1, 1) / 6, name="narrow")
    return b.model(b.conv(b.Relu(x), 32, 8, name="y"))


def maths_and_outputs(device, request, inputs):
    with open_session(device, [request], Options(l2_mode="off")) as session:
        loaded = session.instances["model"].program_for(2)
        assert session.plan("model").precision == "int8"
        maths = {name: step.choice.math for step in loaded.program.steps for name in step.convolutions}
        return maths, loaded.infer(inputs)["y"]


@pytest.mark.parametrize(
    ("network", "in_fp16"),
    [
        (bottlenecks, {"classifier"}),
        (joined_and_depthwise, {"first"}),
    ],
)
def test_a_float_model_runs_in_int8_as_its_emulation_does(device, network, in_fp16):
    request, inputs = calibrated(model := network()), random_inputs(model, 2, 3)
    maths, actual = maths_and_outputs(device, request, inputs)
    assert {name for name, math in maths.items() if math != "int8"} == in_fp16
    assert {request.layer_reasons[name] for name in in_fp16} == {"slower"}
    emulator = Emulator(request.network.folded)
    emulated = emulator.error(emulator.reference(inputs), layer_roundings(request).values())
    assert emulated / 2 < relative_error(actual, reference(model, inputs)["y"]) < min(2 * emulated, 0.1)


def test_a_layer_that_loses_too_much_stays_in_fp16(device):
    request, inputs = calibrated(model := one_outlier_channel()), random_inputs(model, 2, 3)
    maths, actual = maths_and_outputs(device, request, inputs)
    assert maths == {"first": "int8", "wide": "int8", "narrow": "fp16", "y": "int8"}
    assert request.layer_reasons == {"narrow": "sensitive"}
    assert relative_error(actual, reference(model, inputs)["y"]) < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_a_random_graph_with_every_possible_layer_in_int8_keeps_its_results(device, seed):
    network = network_of(model := random_graph(seed), [2])
    layers = {
        node.name: Precision.INT8
        for graph in network.graphs.values()
        for node in graph.nodes
        if has_int8_kernel(node)
    }
    inputs, request = (
        random_inputs(model),
        ModelRequest("model", network, Precision.INT8, layer_precisions=layers),
    )
    request = with_calibration(request, calibrate(request, [inputs], "minmax", "", silent))
    with open_session(device, [request], Options(l2_mode="off", check=False)) as session:
        outputs = session.instances["model"].program_for(2).infer(inputs)
    for name, expected in reference(model, inputs).items():
        assert relative_error(outputs[name], expected) < 0.1


@pytest.mark.gpu
def test_the_tuner_accepts_every_8_bit_candidate_and_the_results_stay_the_same(cuda):
    b = Builder()
    x = b.input("N", 16, 2, 2)
    y = b.conv(b.Relu(b.conv(x, 16, 8, 1)), 8, 16, 1)
    request = calibrated(model := b.model(b.conv(b.Relu(b.Add(x, y)), 16, 8, 1, name="y")))
    inputs, options = random_inputs(model), Options("tuned", l2_mode="off", replays=2)
    with open_session(cuda, [request], options) as session:
        assert session.plan("model").failed_kernels == {}
        tuned = session.instances["model"].program_for(2).infer(inputs)["y"]
    np.testing.assert_array_equal(tuned, maths_and_outputs(cuda, request, inputs)[1])


def test_a_configured_layer_keeps_its_precision():
    configured = {"narrow": Precision.INT8, "y": Precision.FP32}
    assert calibrated(one_outlier_channel(), layer_precisions=configured).layer_precisions == configured


def test_minmax_keeps_an_outlier_and_the_other_methods_cut_it_off():
    values, histogram = np.random.default_rng(0).standard_normal(2_000_000, np.float32), Histogram()
    values[0] = 60
    for part in np.split(values, 4):
        histogram.add(part)
    assert histogram.range("minmax") == (values.min(), 60)
    assert histogram.range("percentile") == pytest.approx(np.percentile(values, [0.001, 99.999]), rel=0.02)
    assert 3 < histogram.range("entropy")[1] < 8
