"""Views, against NumPy's own."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.graph.tensors import Buffer, Tensor

SHAPES = [(24,), (2, 12), (4, 6), (2, 3, 4), (6, 1, 4), (2, 2, 3, 2), (3, 8)]
INT = np.dtype(np.int64)


def elements(x):
    """Where in its buffer each element is."""
    return x.offset + np.tensordot(x.strides, np.indices(x.shape), 1)


@st.composite
def whole_tensors(draw, buffer, shape):
    return Tensor.dense(buffer, shape, INT, draw(st.permutations(range(len(shape)))))


@settings(max_examples=400)
@given(st.data(), st.sampled_from(SHAPES), st.sampled_from(SHAPES))
def test_a_view_that_is_moved_finds_the_same_elements(data, shape, view_shape):
    buffer = Buffer(24)
    old, view = data.draw(whole_tensors(buffer, shape)), data.draw(whole_tensors(buffer, view_shape))
    axis = data.draw(st.integers(0, view.ndim - 1))
    view = view.sliced(axis, range(view.shape[axis])[data.draw(st.slices(view.shape[axis]))] or range(1))
    new = data.draw(whole_tensors(Buffer(48), (*shape[:-1], 2 * shape[-1])))
    new = new.sliced(len(shape) - 1, range(shape[-1], 2 * shape[-1]))
    now_at = np.empty(24, int)
    now_at[elements(old)] = elements(new)
    moved = view.moved(old, new)
    assert moved is None or np.array_equal(elements(moved), now_at[elements(view)])


@settings(max_examples=100)
@given(st.data(), st.sampled_from(SHAPES), st.sampled_from(SHAPES))
def test_a_reshape_is_a_view_exactly_where_numpys_is(data, shape, wanted):
    x, memory = data.draw(whole_tensors(Buffer(24), shape)), np.arange(24)
    theirs = np.lib.stride_tricks.as_strided(memory, shape, [8 * stride for stride in x.strides]).reshape(
        wanted
    )
    ours = x.reshaped(wanted)
    assert (ours is not None) == np.shares_memory(theirs, memory)
    assert ours is None or np.array_equal(elements(ours), theirs)
