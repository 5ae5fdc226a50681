"""Running a model through the real passes, plan and kernels."""

from contextlib import contextmanager

import pytest

from gpu.graph.network import build_network
from gpu.kernels.precision import Precision
from gpu.runtime.planning import ModelRequest
from gpu.runtime.session import Options, open_session
from tests.onnx_models import random_inputs, reference, relative_error

TOLERANCE = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2}


@contextmanager
def loaded(device, model, batches, precision="fp32", **options):
    """The loaded model and its plan."""
    if precision == "bf16" and device.name == "interpreter":
        pytest.skip("the interpreter has no bfloat16")
    request = ModelRequest("model", build_network(model, batches), Precision(precision))
    with open_session(device, [request], Options(**{"l2_mode": "off"} | options)) as session:
        yield session.models["model"], session.plans["model"]


def run(device, model, inputs, precision="fp32", **options):
    batch = len(next(iter(inputs.values())))
    with loaded(device, model, [batch], precision, **options) as (on_device, _):
        return on_device.program_for(batch).infer(inputs)


def assert_matches_reference(device, model, precision="fp32", batch=2, **options):
    inputs = random_inputs(model, batch)
    actual, expected = run(device, model, inputs, precision, **options), reference(model, inputs)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype
        assert relative_error(actual[name], expected[name]) < TOLERANCE[precision]
