"""The limit is read back from the driver, and the windows from the graphs' nodes."""

import json
import subprocess
import sys
from dataclasses import replace
from subprocess import PIPE

import pytest
from cuda.bindings import driver

from gpu.errors import UserError
from gpu.kernels.precision import Precision
from gpu.load.l2_pinning import decision
from gpu.plan.l2.hysteresis import REPIN_BATCHES
from gpu.plan.l2.policy import CACHES, L2Window
from gpu.plan.l2.verdict import trial
from gpu.plan.planner import ModelRequest
from gpu.progress import silent
from tests.devices import assert_matches_reference, loaded, network_of, session_of
from tests.onnx_models import Builder, random_inputs, residual_network
from tests.servers import wait_for

pytestmark = pytest.mark.gpu


def limit():
    return driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE)[1]


def windows(instance):
    found = [program.graph.windows() for program in instance.programs.values()]
    assert all(
        len(nodes) >= len(p.program.steps) for nodes, p in zip(found, instance.programs.values(), strict=True)
    )
    return {window for nodes in found for window in nodes}


def weighing(megabytes):
    b = Builder()
    return b.model(b.MatMul(b.input("N", 1000), b.normal(1000, 500 * megabytes) / 30))


def test_off_touches_nothing(cuda):
    before = limit()
    with loaded(cuda, residual_network(), [1, 2], l2_mode="off") as (instance, plan):
        assert windows(instance) == {(0, L2Window())}
        assert limit() == before == plan.l2.set_aside_bytes
        assert (plan.l2.reason, plan.l2.active, plan.l2.requested_bytes) == ("disabled", False, 0)


def test_on_sets_aside_weights_that_fit_and_gives_it_back(cuda):
    before = limit()
    with loaded(cuda, weighing(20), [1, 2], "fp16", l2_mode="on") as (instance, plan):
        assert windows(instance) == {(instance.model.weights, L2Window(plan.weight_bytes, 1.0))}
        assert plan.l2.requested_bytes == plan.weight_bytes <= limit() < plan.weight_bytes + 4_000_000
        assert (plan.l2.reason, plan.l2.set_aside_bytes) == ("forced", limit())
    assert limit() == before


def test_on_keeps_the_default_size_and_pins_the_arenas_start_for_weights_that_do_not_fit(cuda):
    before = limit()
    with loaded(cuda, weighing(140), [1], "fp16", l2_mode="on") as (instance, plan):
        assert limit() == before
        assert (
            windows(instance)
            == {(instance.model.weights, L2Window(before, 1.0))}
            == {(instance.model.weights, plan.l2_window)}
        )


def test_a_budget_over_the_maximum_is_clamped(cuda):
    with loaded(cuda, residual_network(), [1], l2_mode="on", l2_budget=1 << 30) as (instance, plan):
        assert limit() == cuda.l2.max_set_aside_bytes
        assert windows(instance) == {(instance.model.weights, L2Window(plan.weight_bytes, 1.0))}


def test_a_budget_of_nothing_is_not_granted(cuda):
    before = limit()
    with loaded(cuda, residual_network(), [1], l2_mode="on", l2_budget=0) as (instance, plan):
        assert (plan.l2.reason, limit()) == ("not_granted", before)
        assert windows(instance) == {(0, L2Window())}


def test_auto_measures_every_scheme_at_every_bucket_and_leaves_the_device_as_it_decided(cuda):
    before = limit()
    with loaded(cuda, weighing(20), [1, 2], "fp16", l2_mode="auto") as (instance, plan):
        for result in plan.l2.results:
            assert [(t.batch, t.cache) for t in result.trials] == [(n, c) for n in (1, 2) for c in CACHES]
        assert {result.scheme.kind for result in plan.l2.results} == {
            "weights",
            "both",
            "activations",
            "ratio",
        }
        assert limit() == (plan.l2.requested_bytes if plan.l2.active else before)
        assert (windows(instance) != {(0, L2Window())}) == plan.l2.active


def test_a_stored_verdict_is_not_measured_again_and_a_frozen_store_must_have_it(cuda, tmp_path):
    with (
        pytest.raises(UserError, match="frozen"),
        loaded(cuda, weighing(1), [1], l2_mode="auto", store=tmp_path, frozen=True),
    ):
        pass
    policies = []
    for frozen in (False, True):
        with loaded(cuda, weighing(1), [1], l2_mode="auto", store=tmp_path, frozen=frozen) as (_, plan):
            policies.append(plan.l2)
    assert policies[0] == policies[1]


def with_gains(monkeypatch, percent_by_batch):
    """What is measured depends on the GPU and its other users. What follows from it must not."""

    def measure(timer, instances, schemes, *_):
        def trials(gains):
            return tuple(
                trial(name, batch, cache, [100] * 10, [100 - gain] * 10)
                for name in instances
                for batch, gain in gains.items()
                for cache in CACHES
            )

        largest = max(schemes, key=lambda scheme: (scheme.kind == "weights", scheme.set_aside_bytes))
        return {
            s: trials(percent_by_batch if s == largest else dict.fromkeys(percent_by_batch, 0))
            for s in schemes
        }

    monkeypatch.setattr(decision, "measure_schemes", measure)


def test_auto_unpins_for_a_bucket_that_loses_and_pins_again_with_the_same_bits(cuda, monkeypatch):
    with_gains(monkeypatch, {1: 10, 2: -30})
    default, model = limit(), weighing(20)
    with session_of(cuda, network_of(model, [1, 2]), "fp16", l2_mode="auto") as session:
        on_device, pinned = session.instances["model"], limit()

        def run(rows):
            session.l2.before(on_device, program := on_device.program_for(rows))
            y = program.infer(random_inputs(model, rows))
            session.l2.after()
            return limit(), program.graph.windows()[0][1].nbytes, [a.tobytes() for a in y.values()]

        first = run(1)
        assert first[:2] == (pinned, on_device.model.planned.arena.nbytes)
        assert run(2)[:2] == (default, 0)
        later = [run(1) for _ in range(REPIN_BATCHES)]
        assert (later[0], later[-1]) == ((default, 0, first[2]), first)
        assert pinned > default


def test_auto_lets_go_while_another_process_has_a_context(cuda, monkeypatch):
    with_gains(monkeypatch, {1: 10})
    default = limit()
    script = "from cuda.bindings.driver import *; cuInit(0); cuDevicePrimaryCtxRetain(0); print(); input()"
    with session_of(cuda, network_of(weighing(20)), "fp16", l2_mode="auto") as session:
        assert (pinned := limit()) > default
        assert not session.l2.follow_sharing()
        with subprocess.Popen([sys.executable, "-uc", script], stdin=PIPE, stdout=PIPE) as other:
            other.stdout.readline()
            wait_for(session.l2.follow_sharing)
            assert (session.l2.policy.reason, limit()) == ("shared_gpu", default)
            other.communicate(b"\n")
        wait_for(session.l2.follow_sharing)
        assert (session.l2.policy.reason, limit()) == ("measured_gain", pinned)


def test_on_warns_with_the_loss_and_pins_all_the_same(cuda, monkeypatch, caplog):
    with_gains(monkeypatch, {1: 10, 2: -30})
    with loaded(cuda, weighing(20), [1, 2], "fp16", l2_mode="on") as (_, plan):
        assert plan.l2.largest_batches == {"model": 2}
    assert "30.0% slower for model at batch 2" in caplog.text


def test_models_divide_the_set_aside_by_priority_and_get_an_unloaded_ones_share(cuda):
    default = limit()
    with session_of(cuda, network_of(weighing(20)), "fp16", l2_mode="on") as session:
        alone = session.l2.policy.windows, limit()
        added = session.add(
            [ModelRequest("first", network_of(weighing(24)), Precision.FP16, l2_priority=1)], silent
        )
        shares = {name: window.nbytes for name, window in session.l2.policy.windows.items()}
        assert shares["first"] == session.instances["first"].model.planned.arena.nbytes
        assert shares["model"] == limit() - shares["first"] > 0
        session.remove(added, silent)
        assert (session.l2.policy.windows, limit()) == alone
        session.remove([session.instances["model"]], silent)
        assert (session.l2.policy.active, limit()) == (False, default)


def test_the_tuner_times_cudnns_layers_again_with_the_weights_pinned(cuda, tmp_path):
    b = Builder()
    model = b.model(b.conv(b.input("N", 64, 8, 8), 64, 64, name="y"))
    own = ("*gemm*", "direct*", "expansion*")
    for mode, records in (("off", [False]), ("on", [False, True])):
        options = {"planner": "tuned", "replays": 3, "deny": own, "store": tmp_path, "l2_mode": mode}
        assert_matches_reference(cuda, model, "fp16", **options)
        subjects = [json.loads(path.read_text())["subject"] for path in tmp_path.glob("winners-*")]
        assert sorted("pinned" in subject for subject in subjects) == records


def test_on_touches_nothing_where_the_facts_forbid_it(cuda, monkeypatch):
    before = limit()
    monkeypatch.setattr(cuda, "l2", replace(cuda.l2, capability=(8, 0)))
    with loaded(cuda, weighing(20), [1], "fp16", l2_mode="on") as (instance, plan):
        assert (plan.l2.reason, limit()) == ("not_hopper", before)
        assert windows(instance) == {(0, L2Window())}
