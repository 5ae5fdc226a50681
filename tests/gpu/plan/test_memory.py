import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu.plan.memory import ALIGNMENT_BYTES, Lifetime, lay_out, peak_bytes
from tests.devices import network_of, plan_of
from tests.onnx_models import bottlenecks, cross_stage_network, mobile_network, residual_network
from tests.random_graphs import random_graph

lifetimes = st.builds(
    lambda nbytes, first, length: Lifetime(nbytes, first, first + length),
    st.integers(1, 5000),
    st.integers(0, 10),
    st.integers(0, 5),
)


@given(st.lists(lifetimes, max_size=25))
def test_buffers_that_are_alive_together_share_no_byte(buffers):
    offsets, total = lay_out(dict(enumerate(buffers)))
    for step in range(16):
        alive = [(offsets[i], b.nbytes) for i, b in enumerate(buffers) if b.first_step <= step <= b.last_step]
        for (start, nbytes), (following, _) in itertools.pairwise([*sorted(alive), (total, 0)]):
            assert start % ALIGNMENT_BYTES == 0
            assert start + nbytes <= following


def test_a_chain_needs_room_for_two_buffers():
    assert lay_out({step: Lifetime(1024, step, step + 1) for step in range(10)})[1] == 2048


@given(st.lists(lifetimes, max_size=25))
def test_the_peak_is_the_most_that_is_alive_at_any_step(buffers):
    alive = (sum(b.nbytes for b in buffers if b.first_step <= step <= b.last_step) for step in range(16))
    assert peak_bytes(buffers) == max(alive)


def test_a_large_input_does_not_push_a_resnets_three_live_buffers_apart():
    sizes_and_lives = [(3, 0, 0), (2, 0, 2), (2, 1, 2), (2, 2, 4), (2, 3, 4), (2, 4, 5)]
    buffers = [Lifetime(1024 * size, first, last) for size, first, last in sizes_and_lives]
    assert lay_out(dict(enumerate(buffers)))[1] == 6 * 1024


@pytest.mark.parametrize("make", [residual_network, bottlenecks, mobile_network, cross_stage_network])
def test_a_networks_arena_is_within_a_tenth_of_its_peak(make):
    [program] = plan_of(network_of(make(), [32])).programs
    assert program.activation_bytes <= 1.1 * program.peak_live_bytes


@pytest.mark.parametrize("seed", range(15))
def test_no_step_of_a_random_network_writes_over_a_buffer_that_a_later_one_reads(seed):
    [program] = plan_of(network_of(random_graph(seed), [2])).programs
    for index, step in enumerate(program.steps):
        alive = sorted((at, at + n) for at, (n, first, last) in program.layout if first <= index <= last)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(alive))
        for place in (place for place in step.buffers.values() if place.arena == "activations"):
            assert any(start <= place.offset and place.offset + place.nbytes == end for start, end in alive)
