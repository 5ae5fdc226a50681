"""Whole networks through the real passes, memory plan and kernels."""

import gc
import weakref

import numpy as np
import pytest

from gpu.errors import ModelError
from gpu.kernels.precision import Precision
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.planner import ModelRequest
from gpu.plan.report import plan_document
from gpu.progress import silent
from tests.devices import (
    TOLERANCE,
    assert_matches_reference,
    loaded,
    network_of,
    run,
    run_together,
    session_of,
)
from tests.onnx_models import (
    Builder,
    random_inputs,
    reference,
    relative_error,
    residual_network,
    two_way_network,
)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_residual_network_matches_onnx_runtime(device, precision):
    assert_matches_reference(device, residual_network(size=20), precision, batch=3)


def test_several_inputs_and_outputs_work(device):
    assert_matches_reference(device, two_way_network())


def test_a_float16_file_keeps_its_types(device):
    b = Builder("float16")
    assert_matches_reference(device, b.model(b.Relu(b.conv(b.input("N", 3, 6, 6), 3, 8))), "fp16")


@pytest.mark.parametrize("precision", TOLERANCE)
def test_nan_reaches_its_own_rows_output_and_no_other(device, precision):
    model = residual_network()
    inputs = random_inputs(model, 3)
    inputs["x"][1, 0, 5, 5] = np.nan
    assert np.isnan(run(device, model, inputs, precision)["y"]).tolist() == [
        [False] * 10,
        [True] * 10,
        [False] * 10,
    ]


def test_callers_get_their_own_rows_whatever_ran_before(device):
    model = two_way_network()
    with session_of(device, network_of(model, [2, 4, 16])) as session:
        allocations = device.allocations
        for seed, rows in enumerate([(7, 3), (2,), (1, 1, 1), (3, 7)]):
            inputs = [random_inputs(model, count, 10 * seed + caller) for caller, count in enumerate(rows)]
            outputs = [{"mean": np.empty((count, 8), "float32")} for count in rows]
            run_together(session, inputs, outputs)
            for sent, received in zip(inputs, outputs, strict=True):
                assert relative_error(received["mean"], reference(model, sent)["mean"]) < 1e-5
        assert device.allocations == allocations


def test_models_share_the_arena_but_not_their_weights(device):
    models = {"one": residual_network(seed=1), "two": residual_network(seed=2, size=24)}
    requests = [ModelRequest(name, network_of(model, [2]), Precision.FP32) for name, model in models.items()]
    with open_session(device, requests, Options(l2_mode="off")) as session:
        programs = {name: session.instances[name].program_for(2) for name in models}
        assert programs["one"].context.activations == programs["two"].context.activations
        assert session.plan("one").memory.activation_bytes == programs["two"].program.activation_bytes
        for name, model in models.items():
            inputs = random_inputs(model)
            assert relative_error(programs[name].infer(inputs)["y"], reference(model, inputs)["y"]) < 1e-5


def test_the_plan_lists_every_bucket_over_one_copy_of_the_weights(device):
    with loaded(device, residual_network(), [1, 4]) as (_, plan):
        small, large = plan_document(plan)["programs"]
    assert (small["shape"], large["shape"]) == ("1x3x16x16", "4x3x16x16")
    stems = [next(step for step in program["steps"] if step["op"] == "Conv") for program in (small, large)]
    assert stems[0]["buffers"]["w"] == stems[1]["buffers"]["w"]
    assert stems[0]["algorithm"] in [candidate["algorithm"] for candidate in stems[0]["ranking"]]


@pytest.mark.parametrize(("weight_size", "input_size"), [(1e6, 1e-3), (1e-7, 1e4)])
def test_weights_outside_float16s_range_keep_their_scale_in_the_epilogue(device, weight_size, input_size):
    b = Builder()
    model = b.model(b.Conv(b.input("N", 16, 4, 4), weight_size * b.normal(16, 16, 1, 1), name="y"))
    inputs = {"x": random_inputs(model)["x"] * np.float32(input_size)}
    assert relative_error(run(device, model, inputs, "fp16")["y"], reference(model, inputs)["y"]) < 1e-3


def square(name, side, seed=0):
    """Its activations grow with its side, and its weights do not."""
    b = Builder(seed=seed)
    model = b.model(b.Relu(b.conv(b.input("N", 8, side, side), 8, 8, 1), name="y"))
    return model, ModelRequest(name, network_of(model, [2]), Precision.FP32)


def assert_right(model, on_device):
    inputs = random_inputs(model)
    assert relative_error(on_device.program_for(2).infer(inputs)["y"], reference(model, inputs)["y"]) < 1e-5


def test_a_model_that_is_removed_gives_back_its_weights_and_its_part_of_the_arena(device):
    (small, first), (large, second) = square("small", 2), square("large", 512 if device.l2 else 8)
    with open_session(device, [first], Options(l2_mode="off")) as session:
        before = session.memory, session.context.activation_arena.nbytes
        added = session.add([second], silent)
        assert session.context.activation_arena.nbytes > before[1]
        assert_right(large, session.instances["large"])
        network = weakref.ref(second.network.folded)
        session.remove(added, silent)
        assert (session.memory, session.context.activation_arena.nbytes) == before
        assert_right(small, session.instances["small"])
        del added, second
        gc.collect()
        assert network() is None


def test_a_replaced_model_runs_beside_its_successor_until_it_is_removed(device):
    (old, first), (new, second) = square("net", 2, seed=1), square("net", 2, seed=2)
    with open_session(device, [first], Options(l2_mode="on")) as session:
        before, replaced = session.memory, session.instances["net"]
        session.add([second], silent, [replaced])
        assert_right(old, replaced)
        session.remove([replaced], silent)
        assert_right(new, session.instances["net"])
        assert session.memory == before


def test_a_load_that_fails_half_way_leaves_all_as_it_was(device):
    (model, first), b = square("kept", 2), Builder()
    plain = b.model(b.Conv(b.input("N", 8, 2, 2), b.normal(8, 8, 1, 1), name="y"))
    broken = ModelRequest("broken", network_of(plain, [2]), Precision.FP32)

    def fail_on_the_second(stage, done, total):
        if stage == "Capturing graphs" and len(session.context.reservations.requirements) == 3:
            raise ModelError("no")

    with open_session(device, [first], Options(l2_mode="on")) as session:
        before = session.plan("kept")
        with pytest.raises(ModelError):
            session.add([square("other", 4)[1], broken], fail_on_the_second)
        assert (list(session.instances), session.plan("kept")) == (["kept"], before)
        assert_right(model, session.instances["kept"])


def test_each_step_is_timed_once_for_a_store(device, tmp_path):
    plans = []
    for _ in range(2):
        with open_session(
            device, [square("net", 2)[1]], Options(l2_mode="off", profile=True, store=tmp_path)
        ) as s:
            plans.append(s.plan("net"))
    [times], [program] = plans[0].profiles.values(), plans[0].programs
    assert len(times) == len(program.steps)
    assert min(times) > 0
    assert plans[1].profiles == plans[0].profiles
