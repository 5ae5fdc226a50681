import itertools

import pytest

from tests.devices import network_of, plan_of
from tests.onnx_models import bottlenecks, mobile_network, perceptron, residual_network


def test_small_layers_lie_before_large_ones_but_for_the_first_which_nothing_prefetches():
    [program] = plan_of(network_of(perceptron((512, 512, 512, 16, 256)))).programs
    layers = sorted(
        (step.buffers["w"] for step in program.steps if "w" in step.buffers), key=lambda w: w.offset
    )
    assert [place.nbytes // 2 for place in layers] == [512 * 512, 16 * 256, 512 * 16, 512 * 512]


@pytest.mark.parametrize("make", [residual_network, bottlenecks, mobile_network])
def test_the_runs_fall_in_worth_and_no_prefetch_spans_other_layers_weights(make):
    planned = plan_of(network_of(make(), [1, 32]))
    assert all(a.worth >= b.worth for a, b in itertools.pairwise(planned.arena.ranges))
    assert sum(run.nbytes for run in planned.arena.ranges) == planned.arena.nbytes
    for program in planned.programs:
        prefetched = sum(step.buffers["ahead"].nbytes for step in program.steps if "ahead" in step.buffers)
        assert 0 < prefetched < planned.arena.nbytes
