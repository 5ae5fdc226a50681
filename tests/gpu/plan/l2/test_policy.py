from dataclasses import replace

import pytest

from gpu.plan.l2.policy import L2Facts, obstacle

H100 = L2Facts((9, 0), 50 << 20, 32_768_000, 9_830_400, 128 << 20)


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
    assert obstacle(mode, facts)[0] == reason


def test_nothing_stands_in_the_way_on_an_h100():
    assert obstacle("on", H100) is None
