"""Reading format 1 of the plan store, which release 0.1.0 wrote.

Its records were keyed by one digest of all the kernels' source files, and its programs by the `repr` of that
release's classes. Both are reproduced here.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from gpu.graph import ir
from gpu.kernels import problems
from gpu.kernels.fingerprint import source_fingerprint
from gpu.kernels.fusions import (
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
from gpu.kernels.launch import Launch
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem, Problem, Trait
from gpu.plan.program import Program

_KERNELS_DIGEST = "6beba855788ecc7c"
# `source_fingerprint` of each function as 0.1.0 had it. Never update one: where it no longer matches, that
# release's times are rightly outdated. Remove one whose launches change under the same algorithm names.
_FUNCTIONS = {
    ".depthwise.depthwise": "1be30ab0d5a0834e",
    ".direct.direct": "c9362728072fb187",
    ".elementwise.elementwise": "9b50443f385b29d7",
    ".elementwise.reduce": "4001188be8b38c90",
    ".expansion.expansion": "8b24893cfa3f183f",
    ".implicit_gemm.implicit_gemm": "4242c89bd91a7c2b",
    ".layout.pack": "4370fe14d617e922",
    ".matmul.matmul": "787e8b394f6ae282",
    ".matvec.matvec": "a15bd98387908258",
    ".planar.planar": "138b45b88fed06f9",
    ".pool.pool": "d093ebfe67db89c1",
    ".softmax.softmax": "95eb7026b6222116",
    ".stem.stem": "b82662025b775fa8",
}


def toolchain_if_unchanged(toolchain: Mapping[str, str], launches: Iterable[Launch]) -> dict[str, str] | None:
    """The toolchain that 0.1.0 would have recorded, if it compiled these launches just as they are now."""
    functions = {launch.kernel.function for launch in launches}
    if toolchain.get("compiler") != "1" or any(_FUNCTIONS.get(f) != source_fingerprint(f) for f in functions):
        return None
    return {name: value for name, value in toolchain.items() if name != "compiler"} | {
        "kernels": _KERNELS_DIGEST
    }


def steps_subject(steps: Sequence[Problem], precision: Precision) -> dict[str, object]:
    text = ", ".join(_problem(problem, precision) for problem in steps)
    return {"steps": len(steps), "problems": _sha256(f"[{text}]")}


def program_subject(program: Program, precision: Precision) -> dict[str, object]:
    algorithms = _sha256(repr([step.choice.algorithm for step in program.steps]))
    steps = steps_subject([step.problem for step in program.steps], precision)
    return steps | {"shape": program.shape, "algorithms": algorithms}


def _problem(problem: Problem, precision: Precision) -> str:
    first = f"precision=<Precision.{precision.upper()}: '{precision}'>"
    match problem:
        case problems.ConvProblem():
            return f"ConvProblem({first}, {_convolution(problem)})"
        case problems.PoolProblem(_, x, y, pool, x_pitch, y_pitch):
            op = f"Pool(kind={pool.kind!r}, window={_window(pool.window)})"
            pitches = f"x_pitch={x_pitch!r}, y_pitch={y_pitch!r}"
            return f"PoolProblem({first}, x={_shape(x)}, y={_shape(y)}, pool={op}, {pitches})"
        case problems.PackProblem(x, dtype):
            return f"PackProblem({first}, x={_shape(x)}, dtype={dtype!r})"
        case problems.StridedProblem(operator, views):
            listed = (
                f"({role!r}, View(shape={x.shape!r}, strides={x.strides!r}, "
                f"dtype={x.dtype!r}, aligned={x.aligned!r}))"
                for role, x in views
            )
            return f"StridedProblem({first}, op={_operator(operator)}, views=({', '.join(listed)}))"
        case problems.HostProblem(algorithm, reason):
            return f"HostProblem(algorithm={algorithm!r}, reason={reason!r})"
    return "unknown to 0.1.0"


def _convolution(problem: ConvProblem) -> str:
    shortcut, chained, cast = problem.fusion(Shortcut), problem.fusion(Chained), problem.fusion(OutputCast)
    planar = problem.fusion(PlanarInput)
    planar_text = planar and f"Planar(channels={planar.channels!r}, dtype={planar.dtype!r})"
    values = {
        "x": _shape(problem.x),
        "out_channels": repr(problem.out_channels),
        "window": _window(problem.window),
        "residual": problem.residual,
        "activation": _activation(problem.activation),
        "scaled": problem.has(Scale),
        "shortcut": shortcut and f"Shortcut(x={_shape(shortcut.x)}, stride={shortcut.stride!r})",
        "chained": chained
        and f"Chained(out_channels={chained.out_channels!r}, activation={_activation(chained.activation)})",
        "stem": planar_text if problem.has(Stem) else None,
        "mean": problem.has(InputMean),
        "output_dtype": cast and repr(cast.dtype),
        "groups": repr(problem.groups),
        "pitches": problem.pitches and "Pitches(x={!r}, residual={!r}, y={!r})".format(*problem.pitches),
        "planar": planar_text if problem.has(PlanarInput) else None,
        "gated": problem.has(Gate),
        "averaged": problem.has(OutputMean),
        "compensated": problem.has(Trait.TF32X3),
    }
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _operator(op: object) -> str:
    match op:
        case ir.Map(formula, reduction, axes):
            return f"Map(formula={_activation(formula)}, reduction={reduction!r}, axes={axes!r})"
        case ir.Softmax(axis, log):
            return f"Softmax(axis={axis!r}, log={log!r})"
    return "MatMul()" if isinstance(op, ir.MatMul) else "unknown to 0.1.0"


def _activation(activation: ir.Activation) -> str:
    if isinstance(activation, str):
        return repr(activation)
    return (
        f"Formula(inputs={activation.inputs!r}, numbers={activation.numbers!r}, steps={activation.steps!r})"
    )


def _shape(shape: ir.Shape) -> str:
    return "Shape(n={!r}, c={!r}, h={!r}, w={!r})".format(*shape)


def _window(window: ir.Window) -> str:
    pads = f"pad_before={window.pad_before!r}, pad_after={window.pad_after!r}"
    return f"Window(size={window.size!r}, stride={window.stride!r}, {pads}, dilation={window.dilation!r})"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
