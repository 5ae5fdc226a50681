import numpy as np
import pytest
from scipy import stats

from gpu.plan.l2.hysteresis import REPIN_BATCHES, PinningHysteresis
from gpu.plan.l2.policy import L2Scheme, SchemeResult
from gpu.plan.l2.verdict import decide, finalists, interval, trial, worst_loss


def result(percents, size=1, noise=0.1, rounds=30, seed=0):
    """For each model and batch, the gain with a warm cache and with a swept one. The GPU drifts by 5%."""
    random, trials = np.random.default_rng(seed), []
    for (model, batch), gains in percents.items():
        for cache, gain in zip(("warm", "swept"), gains, strict=True):
            off = np.linspace(100, 105, rounds)
            trials.append(
                trial(model, batch, cache, off, off * (1 - random.normal(gain, noise, rounds) / 100))
            )
    return SchemeResult(L2Scheme("weights", size, ()), tuple(trials), True)


@pytest.mark.parametrize("count", [10, 25, 100])
@pytest.mark.parametrize("confidence", [0.95, 0.998])
def test_the_interval_is_scipys_for_a_median(count, confidence):
    values = np.random.default_rng(count).normal(size=count)
    assert interval(values, confidence) == tuple(stats.quantile_test(values).confidence_interval(confidence))


@pytest.mark.parametrize(
    ("gains", "largest"),
    [
        ({1: (0, 5), 2: (0, 0)}, 2),
        ({1: (0, 0.7)}, 1),
        ({1: (-1.5, 20)}, 1),
        ({1: (0, 5), 2: (0, -1.5), 4: (0, 0)}, 1),
        ({1: (0, 5), 2: (0, 3), 4: (-50, -50)}, 2),
        ({1: (-2.5, 20)}, None),
        ({1: (-3, -3), 2: (5, 5)}, None),
        ({1: (0, 0)}, None),
    ],
)
def test_auto_pins_for_a_gain_and_up_to_the_first_bucket_that_loses(gains, largest):
    policy = decide((result({("a", batch): pair for batch, pair in gains.items()}),), {"a": 0})
    assert (policy.reason, policy.largest_batches.get("a")) == (
        "measured_gain" if largest else "no_gain",
        largest,
    )


def test_noise_is_seldom_taken_for_a_gain():
    flat = {("a", batch): (0, 0) for batch in (1, 2, 4, 8, 16, 32)}
    assert sum(decide((result(flat, noise=1, seed=seed),), {"a": 0}).active for seed in range(100)) <= 3


def test_too_few_rounds_prove_nothing():
    assert not decide((result({("a", 1): (5, 5)}, rounds=4),), {"a": 0}).active


def test_a_model_bears_up_to_two_percent_for_anothers_gain_and_runs_unpinned_beyond():
    policy = decide(
        (result({("a", 1): (0, 20), ("b", 1): (-1.5, -1.5), ("b", 2): (-5, -5), ("c", 1): (-3, 0)}),),
        dict.fromkeys("abc", 0),
    )
    assert policy.largest_batches == {"a": 1, "b": 1, "c": 0}
    assert "slower for b" in policy.detail


@pytest.mark.parametrize(("priority", "size"), [(0, 1), (1, 2)])
def test_the_largest_gain_wins_unless_another_model_has_priority(priority, size):
    options = [{("a", 1): (0, 20), ("b", 1): (0, 0)}, {("a", 1): (0, 0), ("b", 1): (0, 4)}]
    results = tuple(result(gains, size) for size, gains in enumerate(options, 1))
    priorities = {"a": 0, "b": priority}
    assert finalists(results, priorities)[0] == decide(results, priorities).scheme == results[size - 1].scheme


def test_the_loss_that_on_warns_of_is_the_worst_beyond_noise():
    assert worst_loss(result({("a", 1): (-3, 0), ("a", 2): (-9, 0)}).trials).batch == 2
    assert worst_loss(result({("a", 1): (-1, -3)}, noise=20, rounds=10).trials) is None


def test_the_set_aside_is_unpinned_at_once_and_pinned_again_only_after_many_unharmed_batches():
    hysteresis = PinningHysteresis()
    assert [hysteresis.should_pin(harmed) for harmed in (False, True)] == [True, False]
    assert not any(hysteresis.should_pin(index % 10 == 9) for index in range(1000))
    assert [hysteresis.should_pin(False) for _ in range(REPIN_BATCHES + 1)].index(True) == REPIN_BATCHES - 1
