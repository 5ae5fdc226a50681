from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu.plan import l2

H100 = l2.L2Facts((9, 0), 50 << 20, 32_768_000, 9_830_400, 128 << 20)


@pytest.mark.parametrize(
    ("mode", "facts", "reason"),
    [
        ("off", H100, "disabled"),
        ("on", None, "no_gpu"),
        ("on", replace(H100, capability=(8, 0)), "not_hopper"),
        ("on", replace(H100, capability=(10, 0)), "not_hopper"),
        ("on", replace(H100, mig=True), "mig"),
        ("auto", replace(H100, mps=True), "mps"),
    ],
)
def test_pinning_is_not_tried_where_it_cannot_work(mode, facts, reason):
    assert l2.obstacle(mode, facts)[0] == reason


@pytest.mark.parametrize(
    ("weights", "budget", "expected"),
    [
        (23_000_000, None, 23_000_000),
        (51_000_000, None, 9_830_400),
        (51_000_000, 20_000_000, 20_000_000),
        (1000, 1 << 30, 32_768_000),
    ],
)
def test_the_request_is_the_weights_the_default_or_the_clamped_budget(weights, budget, expected):
    assert l2.obstacle("on", H100) is None
    assert l2.request_bytes(H100, weights, budget) == expected


@given(st.lists(st.integers(0, 1 << 30), min_size=1, max_size=4), st.integers(1 << 20, 32_768_000))
def test_no_more_is_marked_persisting_than_the_set_aside_holds(weights, set_aside):
    windows = l2.windows(H100, weights, set_aside)
    marked = sum(window.nbytes * float(np.float32(window.ratio)) for window in windows)
    assert 0.99 * min(set_aside, sum(weights)) <= marked <= set_aside
    assert all(window.nbytes <= H100.max_window_bytes for window in windows)


def trial(*on_us):
    return l2.L2Trial("model", 1, "swept", (100.0,) * len(on_us), on_us)


GAIN, EVEN = trial(95, 95.2, 94.9, 95.1), trial(100, 100.1, 99.9, 100)


@pytest.mark.parametrize(
    ("trials", "reason"),
    [
        ([GAIN, EVEN], "measured_gain"),
        ([GAIN, trial(101.5, 101.5, 101.5, 101.5)], "measured_gain"),
        ([GAIN, trial(102.5, 102.5, 102.5, 102.5)], "no_gain"),
        ([EVEN], "no_gain"),
        ([trial(85, 108, 90, 102)], "no_gain"),
    ],
)
def test_auto_pins_for_a_gain_beyond_noise_with_no_loss_over_two_percent(trials, reason):
    assert l2.verdict(trials)[0] == reason
