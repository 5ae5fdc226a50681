"""A frozen store whose records were measured with other kernels."""

import json
from dataclasses import replace

import pytest

from gpu.errors import UserError
from gpu.load import options
from gpu.providers import table
from gpu.providers.interface import TritonConvProvider
from tests.devices import loaded
from tests.gpu.tuning.test_tuner import MODEL, OTHERS, QUICK, faulty, good, tune
from tests.onnx_models import Builder


@pytest.fixture
def offer(monkeypatch):
    """Sets the only kernels for a convolution. Each is a function of the problem."""

    def replace_providers(*kernels):
        provider = TritonConvProvider(lambda problem, chip: [kernel(problem) for kernel in kernels], ())
        monkeypatch.setattr(table, "PROVIDERS", (provider, *OTHERS))

    return replace_providers


def by_rule(problem):
    return good(problem, 16)


def winner(problem):
    return replace(good(problem, 32), algorithm="winner")


@pytest.fixture
def frozen(device, offer, tmp_path):
    """The options of a frozen store in which "winner" won."""
    offer(winner)
    tune(device, store=tmp_path, l2_mode="auto")
    return {"store": tmp_path, "frozen": True, "l2_mode": "auto"}


def test_a_winner_that_changed_and_is_still_right_is_kept_without_its_time(device, offer, frozen, caplog):
    assert not tune(device, **frozen)[0].tuning_outdated
    files = {path: path.read_bytes() for path in frozen["store"].iterdir()}
    offer(by_rule, lambda problem: replace(good(problem, 64), algorithm="winner"))
    plan, step, _ = tune(device, **frozen)
    assert (step.choice.algorithm, step.choice.time_us, plan.tuning_outdated) == ("winner", None, True)
    assert "run `convserve tune` again" in caplog.text
    assert {path: path.read_bytes() for path in frozen["store"].iterdir()} == files


def test_a_winner_that_is_now_wrong_gives_way_to_the_heuristic(device, offer, frozen):
    offer(by_rule, lambda problem: replace(faulty(problem, "one_element"), algorithm="winner"))
    plan, step, _ = tune(device, **frozen)
    assert step.choice.algorithm == by_rule(step.problem).algorithm
    assert (plan.failed_kernels, plan.tuning_outdated) == ({"wrong_result": 1}, True)


def test_a_winner_that_is_gone_gives_way_to_the_heuristic(device, offer, frozen):
    offer(by_rule)
    plan, step, _ = tune(device, **frozen)
    assert (step.choice.algorithm, plan.tuning_outdated) == (by_rule(step.problem).algorithm, True)


def test_what_was_never_tuned_is_still_refused(device, frozen, monkeypatch):
    current = options.toolchain()
    monkeypatch.setattr(options, "toolchain", lambda: current | {"triton": "newer"})
    assert tune(device, **frozen)[0].tuning_outdated
    b = Builder()
    twice = b.model(b.Relu(b.conv(b.Relu(b.conv(b.input("N", 16, 3, 5), 16, 16, 1)), 16, 16, 1), name="y"))
    for model, batch in ((MODEL, 1), (twice, 2)):
        with pytest.raises(UserError, match="frozen"), loaded(device, model, [batch], **QUICK | frozen):
            pass


def test_a_model_that_release_0_1_0_ran_on_the_cpu_starts_from_its_store(interpreter, tmp_path):
    b, frozen = Builder(), {"store": tmp_path, "frozen": True, **QUICK}
    volume = b.model(b.Conv(b.input("N", 8, 2, 2, 2), b.normal(8, 8, 1, 1, 1)))
    with pytest.raises(UserError, match="frozen"), loaded(interpreter, volume, [1], **frozen):
        pass
    gpu = options.open_store(interpreter, options.Options(store=tmp_path)).gpu
    (tmp_path / "kernels-other.json").write_text(json.dumps({"format": 1, "gpu": gpu}))
    with loaded(interpreter, volume, [1], **frozen) as (_, plan):
        assert plan.tuning_outdated
    with pytest.raises(UserError, match="frozen"), loaded(interpreter, MODEL, [1], **frozen):
        pass
