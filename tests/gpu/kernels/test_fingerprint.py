import itertools
from dataclasses import replace

import pytest

from gpu.graph.ir import Shape, Window
from gpu.kernels.fingerprint import launches_fingerprint, source_fingerprint
from gpu.kernels.launch import H100
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, ConvTypes
from gpu.providers.interface import Target
from gpu.providers.table import triton_launches

SOURCE = """
import triton.language as tl

LIMIT = tl.constexpr(6)

def clamp(value):
    return tl.minimum(value, LIMIT)

def unused(value):
    return value

def kernel(x, y, BLOCK: tl.constexpr):
    '''Clamps.'''
    lane = tl.arange(0, BLOCK)
    tl.store(y + lane, clamp(tl.load(x + lane)))
"""
_NAMES = (f"edited_kernel_{index}" for index in itertools.count())


@pytest.fixture
def fingerprint_of(tmp_path, monkeypatch):
    def fingerprint(source):
        (tmp_path / f"{(name := next(_NAMES))}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return source_fingerprint(f"{name}.kernel")

    return fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Clamps.", "Limits each value."),
        ("    lane =", "    # One for each thread.\n\n    lane ="),
        ("lane", "offset"),
        ("clamp", "limited"),
        ("return value\n", "return -value\n"),
    ],
    ids=["docstring", "comment", "variable", "helper's name", "another function"],
)
def test_an_edit_that_leaves_the_compiled_code_alone_keeps_the_fingerprint(fingerprint_of, old, new):
    assert old in SOURCE
    assert fingerprint_of(SOURCE.replace(old, new)) == fingerprint_of(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"), [("y + lane", "y - lane"), ("minimum", "maximum"), ("(6)", "(7)"), ("(x, y,", "(y, x,")]
)
def test_an_edit_to_the_kernel_or_to_what_it_uses_changes_the_fingerprint(fingerprint_of, old, new):
    assert fingerprint_of(SOURCE.replace(old, new)) != fingerprint_of(SOURCE)


def test_launches_are_known_by_their_options_and_grid_but_not_by_their_prefetching():
    problem = ConvProblem(ConvTypes.uniform(Math.FP16), Shape(1, 16, 8, 8), 16, Window())
    launch = next(iter(triton_launches(problem, Target(H100)).values()))
    others = [replace(launch, grid=(99,)), replace(launch, kernel=replace(launch.kernel, warps=16))]
    assert len({launches_fingerprint([each]) for each in (launch, *others)}) == 3
    assert launches_fingerprint([launch.prefetching(4096)]) == launches_fingerprint([launch])
