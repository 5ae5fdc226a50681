import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu.plan.l2.policy import WeightRange
from gpu.plan.l2.schemes import L2Demand, candidates, forced
from tests.gpu.plan.l2.test_policy import H100

STEP = 3_276_800
MB = 1_000_000


def demand(name, *runs, priority=0):
    """Runs are megabytes and their worth."""
    return L2Demand(
        name, tuple(WeightRange(size * MB, worth) for size, worth in runs), (MB, 8 * MB), priority
    )


def pinned(scheme):
    return {share.model: share.weight_bytes for share in scheme.shares}


@pytest.mark.parametrize(
    ("megabytes", "budget", "requested", "held"),
    [
        (23, None, 23 * MB, 23 * MB),
        (51, None, 9_830_400, 9_830_400),
        (51, 20 * MB, 20 * MB, 7 * STEP),
        (1, 1 << 30, 32_768_000, MB),
    ],
)
def test_on_asks_for_the_weights_the_default_or_the_clamped_budget(megabytes, budget, requested, held):
    scheme = forced(H100, [demand("a", (megabytes, 1))], budget, STEP)
    assert (scheme.set_aside_bytes, pinned(scheme)) == (requested, {"a": held})


def test_the_set_aside_goes_to_the_bytes_that_are_worth_most_whoever_has_them():
    demands = [demand("a", (2, 9), (30, 1)), demand("b", (3, 8), (30, 2))]
    assert pinned(forced(H100, demands, None, STEP)) == {"a": 2 * MB, "b": 9_830_400 - 2 * MB}


def test_a_model_with_priority_is_pinned_whole_before_any_other():
    demands = [demand("a", (2, 9), (50, 8)), demand("b", (23, 1), priority=1)]
    assert pinned(forced(H100, demands, None, STEP)) == {"a": 8 * STEP - 23 * MB, "b": 23 * MB}
    for scheme in candidates(H100, demands, None, STEP):
        assert not scheme.share("a").weight_bytes or scheme.share("b").weight_bytes == 23 * MB


def test_auto_tries_every_size_up_to_the_first_that_holds_all_and_every_kind():
    schemes = candidates(H100, [demand("a", (12, 2)), demand("b", (9, 1))], None, STEP)
    assert [s.set_aside_bytes for s in schemes if s.kind == "weights"] == [n * STEP for n in range(1, 8)]
    assert {scheme.kind for scheme in schemes} == {"weights", "both", "activations", "ratio", "one_model"}
    assert {"b": 9 * MB} in map(pinned, schemes)


def test_a_budget_leaves_auto_one_size():
    assert {s.set_aside_bytes for s in candidates(H100, [demand("a", (50, 1))], 5 * MB, STEP)} == {2 * STEP}


runs = st.lists(st.builds(WeightRange, st.integers(1, 200 * MB), st.floats(0, 1)), min_size=1, max_size=3)
demands = st.lists(st.tuples(runs, st.integers(0, 100 * MB), st.integers(-1, 1)), min_size=1, max_size=4)


@given(demands, st.none() | st.integers(1, 50 * MB))
def test_no_scheme_marks_more_than_its_set_aside_holds_or_the_device_allows(described, budget):
    models = [
        L2Demand(str(i), tuple(runs), (n, 2 * n), priority) for i, (runs, n, priority) in enumerate(described)
    ]
    on = forced(H100, models, budget, STEP)
    assert sum(pinned(on).values()) >= min(on.set_aside_bytes, sum(model.weight_bytes for model in models))
    for scheme in [on, *candidates(H100, models, budget, STEP)]:
        windows = [share.weights for share in scheme.shares]
        marked = sum(window.nbytes * float(np.float32(window.ratio)) for window in windows)
        marked += max(share.activation_bytes for share in scheme.shares)
        assert marked <= -(-scheme.set_aside_bytes // STEP) * STEP <= H100.max_set_aside_bytes
        assert all(window.nbytes <= H100.max_window_bytes for window in windows)
