import pytest

from gpu.plan.diff import Change, changes


def plan(*steps, shape="1x8"):
    listed = [{"nodes": list(nodes), "algorithm": name, "time_us": time} for nodes, name, time in steps]
    return {"programs": [{"shape": shape, "steps": listed}]}


def test_steps_that_are_fused_differently_are_compared_as_one_run():
    before = plan(("a", "same", 1), ("bc", "pair", 3), ("d", "alone", 2), ("e", "old", None))
    after = plan(("a", "same", 1), ("b", "alone", 2), ("cd", "pair", 2.5), ("e", "new", 1))
    assert changes(before, after) == [
        Change("1x8", ("b", "c", "d"), ("pair", "alone"), ("alone", "pair"), 5, 4.5),
        Change("1x8", ("e",), ("old",), ("new",), None, 1),
    ]


@pytest.mark.parametrize("other", [plan(("z", "x", 1)), plan(("a", "x", 1), shape="2x8")])
def test_plans_of_other_models_or_shapes_are_refused(other):
    with pytest.raises(ValueError, match="the two plans"):
        changes(plan(("a", "x", 1)), other)
