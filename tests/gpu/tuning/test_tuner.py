"""The tuner's guards, proved with providers that are wrong, crash and stall; and its use of the store."""

import json
import logging
import multiprocessing
import os
import shutil
import time

import numpy as np
import pytest

from gpu.errors import UserError
from gpu.kernels.launch import MAX_COUNTERS, Launch, describe
from gpu.kernels.problems import Operand
from gpu.load import loader, options
from gpu.plan.diff import changes
from gpu.plan.report import plan_document
from gpu.providers import implicit_gemm, table
from gpu.providers.gemm_tilings import GemmTiling
from gpu.providers.interface import TritonConvProvider
from gpu.tuning import tuner
from tests.devices import loaded
from tests.onnx_models import Builder, random_inputs, reference, relative_error

_builder = Builder()
MODEL = _builder.model(
    _builder.Relu(_builder.conv(_builder.input("N", 16, 3, 5), 16, 16, 1, name="conv"), name="y")
)
INPUTS = random_inputs(MODEL)
OTHERS = [each for each in table.PROVIDERS if not (isinstance(each, TritonConvProvider) or each.is_costly)]
QUICK = {"planner": "tuned", "replays": 3}


class Misbehaves(Launch):
    """Crashes or stalls on the host, in the tuning process alone, when it is about to be launched."""

    def __getattribute__(self, name):
        if name == "sizes" and multiprocessing.parent_process():
            os._exit(9) if self.algorithm == "crashes" else time.sleep(600)
        return super().__getattribute__(name)


def faulty(problem, fault):
    operands = problem.operands() | {"arrivals": Operand((MAX_COUNTERS,), "int32")}
    function, constants = "tests.gpu.tuning.bad_kernels.faulty", {"C": 16, "FAULT": fault, "BLOCK": 32}
    launch = describe(fault, function, (1,), operands, {"pixels": problem.x.pixels}, constants)
    return Misbehaves(**vars(launch)) if fault in ("crashes", "stalls") else launch


def good(problem, rows):
    return implicit_gemm.launch(problem, GemmTiling(rows, 16, 16, 4, 2))


@pytest.fixture
def offer(monkeypatch, device):
    """Replaces every provider, cuDNN too, with these faults and then two good kernels."""

    def replace_providers(*faults):
        def provide(problem, chip):
            return [*(faulty(problem, fault) for fault in faults), good(problem, 16), good(problem, 32)]

        monkeypatch.setattr(table, "PROVIDERS", (TritonConvProvider(provide, ()), *OTHERS))

    return replace_providers


def tune(device, **given):
    """The plan, its convolution's step, and the output."""
    with loaded(device, MODEL, [2], **QUICK | given) as (model, plan):
        y = model.program_for(2).infer(INPUTS)["y"]
    assert relative_error(y, reference(MODEL, INPUTS)["y"]) < 1e-5
    return plan, plan.programs[0].steps[1], y


def verdicts(step):
    return {
        candidate.algorithm: candidate.rejected
        for candidate in step.ranking
        if "gemm" not in candidate.algorithm
    }


def forbid_measuring(monkeypatch, device):
    def refuse(*arguments):
        raise AssertionError("something was measured")

    with device.stream() as stream:
        for owner, name in ((tuner, "run_trials"), (type(stream), "time"), (loader, "is_stable")):
            monkeypatch.setattr(owner, name, refuse)


def test_wrong_kernels_are_rejected_untimed_recorded_and_counted(device, offer, tmp_path):
    offer("one_element", "skips_a_row", "overruns", "drops_nan", "none")
    plan, step, _ = tune(device, store=tmp_path)
    wrong = dict.fromkeys(["one_element", "skips_a_row", "overruns"], "wrong_result")
    assert verdicts(step) == wrong | {"drops_nan": "drops_nan", "none": None}
    assert all((candidate.time_us is None) == bool(candidate.rejected) for candidate in step.ranking)
    assert plan.failed_kernels == {"wrong_result": 3, "drops_nan": 1}
    [record] = tmp_path.glob("kernels-*.json")
    assert sum("rejected" in entry for entry in json.loads(record.read_text())["value"]) == 4


@pytest.mark.slow
def test_tuning_goes_on_past_a_crash_and_a_stall_and_never_tries_them_again(
    device, offer, tmp_path, monkeypatch
):
    offer("crashes", "stalls")
    # The good kernels have this deadline too, and their trials take seconds in the interpreter.
    _, step, _ = tune(device, store=tmp_path, stall_seconds=25)
    assert verdicts(step) == {"crashes": "crashed", "stalls": "stalled"}
    assert sum(candidate.time_us is not None for candidate in step.ranking) == 2
    forbid_measuring(monkeypatch, device)
    assert tune(device, store=tmp_path)[1] == step


def test_a_kernel_that_writes_to_a_bad_address_takes_down_the_child_alone(device, offer):
    offer("bad_address")
    assert verdicts(tune(device)[1]) == {"bad_address": "crashed"}


@pytest.mark.slow
def test_a_kernel_that_is_right_but_not_repeatable_is_quarantined(device, offer, tmp_path):
    offer("rare_race")
    tune(device, store=tmp_path, replays=0)
    # Make it the fastest, whichever that really was.
    [path] = tmp_path.glob("kernels-*")
    record = json.loads(path.read_text())
    next(entry for entry in record["value"] if entry["algorithm"] == "rare_race")["time_us"] = 0.01
    path.write_text(json.dumps(record))
    next(tmp_path.glob("winners-*")).unlink()
    plan, step, _ = tune(device, store=tmp_path, replays=120)
    assert verdicts(step) == {"rare_race": "unstable"}
    assert plan.failed_kernels == {"unstable": 1}


def test_a_copied_store_starts_frozen_with_the_same_bits_and_a_miss_is_refused(
    device, offer, tmp_path, monkeypatch
):
    offer()
    plan, _, y = tune(device, store=tmp_path / "here", l2_mode="auto")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    forbid_measuring(monkeypatch, device)
    again, _, y_again = tune(device, store=tmp_path / "there", frozen=True, l2_mode="auto")
    assert again == plan
    assert np.array_equal(y, y_again)
    with (
        pytest.raises(UserError, match="frozen"),
        loaded(device, MODEL, [1], store=tmp_path / "there", frozen=True, **QUICK),
    ):
        pass


def test_deny_takes_the_runner_up_with_no_timing_and_the_diff_gives_the_cost(
    device, offer, tmp_path, monkeypatch
):
    offer()
    before, winner, _ = tune(device, store=tmp_path)
    with device.stream() as stream:
        monkeypatch.setattr(type(stream), "time", None)
    after, runner_up, _ = tune(device, store=tmp_path, deny=(winner.choice.algorithm,))
    [change] = changes(plan_document(before), plan_document(after))
    assert (change.layers, change.before, change.after) == (
        ("conv",),
        (winner.choice.algorithm,),
        (runner_up.choice.algorithm,),
    )
    assert (change.before_us, change.after_us) == (winner.choice.time_us, runner_up.choice.time_us)
    assert change.before != change.after


def test_another_toolchain_outdates_a_record(device, offer, tmp_path, monkeypatch, caplog):
    offer()
    tune(device, store=tmp_path)
    current = options.toolchain()
    monkeypatch.setattr(options, "toolchain", lambda: current | {"triton": "newer"})
    offer("none")
    with caplog.at_level(logging.WARNING):
        assert verdicts(tune(device, store=tmp_path)[1]) == {"none": None}
    assert "measured with other kernels or libraries" in caplog.text


def test_with_no_time_to_tune_the_heuristic_serves_and_nothing_is_stored_as_tuned(
    device, offer, tmp_path, caplog
):
    offer()
    _, step, _ = tune(device, store=tmp_path, tune_seconds=0)
    assert step.choice == tune(device, planner="heuristic")[1].choice
    assert "--tune-budget ran out" in caplog.text
    assert not list(tmp_path.glob("kernels-*"))


def test_where_no_second_process_may_open_the_gpu_kernels_are_tried_in_this_one(
    device, offer, monkeypatch, caplog
):
    offer("one_element")
    monkeypatch.setattr(device, "opener", lambda: None)
    plan, step, _ = tune(device)
    assert (plan.failed_kernels, step.choice.time_us > 0) == ({"wrong_result": 1}, True)
    assert "EXCLUSIVE_PROCESS" in caplog.text
