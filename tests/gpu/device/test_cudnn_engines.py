import numpy as np
import pytest

from gpu.errors import DeviceError
from gpu.graph.ir import Shape, Window
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, ConvTypes
from gpu.providers.interface import Candidate
from tests.devices import TOLERANCE, loaded
from tests.onnx_models import random_inputs, reference, relative_error, residual_network

pytestmark = pytest.mark.gpu

MEGABYTE = 10**6


def convolutions(plan):
    return [step for program in plan.programs for step in program.steps if step.op_type == "Conv"]


def assert_right_at_each_bucket(on_device, model, batches, precision):
    for batch in batches:
        inputs = random_inputs(model, batch, batch)
        actual = on_device.program_for(batch).infer(inputs)["y"]
        assert relative_error(actual, reference(model, inputs)["y"]) < TOLERANCE[precision]


def test_one_workspace_serves_engines_that_need_megabytes_of_it(cuda):
    model = residual_network(size=224, width=64)
    with loaded(cuda, model, [4, 16]) as (on_device, plan):
        needs = [step.choice.workspace_bytes for step in convolutions(plan)]
        assert len({need for need in needs if need > MEGABYTE}) >= 3
        assert plan.memory.workspace_bytes == max(needs)
        assert_right_at_each_bucket(on_device, model, [16, 4, 16], "fp32")


def test_the_workspace_limit_passes_over_engines_and_says_so(cuda):
    model = residual_network(size=224, width=64)
    with loaded(cuda, model, [16], workspace_limit=0) as (on_device, plan):
        assert plan.memory.workspace_bytes == 0
        assert any(
            candidate.rejected == "workspace" for step in convolutions(plan) for candidate in step.ranking
        )
        assert_right_at_each_bucket(on_device, model, [16], "fp32")


@pytest.mark.parametrize("precision", TOLERANCE)
def test_the_triton_fallback_runs_a_network_alone(cuda, monkeypatch, precision):
    monkeypatch.setattr(cuda, "cudnn_engines", lambda problem: ())
    model = residual_network(size=64, width=64)
    with loaded(cuda, model, [5], precision) as (on_device, plan):
        assert {step.choice.provider for step in convolutions(plan)} == {"triton"}
        assert_right_at_each_bucket(on_device, model, [5], precision)


def test_fp32_rejects_the_tensor_core_engines_that_rank_first(cuda):
    with loaded(cuda, residual_network(size=64, width=64), [8]) as (_, plan):
        assert {step.choice.math for step in convolutions(plan)} == {"fp32"}
        assert any(step.ranking[0].rejected == "uses_tf32" for step in convolutions(plan))


def test_the_nan_probe_tells_engines_apart_as_a_single_nan_does(cuda):
    problem = ConvProblem(ConvTypes.uniform(Math.TF32), Shape(2, 64, 14, 14), 64, Window(), activation="relu")
    arrays = {role: np.ones(operand.dims, "float32") for role, operand in problem.operands().items()}
    arrays["x"][1, 7, 7, 3] = np.nan
    verdicts = []
    for engine in cuda.cudnn_engines(problem)[:8]:
        try:
            probed = engine.keeps_nan()
        except DeviceError:
            continue
        with cuda.memory(8 * MEGABYTE + engine.workspace_bytes()) as base, cuda.stream() as stream:
            addresses = {role: base + (index << 20) for index, role in enumerate([*arrays, "workspace"])}
            for role, array in arrays.items():
                stream.write(addresses[role], array)
            stream.bind(problem, Candidate("cudnn", engine.algorithm), addresses)()
            stream.read(addresses["y"], y := np.empty_like(arrays["y"]))
            stream.synchronize()
        verdicts.append((probed, bool(np.isnan(y[1, 7, 7]).all())))
    assert set(verdicts) == {(True, True), (False, False)}


def test_the_first_ranked_engine_for_a_stem_can_be_built(cuda):
    window = Window((7, 7), (2, 2), (3, 3), (3, 3))
    first = cuda.cudnn_engines(
        ConvProblem(ConvTypes.uniform(Math.FP16), Shape(1, 4, 224, 224), 64, window, activation="relu")
    )[0]
    assert first.keeps_nan()
