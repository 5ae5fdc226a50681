"""A plan as the JSON document that the plan route and `convserve plan --json` give."""

import math
from dataclasses import asdict
from typing import Any

from gpu.kernels.problems import HostProblem
from gpu.plan.l2.policy import L2Scheme
from gpu.plan.program import AccuracyCheck, ModelPlan, Program, Step
from gpu.providers.interface import Candidate

SCHEMA_VERSION = 1


def plan_document(plan: ModelPlan) -> dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "device": plan.device,
        "precision": plan.precision,
        "precision_checks": [_check(check) for check in plan.checks],
        "layer_precisions": {name: layer._asdict() for name, layer in plan.layer_precisions.items()},
        "planner": plan.planner,
        "tuning_outdated": plan.tuning_outdated,
        "failed_kernels": dict(plan.failed_kernels),
        "workspace_bytes": plan.memory.workspace_bytes,
        "activation_bytes": plan.memory.activation_bytes,
        "weight_bytes": plan.weight_bytes,
        "memory": asdict(plan.memory),
        "given_up": asdict(plan.concessions),
        "l2": _l2(plan),
        "profiles": dict(plan.profiles),
        "programs": [_program(program, True) for program in plan.programs]
        + [_program(program, False) for program in plan.later_programs],
    }


def candidate_document(candidate: Candidate) -> dict[str, Any]:
    """A candidate's JSON, with null for what is not known of it."""
    is_sized = candidate.math or candidate.workspace_bytes or candidate.rejected == "denied"
    return {
        "provider": candidate.provider,
        "algorithm": candidate.algorithm,
        "rejected": candidate.rejected,
        "detail": candidate.detail,
        "math": candidate.math or None,
        "workspace_bytes": candidate.workspace_bytes if is_sized else None,
        "time_us": candidate.time_us,
        "error": candidate.error,
    }


def _l2(plan: ModelPlan) -> dict[str, Any]:
    l2, share = plan.l2, plan.l2.share(plan.name)
    return {
        "mode": l2.mode,
        "active": l2.active,
        "reason": l2.reason,
        "detail": l2.detail,
        "cache_bytes": l2.cache_bytes,
        "requested_bytes": l2.requested_bytes,
        "set_aside_bytes": l2.set_aside_bytes,
        "max_set_aside_bytes": l2.max_set_aside_bytes,
        "window_bytes": plan.l2_window.nbytes,
        "persisting_ratio": plan.l2_window.ratio,
        "pinned_weight_bytes": share.weight_bytes,
        "pinned_activation_bytes": share.activation_bytes,
        "largest_pinned_batch": l2.largest_batches.get(plan.name, 0),
        "scheme": l2.scheme and _scheme(l2.scheme, plan.name),
        "trials": [vars(trial) for trial in l2.trials],
        "search": [
            _scheme(result.scheme, plan.name)
            | {"final": result.final, "trials": [vars(t) for t in result.trials if t.model == plan.name]}
            for result in l2.results
        ],
    }


def _scheme(scheme: L2Scheme, model: str) -> dict[str, Any]:
    share = scheme.share(model)
    return {
        "kind": scheme.kind,
        "set_aside_bytes": scheme.set_aside_bytes,
        "weight_bytes": share.weight_bytes,
        "activation_bytes": share.activation_bytes,
    }


def _check(check: AccuracyCheck) -> dict[str, Any]:
    """A check's JSON, with null for an infinite error."""
    return asdict(check) | {
        "error": check.error if math.isfinite(check.error) else None,
        "passed": check.passed,
    }


def _program(program: Program, at_load: bool) -> dict[str, Any]:
    return {
        "shape": program.shape,
        "batch": program.batch,
        "planned_at_load": at_load,
        "activation_bytes": program.activation_bytes,
        "peak_live_bytes": program.peak_live_bytes,
        "workspace_bytes": program.workspace_bytes,
        "host_trips": program.host_trips,
        "host_trip_bytes": program.host_trip_bytes,
        "layout": [
            {"offset": offset, "bytes": nbytes, "first_step": first, "last_step": last}
            for offset, (nbytes, first, last) in program.layout
        ],
        "steps": [_step(step) for step in program.steps],
    }


def _step(step: Step) -> dict[str, Any]:
    choice, operands = step.choice, step.problem.operands()
    return {
        "name": step.name,
        "op": step.op_type,
        "nodes": step.nodes,
        "after": step.after,
        "provider": choice.provider,
        "algorithm": choice.algorithm,
        **({"reason": step.problem.reason} if isinstance(step.problem, HostProblem) else {}),
        "math": choice.math,
        "time_us": choice.time_us,
        "workspace_bytes": choice.workspace_bytes,
        "buffers": {
            role: {"arena": place.arena, "offset": place.offset, "bytes": place.nbytes}
            | ({"dims": operands[role].dims, "dtype": operands[role].dtype} if role in operands else {})
            for role, place in step.buffers.items()
        },
        "ranking": [
            {key: value for key, value in candidate_document(candidate).items() if value is not None}
            for candidate in step.ranking
        ],
    }
