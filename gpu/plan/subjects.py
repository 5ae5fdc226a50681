"""What a record in the plan store is about, as plain data."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.program import Program


def of_problem(problem: ConvProblem) -> dict[str, Any]:
    """Fields that are unset are left out, so that a new kind of fusion changes no other record's name."""
    fields = asdict(problem) | ({} if problem.groups > 1 else {"groups": None})
    return {name: _plain(value) for name, value in fields.items() if value}


def of_steps(problems: Sequence[Problem]) -> dict[str, Any]:
    return {"steps": len(problems), "problems": hashlib.sha256(repr(problems).encode()).hexdigest()}


def of_program(program: Program) -> dict[str, Any]:
    algorithms = hashlib.sha256(repr([step.choice.algorithm for step in program.steps]).encode()).hexdigest()
    return of_steps([step.problem for step in program.steps]) | {
        "shape": program.shape,
        "algorithms": algorithms,
    }


def of_pinning(
    programs: Sequence[tuple[str, Program]],
    priorities: Mapping[str, int],
    mode: str,
    budget_bytes: int | None,
) -> dict[str, Any]:
    return {
        "programs": [{"model": name} | of_program(program) for name, program in programs],
        "priorities": dict(priorities),
        "mode": mode,
        "budget_bytes": budget_bytes,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
