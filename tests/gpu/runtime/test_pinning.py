"""The limit is read back from the driver, and the windows from the graphs' nodes."""

from dataclasses import replace

import pytest
from cuda.bindings import driver

from gpu.plan.l2 import L2Window
from tests.devices import loaded
from tests.onnx_models import Builder, residual_network

pytestmark = pytest.mark.gpu


def limit():
    return driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE)[1]


def windows(model):
    found = [program.recording.windows() for program in model.programs.values()]
    assert all(
        len(nodes) >= len(p.program.steps) for nodes, p in zip(found, model.programs.values(), strict=True)
    )
    return {window for nodes in found for window in nodes}


def weighing(megabytes):
    b = Builder()
    return b.model(b.MatMul(b.input("N", 1000), b.normal(1000, 500 * megabytes) / 30))


def test_off_touches_nothing(cuda):
    before = limit()
    with loaded(cuda, residual_network(), [1, 2], l2_mode="off") as (model, plan):
        assert windows(model) == {(0, L2Window())}
        assert limit() == before == plan.l2.set_aside_bytes
        assert (plan.l2.reason, plan.l2.active, plan.l2.requested_bytes) == ("disabled", False, 0)


def test_on_sets_aside_weights_that_fit_and_gives_it_back(cuda):
    before = limit()
    with loaded(cuda, weighing(20), [1, 2], "fp16", l2_mode="on") as (model, plan):
        assert windows(model) == {(model.weights, L2Window(plan.weight_bytes, 1.0))}
        assert plan.l2.requested_bytes == plan.weight_bytes <= limit() < plan.weight_bytes + 4_000_000
        assert (plan.l2.reason, plan.l2.set_aside_bytes) == ("forced", limit())
    assert limit() == before


def test_on_keeps_the_default_size_for_weights_that_do_not_fit(cuda):
    before = limit()
    with loaded(cuda, weighing(140), [1], "fp16", l2_mode="on") as (model, plan):
        [(_, window)] = windows(model)
        assert limit() == before
        assert window == plan.l2_window
        assert window.nbytes <= cuda.l2.max_window_bytes < plan.weight_bytes
        assert 0.99 * before < window.nbytes * window.ratio <= before


def test_a_budget_over_the_maximum_is_clamped(cuda):
    with loaded(cuda, residual_network(), [1], l2_mode="on", l2_budget=1 << 30) as (model, plan):
        assert limit() == cuda.l2.max_set_aside_bytes
        assert windows(model) == {(model.weights, L2Window(plan.weight_bytes, 1.0))}


def test_a_budget_of_nothing_is_not_granted(cuda):
    before = limit()
    with loaded(cuda, residual_network(), [1], l2_mode="on", l2_budget=0) as (model, plan):
        assert (plan.l2.reason, limit()) == ("not_granted", before)
        assert windows(model) == {(0, L2Window())}


def test_auto_measures_and_leaves_the_device_as_it_decided(cuda):
    before = limit()
    with loaded(cuda, weighing(20), [1, 2], "fp16", l2_mode="auto") as (model, plan):
        assert {(trial.batch, trial.cache) for trial in plan.l2.trials} == {
            (batch, cache) for batch in (1, 2) for cache in ("warm", "swept")
        }
        pinned = {"measured_gain": True, "no_gain": False}[plan.l2.reason]
        assert (limit() != before) == pinned
        assert (windows(model) != {(0, L2Window())}) == pinned


def test_on_touches_nothing_where_the_facts_forbid_it(cuda, monkeypatch):
    before = limit()
    monkeypatch.setattr(cuda, "l2", replace(cuda.l2, capability=(8, 0)))
    with loaded(cuda, weighing(20), [1], "fp16", l2_mode="on") as (model, plan):
        assert (plan.l2.reason, limit()) == ("not_hopper", before)
        assert windows(model) == {(0, L2Window())}
