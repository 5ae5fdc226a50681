from contextlib import ExitStack

from gpu.kernels.precision import Precision
from gpu.plan.planner import ModelRequest, plan_model
from gpu.progress import silent
from gpu.providers.interface import Target
from gpu.runtime.context import open_context
from gpu.runtime.executor import open_executor
from gpu.runtime.finite import kernels_of
from gpu.runtime.loaded_program import BatchItem, load_program
from gpu.runtime.weights import upload_weights
from tests.devices import network_of
from tests.onnx_models import Builder, random_inputs, reference, relative_error


def test_two_contexts_run_one_copy_of_the_weights_side_by_side(device):
    b = Builder()
    model = b.model(b.conv(b.input("N", 512, 2, 2), 512, 16, name="y"))
    planned = plan_model(ModelRequest("model", network_of(model, [1]), Precision.FP16), Target(device.chip))
    [program] = planned.programs
    assert any("arrivals" in step.buffers for step in program.steps)
    device.require(kernels_of(program), silent)
    with ExitStack() as stack:
        weights, runs = stack.enter_context(upload_weights(device, planned.arena)), []
        for seed in range(2):
            context = stack.enter_context(open_context(device))
            stack.enter_context(context.reserve(planned.memory))
            loaded = stack.enter_context(load_program(context, program, weights))
            item = BatchItem(random_inputs(model, 1, seed), {"y": None}, 1)
            runs.append((stack.enter_context(open_executor(context)), loaded, item))
        for _ in range(50 if device.l2 else 1):
            pending = [executor.launch(loaded, [item], None, False) for executor, loaded, item in runs]
        for batch, (_, _, item) in zip(pending, runs, strict=True):
            batch.wait()
            assert relative_error(item.outputs["y"], reference(model, item.inputs)["y"]) < 2e-3
