import itertools

from hypothesis import given
from hypothesis import strategies as st

from gpu.plan.memory import ALIGNMENT_BYTES, Lifetime, lay_out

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
