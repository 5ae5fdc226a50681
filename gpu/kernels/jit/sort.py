"""A stable merge sort of rows of integer keys, which may keep only the first few of each row."""

import triton.language as tl

from gpu.kernels.jit.common import await_inputs, jit, start_next


@jit
def sort_runs(
    keys: tl.tensor, y: tl.tensor, y_indices: tl.tensor, length: tl.tensor, runs: tl.tensor, kept: tl.tensor,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts each run of BLOCK keys, from [rows, length] to [rows, runs, kept]. A key's place is the count of
    those that come before it."""
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    row, at = tl.program_id(0) // runs, tl.program_id(0) % runs * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(keys + row * length + at, at < length, 0)
    is_before = tl.where(at[None, :] < at[:, None], own[None, :] <= own[:, None], own[None, :] < own[:, None])
    rank = tl.sum((is_before & (at[None, :] < length)).to(tl.int32), 1)
    target, stored = tl.program_id(0) * kept + rank, (at < length) & (rank < kept)
    tl.store(y + target, own, stored)
    tl.store(y_indices + target, at, stored)


@jit
def merge_runs(
    keys: tl.tensor, indices: tl.tensor, y: tl.tensor, y_indices: tl.tensor,
    elements: tl.tensor, length: tl.tensor, span: tl.tensor, held: tl.tensor, kept: tl.tensor,
    halvings: tl.tensor, WAYS: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Merges each WAYS sorted runs into one, from [rows, runs, held] to [rows, runs / WAYS, kept].

    A run holds the first of `span` keys of a row of `length`. Each key searches the other runs for its place.
    """
    await_inputs(DEPENDENT)
    start_next(DEPENDENT)
    runs = tl.cdiv(length, span)
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, run, slot = element // held // runs, element // held % runs, element % held
    real = (element < elements) & (slot < length - run * span)
    own = tl.load(keys + element, real, 0)
    other = run // WAYS * WAYS + tl.arange(0, WAYS)[None, :]
    count = tl.where(real & (other != run) & (other < runs), tl.minimum(held, length - other * span), 0)
    before = count_before(keys + (row * runs + other) * held, count, own, other < run, halvings)
    rank = slot + tl.sum(before, 1, keep_dims=True)
    target, stored = (row * tl.cdiv(runs, WAYS) + run // WAYS) * kept + rank, real & (rank < kept)
    tl.store(y + target, own, stored)
    tl.store(y_indices + target, tl.load(indices + element, stored), stored)


@jit
def count_before(
    keys: tl.tensor, count: tl.tensor, own: tl.tensor, with_equals: tl.tensor, halvings: tl.tensor
) -> tl.tensor:
    """How many of `count` sorted keys are less than `own`, or equal too, by binary search."""
    low, high = tl.zeros(count.shape, tl.int32), count
    for _ in range(halvings):
        middle = low + (high - low) // 2
        key = tl.load(keys + middle, low < high, 0)
        is_before = (low < high) & ((key < own) | ((key == own) & with_equals))
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low
