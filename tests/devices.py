"""Running a model through the real passes, plan and kernels."""

from contextlib import contextmanager

import pytest

from gpu.graph.host import HostModel
from gpu.graph.network import build_network
from gpu.graph.onnx_file import signature
from gpu.graph.probe import probe_model
from gpu.kernels.launch import H100
from gpu.kernels.precision import Precision
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.planner import ModelRequest, lower, plan_model
from gpu.progress import silent
from gpu.providers.interface import Target
from gpu.providers.limits import Limits
from gpu.runtime.executor import open_executor
from gpu.runtime.loaded_program import BatchItem
from tests.onnx_models import random_inputs, reference, relative_error

TOLERANCE = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2}


def network_of(model, batches=(1,), shapes=(), sample=None):
    return build_network(
        model, probe_model(HostModel(model, 1), signature(model), shapes, sample), batches, shapes
    )


def tasks_of(model, precision="fp16", batch=1):
    [shapes] = (network := network_of(model, [batch])).graphs
    return [starts[0] for starts in lower(ModelRequest("model", network, Precision(precision)), shapes)[1]]


def plan_of(network, precision="fp16"):
    """The plan for an H100, with nothing run."""
    return plan_model(ModelRequest("model", network, Precision(precision)), Target(H100))


def compile_ahead(device, networks, precision="fp32"):
    """Returns the device."""
    if device.name != "interpreter":
        requests = (ModelRequest("model", network, Precision(precision)) for network in networks)
        plans = (plan_model(request, device.target(Limits())) for request in requests)
        launches = (
            step.choice.launch for plan in plans for program in plan.programs for step in program.steps
        )
        device.require({launch.kernel for launch in launches if launch}, silent)
    return device


@contextmanager
def session_of(device, network, precision="fp32", **options):
    """It is not checked at load unless a test asks, since the test itself compares."""
    if precision == "bf16" and device.name == "interpreter":
        pytest.skip("the interpreter has no bfloat16")
    own = {key: options.pop(key) for key in ("tolerance", "max_shapes") if key in options}
    request = ModelRequest("model", network, Precision(precision), **own)
    with open_session(device, [request], Options(**{"l2_mode": "off", "check": False} | options)) as session:
        yield session


@contextmanager
def loaded(device, model, batches, precision="fp32", **options):
    """The loaded model and its plan."""
    with session_of(device, network_of(model, batches), precision, **options) as session:
        yield session.instances["model"], session.plan("model")


def run_together(session, inputs, outputs):
    """One batch of several callers. Each one's outputs are filled."""
    batch = [
        BatchItem(sent, wanted, len(next(iter(sent.values()))))
        for sent, wanted in zip(inputs, outputs, strict=True)
    ]
    program = session.instances["model"].program_for(sum(item.rows for item in batch))
    with open_executor(session.context) as executor, session.device.lock:
        executor.launch(program, batch, None, is_behind=False).wait()


def run(device, model, inputs, precision="fp32", **options):
    return run_with_plan(device, model, inputs, precision, **options)[0]


def run_with_plan(device, model, inputs, precision="fp32", **options):
    """The outputs, and the steps that gave them."""
    network = network_of(model, [(*next(iter(inputs.values())).shape, 1)[0]], sample=inputs)
    with session_of(device, network, precision, **options) as session:
        program = session.instances["model"].program_for(0)
        return program.infer(inputs), program.program.steps


def assert_matches_reference(device, model, precision="fp32", batch=2, **options):
    inputs = random_inputs(model, batch)
    actual, steps = run_with_plan(device, model, inputs, precision, **options)
    expected = reference(model, inputs)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype
        assert relative_error(actual[name], expected[name]) < TOLERANCE[precision]
    return steps
