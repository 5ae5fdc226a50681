"""Every provider, over odd shapes, against the float64 reference."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.graph.formula import parse
from gpu.graph.ir import Shape, Window
from gpu.kernels.fusions import (
    STEM_WINDOW,
    Chained,
    Gate,
    InputMean,
    OutputCast,
    OutputMean,
    PlanarInput,
    Scale,
    Shortcut,
    Stem,
)
from gpu.kernels.launch import H100
from gpu.kernels.precision import Math, Precision
from gpu.kernels.problems import ConvProblem, ConvTypes, Pitches
from gpu.kernels.reference import expected_outputs, random_operands
from gpu.plan.kernel_selection.heuristic import heuristic_ranking
from gpu.progress import silent
from gpu.providers import depthwise, direct, expansion, implicit_gemm, matvec, planar, stem
from gpu.providers.gemm_tilings import GemmTiling
from gpu.providers.interface import Candidate, Target, TritonConvProvider
from gpu.providers.table import PROVIDERS, triton_launches
from gpu.tuning.harness import KernelHarness, ReferenceData, comparison, tolerance
from tests.onnx_models import Builder, reference, relative_error

precisions = st.sampled_from([Precision.FP32, Precision.TF32, Precision.FP16])
activations = st.sampled_from(["none", "relu", "silu"])
HARD_SWISH = parse("x * minimum(relu(x * 0.1667 + 0.5), 1)", ("x",))
LATE_RESIDUAL = parse("leaky(x, slope) + r", ("x", "r", "slope"))
SEVEN = Window((7, 7), pad_before=(3, 3), pad_after=(3, 3))
epilogues = st.sampled_from(
    [
        {},
        {"activation": "silu", "residual": True},
        {"activation": HARD_SWISH},
        {"activation": LATE_RESIDUAL, "residual": True},
    ]
)
channels = st.sampled_from([1, 3, 8, 16, 21, 40])
blocks = st.sampled_from([16, 32])
shapes = st.builds(Shape, st.integers(1, 4), channels, st.integers(1, 6), st.integers(1, 7))


@pytest.fixture(autouse=True)
def keep_out_of_compilation(interpreter, monkeypatch):
    """These tiles suit the interpreter. No plan has them, and some take minutes to compile."""
    monkeypatch.setattr(interpreter, "prepared", set())


def problem_of(precision, *fields, fusions=(), **named):
    """A problem of one type throughout. Falsy `fusions` are left out."""
    math = precision if isinstance(precision, Math) else precision.math
    return ConvProblem(ConvTypes.uniform(math), *fields, **named).fusing(*filter(None, fusions))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


windows = st.builds(Window, pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(0, 2), pairs(1, 2))


def at_least(x, window):
    return x._replace(h=max(x.h, window.reach(0)), w=max(x.w, window.reach(1)))


def within_wider_tensors(problem):
    wider = [c // 8 * 8 + 8 * more for more, c in enumerate((problem.x.c, *[problem.out_channels] * 2), 1)]
    return replace(problem, pitches=Pitches(*wider))


def assert_right(device, problem, launches):
    assert launches
    device.require(
        {comparison(problem.operands()["y"]).kernel, *(launch.kernel for launch in launches)}, silent
    )
    with ExitStack() as stack:
        harness = KernelHarness(device, ReferenceData.of(problem), stack)
        for launch in launches:
            choice = Candidate.of(launch, problem.math)
            with harness.scratch(choice) as addresses:
                assert max(harness.errors(choice, addresses)) < tolerance(problem), launch.algorithm


@st.composite
def second_inputs(draw, y):
    """Nothing, a residual, or a shortcut."""
    stride = draw(st.integers(1, 2))
    source = Shape(y.n, draw(channels), y.h * stride, (y.w - 1) * stride + 1)
    return draw(st.sampled_from([{}, {"residual": True}, {"fusions": [Shortcut(source, stride)]}]))


@settings(max_examples=30)
@given(st.data(), precisions, shapes, channels, activations, st.booleans())
def test_implicit_gemm(interpreter, data, precision, x, k, activation, pointwise):
    window = Window() if pointwise else data.draw(windows)
    x = at_least(x, window)
    extras = data.draw(second_inputs(window.output(x, k)))
    extras = {"fusions": [data.draw(st.booleans()) and Scale()]} | extras
    problem = problem_of(precision, x, k, window, activation=activation, **extras)
    tiling = GemmTiling(32, data.draw(blocks), data.draw(blocks), 4, 2, data.draw(st.integers(1, 3)))
    assert_right(interpreter, problem, [implicit_gemm.launch(problem, tiling)])


@settings(max_examples=20)
@given(precisions, shapes, channels, windows, epilogues, st.integers(1, 3), st.booleans(), st.booleans())
def test_implicit_gemm_in_groups_and_within_wider_tensors(
    interpreter, precision, x, k, window, epilogue, groups, wider, flat
):
    x = at_least(x, window)._replace(c=(x.c + 1) * groups)
    problem = problem_of(precision, x, k * groups, window, groups=groups, **epilogue)
    problem = within_wider_tensors(problem) if wider else problem
    tiling = GemmTiling(32, 32, 32, 4, 2, 1 + wider, flat=flat and not problem.is_pointwise)
    assert_right(interpreter, problem, [implicit_gemm.launch(problem, tiling)])


@settings(max_examples=8)
@given(precisions, shapes, channels, epilogues, st.integers(1, 2))
def test_implicit_gemm_with_a_gate(interpreter, precision, x, k, epilogue, splits):
    problem = problem_of(precision, x, k, Window(), fusions=[Gate()], **epilogue)
    assert_right(
        interpreter,
        problem,
        [implicit_gemm.launch(problem, GemmTiling(16, 32, 16, 4, 2, splits))],
    )


@settings(max_examples=25)
@given(st.data(), precisions, shapes, windows, epilogues, st.booleans(), st.booleans(), st.booleans())
def test_depthwise(interpreter, data, precision, x, window, epilogue, averaged, scaled, wider):
    x = at_least(x, window)._replace(n=min(x.n, 2), c=max(2, x.c))
    problem = problem_of(
        precision,
        x,
        x.c,
        window,
        groups=x.c,
        fusions=[averaged and OutputMean(), scaled and Scale()],
        **epilogue,
    )
    problem = within_wider_tensors(problem) if wider else problem
    tiling = depthwise.DepthwiseTiling(8, 32, data.draw(st.integers(1, 3)), 4, data.draw(st.integers(1, 2)))
    assert_right(interpreter, problem, [depthwise.launch(problem, tiling)])


@settings(max_examples=12)
@given(
    precisions,
    st.integers(1, 3),
    st.sampled_from([3, 40, 300]),
    channels,
    st.none() | st.builds(Chained, st.sampled_from([5, 200]), st.just(HARD_SWISH)),
)
def test_matvec(interpreter, precision, n, c, k, chained):
    problem = problem_of(precision, Shape(n, c, 1, 1), k, Window(), activation="silu", fusions=[chained])
    assert_right(interpreter, problem, [next(matvec.launches(problem, interpreter.chip))])


@settings(max_examples=10)
@given(precisions, shapes, st.integers(1, 3), channels, windows, st.sampled_from(["float32", "float16"]))
def test_planar(interpreter, precision, x, c, k, window, dtype):
    x = at_least(x, window)._replace(c=4)
    problem = problem_of(precision, x, k, window, activation=HARD_SWISH, fusions=[PlanarInput(c, dtype)])
    assert_right(interpreter, problem, [planar.launch(problem, 64)])


@settings(max_examples=8)
@given(precisions, shapes, channels, st.integers(1, 3), st.sampled_from([None, "float32", "float16"]))
def test_implicit_gemm_of_a_mean(interpreter, precision, x, k, splits, output):
    problem = problem_of(precision, x, k, Window(), fusions=[InputMean(), output and OutputCast(output)])
    assert_right(
        interpreter,
        problem,
        [implicit_gemm.launch(problem, GemmTiling(64, 16, 16, 4, 2, splits))],
    )


@settings(max_examples=20)
@given(
    st.data(),
    precisions,
    shapes,
    st.sampled_from([23, 32, 60]),
    activations,
    st.none() | st.builds(Chained, channels, activations),
)
def test_expansion(interpreter, data, precision, x, k, activation, chained):
    problem = problem_of(precision, x, k, Window(), activation=activation, **data.draw(second_inputs(x)))
    problem = problem.fusing(chained) if chained else problem
    spans = 1 if chained else data.draw(st.integers(1, 2))
    assert_right(
        interpreter, problem, [expansion.launch(problem, expansion.ExpansionTiling(32, 16, 4, 2, spans))]
    )


@settings(max_examples=15)
@given(precisions, shapes, channels, activations, st.booleans(), blocks, st.integers(2, 7), st.booleans())
def test_direct(interpreter, precision, x, k, activation, residual, block, rows, rotate):
    problem = problem_of(precision, x, k, direct.WINDOW, residual, activation)
    assert_right(
        interpreter, problem, [direct.launch(problem, direct.DirectTiling(16, 32, block, 4, 1, rows, rotate))]
    )


@settings(max_examples=12)
@given(
    precisions,
    st.integers(1, 2),
    st.integers(1, 4),
    st.integers(1, 14),
    st.integers(1, 70),
    channels,
    st.integers(1, 4),
    st.booleans(),
)
def test_stem(interpreter, precision, n, c, h, w, k, rows, relu):
    activation = "relu" if relu else "none"
    problem = problem_of(
        precision, Shape(n, 4, h, w), k, STEM_WINDOW, activation=activation, fusions=[Stem(c, "float32")]
    )
    assert_right(interpreter, problem, [stem.launch(problem, stem.StemTiling(32, 32, rows))])


def test_the_reference_is_onnx_runtimes_convolution():
    window = Window((2, 3), (2, 1), (0, 2), (1, 0), (2, 1))
    problem = problem_of(Precision.FP32, Shape(2, 5, 9, 8), 7, window)
    given = random_operands(problem, 2)
    b = Builder()
    attributes = {"strides": [2, 1], "pads": [0, 2, 1, 0], "dilations": [2, 1]}
    y = b.Conv(b.input(2, 5, 9, 8), given["w"].transpose(0, 3, 1, 2), given["bias"], **attributes)
    theirs = reference(b.model(y), {"x": np.ascontiguousarray(given["x"].transpose(0, 3, 1, 2))})[y]
    assert relative_error(expected_outputs(problem, given)["y"], theirs.transpose(0, 2, 3, 1)) < 1e-6


def gpu_problems(precision):
    """Odd sizes for every provider and fusion, and the direct kernel's two large shapes."""
    odd, shortcut = Shape(5, 40, 17, 9), Shortcut(Shape(5, 24, 33, 18), 2)
    return [
        problem_of(precision, odd, 72, direct.WINDOW, True, "silu"),
        problem_of(
            precision,
            Shape(2, 21, 7, 9),
            13,
            Window((2, 3), (2, 1), (0, 2), (1, 0), (2, 1)),
            fusions=[Scale()],
        ),
        problem_of(precision, odd, 136, Window(), True, "silu"),
        problem_of(precision, odd, 136, Window(), False, "relu", fusions=[shortcut, Chained(24, "relu")]),
        problem_of(
            precision, Shape(3, 520, 5, 5), 10, Window(), fusions=[InputMean(), OutputCast("float32")]
        ),
        problem_of(
            precision, Shape(2, 4, 37, 131), 40, STEM_WINDOW, False, "relu", fusions=[Stem(3, "float32")]
        ),
        within_wider_tensors(problem_of(precision, odd, 72, direct.WINDOW, True, LATE_RESIDUAL)),
        problem_of(precision, Shape(3, 48, 9, 9), 60, direct.WINDOW, groups=3),
        problem_of(
            Math.TF32X3 if precision is Precision.TF32 else precision,
            odd,
            24,
            Window(),
            True,
            fusions=[Gate()],
        ),
        problem_of(precision, odd, 40, direct.WINDOW, False, HARD_SWISH, groups=40, fusions=[OutputMean()]),
        within_wider_tensors(
            problem_of(
                precision, Shape(2, 21, 30, 9), 21, Window((5, 4), (2, 1), (2, 1), (1, 2)), True, groups=21
            )
        ),
        problem_of(
            precision, Shape(3, 300, 1, 1), 20, Window(), False, "silu", fusions=[Chained(300, HARD_SWISH)]
        ),
        problem_of(
            precision,
            Shape(2, 4, 37, 31),
            24,
            direct.WINDOW,
            False,
            "silu",
            fusions=[PlanarInput(3, "float32")],
        ),
        problem_of(precision, Shape(2, 40, 15, 13), 40, SEVEN, True, groups=40),
        problem_of(precision, Shape(2, 48, 21, 70), 3, direct.WINDOW),
        problem_of(precision, Shape(1, 128, 60, 80), 128, direct.WINDOW, False, "relu"),
        problem_of(precision, Shape(1, 128, 60, 80), 256, direct.WINDOW, False, "relu"),
    ]


@pytest.mark.parametrize(
    ("problem", "start"),
    [
        (problem_of(Precision.TF32, Shape(1, 96, 128, 128), 32, direct.WINDOW), "implicit_gemm_64x32x32"),
        (problem_of(Precision.TF32, Shape(1, 64, 512, 512), 3, direct.WINDOW), "direct_64x16x64"),
        (problem_of(Precision.FP16, Shape(1, 384, 14, 14), 384, SEVEN, groups=384), "depthwise_8x32_rows4"),
        (problem_of(Precision.FP16, Shape(32, 384, 14, 14), 384, SEVEN, groups=384), "depthwise_32x16_rows7"),
    ],
)
def test_the_first_choice_for_thin_layers_and_large_filters(problem, start):
    assert heuristic_ranking(problem, Target(H100))[0].algorithm.startswith(start)


def first_of_each_kind(problem, chip):
    kinds = {}
    for launch in triton_launches(problem, Target(chip)).values():
        forms = [word in launch.algorithm for word in ("rotate", "flat")]
        kinds.setdefault((launch.kernel.function, launch.counters > 0, *forms), launch)
    return list(kinds.values())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [each for each in Precision if each is not Precision.INT8])
def test_every_provider_on_the_gpu(cuda, precision):
    cases = {problem: first_of_each_kind(problem, cuda.chip) for problem in gpu_problems(precision)}
    kernels = {launch.kernel for launches in cases.values() for launch in launches}
    providers = [each for each in PROVIDERS if isinstance(each, TritonConvProvider)]
    assert len({kernel.function for kernel in kernels}) == len(providers) - 1  # all but the 8-bit stem
    cuda.require(kernels, silent)
    for problem, launches in cases.items():
        assert_right(cuda, problem, launches)


@pytest.mark.gpu
def test_a_kernel_that_llvm_miscompiles_when_left_alone(cuda):
    problem = problem_of(Precision.FP16, Shape(1, 24, 56, 56), 72, Window(), activation="relu")
    assert_right(cuda, problem, [implicit_gemm.launch(problem, GemmTiling(64, 16, 32, 4, 8))])


@pytest.mark.parametrize("k", [128, 256])
def test_direct_at_60_by_80_in_the_interpreter(interpreter, k):
    problem = problem_of(Precision.FP32, Shape(1, 128, 60, 80), k, direct.WINDOW, False, "relu")
    assert_right(
        interpreter, problem, [direct.launch(problem, direct.DirectTiling(128, k, 128, 4, 1, 60, True))]
    )
