"""The key of each kind of record. Subjects are spelled out here, so no Python name is ever part of one."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from gpu.graph.ir import InputShapes, format_shapes
from gpu.graph.network import Network
from gpu.kernels.fingerprint import digest
from gpu.kernels.fusions import serialised_activation
from gpu.kernels.launch import Launch
from gpu.kernels.precision import Math, Precision
from gpu.kernels.problems import ConvProblem, Problem, Trait
from gpu.plan.calibration import Calibration
from gpu.plan.kernel_selection.tuned import RULED_OUT
from gpu.plan.l2.policy import SchemeResult
from gpu.plan.planner import ModelRequest, lower
from gpu.plan.program import Program
from gpu.plan.store import version_1
from gpu.plan.store.records import (
    CALIBRATIONS,
    KERNELS,
    L2_RESULTS,
    LAYER_PRECISIONS,
    TUNED_MODELS,
    WINNERS,
    RecordKey,
    RecordKind,
)
from gpu.providers import table
from gpu.providers.interface import Candidate, Ranking, Target

_Value = TypeVar("_Value")


def kernels_key(problem: ConvProblem, target: Target) -> RecordKey[Ranking]:
    """The key of one problem's candidates and their times."""
    subject = _convolution(problem)
    return RecordKey(KERNELS, subject, table.triton_launches(problem, target).values(), lambda: subject)


def winners_keys(
    problems: Sequence[Problem],
    candidates: Iterable[Candidate],
    precision: Precision,
    target: Target,
    pinned: bool,
) -> list[RecordKey[tuple[str, ...]]]:
    """The key of the kernels that won end to end in a sequence of steps. If the limits rule out some of the
    `candidates`, a second key follows, since winners among the rest must not stand for winners among all."""
    steps, launches = _steps(problems), _all_launches(problems, target)

    def key(conditions: dict[str, object]) -> RecordKey[tuple[str, ...]]:
        return RecordKey(
            WINNERS,
            steps | conditions,
            launches,
            lambda: version_1.steps_subject(problems, precision) | conditions,
        )

    conditions: dict[str, object] = {"pinned": True} if pinned else {}
    barred = sorted({candidate.algorithm for candidate in candidates if candidate.rejected in RULED_OUT})
    return [key(conditions), key(conditions | {"without": barred})] if barred else [key(conditions)]


def tuned_model_key(request: ModelRequest, shapes: InputShapes, target: Target) -> RecordKey[str]:
    """The key of the note that a model was tuned at a shape. Its subject does not depend on how a release
    plans, so it tells a model whose records are outdated from one that was never tuned."""
    subject = {
        "structure": request.network.structure,
        "shape": format_shapes(shapes),
        "precision": request.precision.value,
    }
    problems = [task.problem for starts in lower(request, shapes)[1] for task in starts]
    return RecordKey(TUNED_MODELS, subject, _all_launches(problems, target))


def layer_precisions_key(request: ModelRequest) -> RecordKey[dict[str, Precision]]:
    """The key of the layers that a model needs wider, to pass its check."""
    network = request.network
    subject = _model(network) | {
        "precision": request.precision.value,
        "tolerance": request.tolerance,
        "configured": {name: precision.value for name, precision in request.layer_precisions.items()},
        "shape": format_shapes(network.probe.shapes),
        "on_sample": network.probe.is_users,
    }
    return RecordKey(LAYER_PRECISIONS, subject)


def calibration_key(network: Network) -> RecordKey[Calibration]:
    """The key of a model's ranges. They hold on any GPU."""
    return RecordKey(CALIBRATIONS, _model(network))


def program_key(kind: RecordKind[_Value], program: Program, precision: Precision) -> RecordKey[_Value]:
    """The key of something that was measured of one program as it runs."""
    return RecordKey(
        kind, _program(program), _launches(program), partial(version_1.program_subject, program, precision)
    )


def l2_key(
    programs: Sequence[tuple[ModelRequest, Program]], mode: str, budget_bytes: int | None
) -> RecordKey[tuple[SchemeResult, ...]]:
    """The key of the L2 trials of a set of models."""
    priorities = {request.name: request.l2_priority for request, _ in programs}
    settings = {"priorities": priorities, "mode": mode, "budget_bytes": budget_bytes}
    listed = [
        {"model": r.name, "structure": r.network.structure} | _program(program) for r, program in programs
    ]

    def version_1_subject() -> object:
        old = [{"model": r.name} | version_1.program_subject(program, r.precision) for r, program in programs]
        return settings | {"programs": old}

    launches = [launch for _, program in programs for launch in _launches(program)]
    return RecordKey(L2_RESULTS, settings | {"programs": listed}, launches, version_1_subject)


def is_about_same_models(stored: Any, wanted: Any) -> bool:
    """Whether two subjects of L2 trials have the same models, shapes and settings, whatever their kernels.
    Format 1 knows a model by its name alone."""
    if len(stored["programs"]) != len(wanted["programs"]):
        return False
    return all(stored[name] == wanted[name] for name in ("priorities", "mode", "budget_bytes")) and all(
        old.get(name, new[name]) == new[name]
        for old, new in zip(stored["programs"], wanted["programs"], strict=True)
        for name in ("model", "structure", "shape")
    )


def _model(network: Network) -> dict[str, object]:
    return {"structure": network.structure, "weights": network.folded.weights_digest}


def _convolution(problem: ConvProblem) -> dict[str, object]:
    """A problem's subject. What it lacks is left out, so that a new feature renames no other record."""
    window, types, is_compensated = problem.window, problem.types, problem.math is Math.TF32X3
    subject = {
        "precision": "tf32" if is_compensated else problem.math.value,
        "compensated": is_compensated,
        "types": problem.has(Trait.MIXED_TYPES) and {"x": types.x, "w": types.w, "y": types.y},
        "residual_type": types.residual,
        "x": list(problem.x),
        "out_channels": problem.out_channels,
        "window": {
            "size": window.size,
            "stride": window.stride,
            "pad_before": window.pad_before,
            "pad_after": window.pad_after,
            "dilation": window.dilation,
        },
        "residual": problem.residual,
        "activation": serialised_activation(problem.activation),
        "groups": problem.groups > 1 and problem.groups,
        "pitches": problem.pitches and list(problem.pitches),
    } | {fusion.key: fusion.serialised() for fusion in problem.fusions}
    return {name: value for name, value in subject.items() if value}


def _steps(problems: Sequence[Problem]) -> dict[str, object]:
    """A sequence of steps. One that is no convolution is known by its operands; its kernel has the rest."""
    listed = [
        _convolution(problem)
        if isinstance(problem, ConvProblem)
        else {role: [operand.dims, operand.dtype] for role, operand in problem.operands().items()}
        for problem in problems
    ]
    return {"steps": len(problems), "problems": digest(listed)}


def _program(program: Program) -> dict[str, object]:
    algorithms = digest([step.choice.algorithm for step in program.steps])
    return _steps([step.problem for step in program.steps]) | {
        "shape": program.shape,
        "algorithms": algorithms,
    }


def _launches(program: Program) -> list[Launch]:
    return [step.choice.launch for step in program.steps if step.choice.launch]


def _all_launches(problems: Iterable[Problem], target: Target) -> list[Launch]:
    return [launch for problem in set(problems) for launch in table.triton_launches(problem, target).values()]
