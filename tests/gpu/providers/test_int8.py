"""Every kernel that reads or writes 8 bits, against exact integer arithmetic."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from gpu.graph.formula import parse
from gpu.graph.ir import Phases, Shape, Window
from gpu.kernels.fusions import (
    STEM_WINDOW,
    Chained,
    InputFormula,
    InputZeroPoint,
    Int8Stem,
    Interleave,
    PlanarInput,
    QuantizedShortcut,
    WeightZeroPoint,
)
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, ConvTypes, Pitches
from gpu.kernels.reference import expected_outputs, random_operands
from gpu.progress import silent
from gpu.providers import cudnn
from gpu.providers.direct import WINDOW
from gpu.providers.interface import Candidate
from gpu.providers.limits import Limits
from gpu.tuning.harness import KernelHarness, ReferenceData, comparison, tolerance
from tests.gpu.providers.test_convolutions import first_of_each_kind

INT8 = ConvTypes.uniform(Math.INT8)
ROUNDED_SUM = parse("saturate(x) * 0.75 + r * 0.5 + 0.25", ("x", "r"))
QUANTIZE = InputFormula(parse("x * 0.75 + 9.25", ("x",)))
PADDING, ODD = InputZeroPoint(), Shape(2, 48, 16, 5)
STRIDED = Window((2, 3), (2, 1), (0, 2), (1, 0), (2, 1))
EXPANSION = ConvProblem(INT8, Shape(2, 32, 5, 7), 160, Window(), True, ROUNDED_SUM)
PROBLEMS = {
    "3×3": ConvProblem(INT8, ODD, 40, WINDOW, False, "relu"),
    "padding, in slices": ConvProblem(
        INT8, ODD, 32, WINDOW, True, ROUNDED_SUM, 1, Pitches(64, 48, 80)
    ).fusing(PADDING),
    "odd channels": ConvProblem(INT8, Shape(2, 21, 7, 9), 13, STRIDED).fusing(PADDING, WeightZeroPoint()),
    "split depth": ConvProblem(INT8, Shape(1, 1024, 3, 3), 32, WINDOW),
    "groups": ConvProblem(INT8, Shape(2, 96, 5, 5), 72, WINDOW, groups=3).fusing(PADDING),
    "interleave": ConvProblem(INT8, Shape(1, 32, 4, 5), 64, Window()).fusing(Interleave(Phases(2, 2), 8, 10)),
    "expansion": EXPANSION,
    "chain": EXPANSION.fusing(Chained(48, "relu"), QuantizedShortcut(Shape(2, 64, 10, 13), 2)),
    "unrounded shortcut": EXPANSION.fusing(QuantizedShortcut(Shape(2, 24, 5, 7), 1, is_rounded=False)),
    "depthwise": ConvProblem(INT8._replace(w="float16"), ODD, 48, WINDOW, False, "relu", 48).fusing(PADDING),
    "planar": ConvProblem(INT8, Shape(2, 4, 9, 11), 24, WINDOW).fusing(PlanarInput(3, "float32"), QUANTIZE),
    "stem": ConvProblem(INT8, Shape(1, 4, 13, 134), 40, STEM_WINDOW, False, "relu").fusing(Int8Stem()),
    "padded stem": ConvProblem(INT8, Shape(2, 4, 18, 10), 64, STEM_WINDOW).fusing(Int8Stem(), PADDING),
    "to floats": replace(EXPANSION, types=INT8._replace(y="float16", residual="int8")),
    "from floats": ConvProblem(
        ConvTypes(Math.FP16, "float16", "float16", "int8", "float16"), ODD, 72, WINDOW, True
    ),
}


def errors_of(device, problem, candidates):
    kernels = {each.launch.kernel for each in candidates if each.launch}
    device.require({comparison(problem.operands()["y"]).kernel, *kernels}, silent)
    found = {}
    with ExitStack() as stack:
        harness = KernelHarness(device, ReferenceData.of(problem), stack)
        for candidate in candidates:
            with harness.scratch(candidate) as addresses:
                found[candidate.algorithm] = max(harness.errors(candidate, addresses))
    assert found
    return found


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_a_kernel_gives_the_exact_integers(device, problem):
    candidates = [Candidate.of(launch, problem.math) for launch in first_of_each_kind(problem, device.chip)]
    errors = errors_of(device, problem, candidates)
    assert max(errors.values()) <= (0 if problem.types.y == "int8" else tolerance(problem)), errors


@pytest.mark.gpu
def test_cudnns_engines_give_the_exact_integers(cuda):
    problem, target = (
        ConvProblem(INT8, Shape(96, 256, 14, 14), 256, WINDOW, False, "relu"),
        cuda.target(Limits()),
    )
    offered = list(cudnn.PROVIDER.candidates(problem, target))[:2]
    examined = [cudnn.PROVIDER.examine(problem, each, target, probe_nan=True) for each in offered]
    assert [(each.rejected, each.math) for each in examined] == [(None, "int8")] * 2
    assert set(errors_of(cuda, problem, examined).values()) == {0}


def test_the_reference_sums_integers_and_its_outputs_use_their_range():
    problem = ConvProblem(INT8, Shape(1, 64, 3, 3), 32, Window())
    given = random_operands(problem, 1)
    sums = given["x"].astype(np.int64) @ given["w"][:, 0, 0].T.astype(np.int64)
    expected = np.clip(np.rint(sums * given["scale"].astype(np.float64) + given["bias"]), -128, 127)
    np.testing.assert_array_equal(expected_outputs(problem, given)["y"], expected)
    assert 16 < expected.std() < 64
