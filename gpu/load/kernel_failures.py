"""Steps whose kernels fail at load: finding them, and planning around them."""

import logging
from collections.abc import Iterable, Mapping

from gpu.device.interface import Device
from gpu.errors import DeviceError, RejectedModelError
from gpu.kernels.launch import Kernel
from gpu.kernels.problems import Problem
from gpu.plan.kernel_selection.heuristic import heuristic_ranking
from gpu.plan.kernel_selection.selector import usable
from gpu.plan.planner import PlannedModel
from gpu.plan.program import Program
from gpu.progress import silent
from gpu.providers.interface import Failure, Target
from gpu.providers.table import triton_launches
from gpu.runtime.context import ExecutionContext
from gpu.runtime.loaded_program import bind_step

log = logging.getLogger(__name__)

# Failures by problem and algorithm, as `Target.failed` has them.
Failed = dict[tuple[Problem, str], Failure]


class FailedStepsError(Exception):
    """Some kernels of a plan cannot be used. If none is named, the `cause` lies outside the steps."""

    def __init__(self, planned: PlannedModel, failed: Failed, cause: object) -> None:
        self.planned, self.failed, self.cause = planned, failed, cause


def uncompiled(
    device: Device, programs: Iterable[Program], failures: Mapping[Kernel, Failure], target: Target
) -> Failed:
    """The steps with these kernels. Their other candidates are compiled too, so one more plan is enough."""
    problems = {
        step.problem
        for program in programs
        for step in program.steps
        if step.choice.launch and step.choice.launch.kernel in failures
    }
    kernels = {
        (p, name): launch.kernel for p in problems for name, launch in triton_launches(p, target).items()
    }
    failures = {**failures, **device.prepare(set(kernels.values()) - failures.keys(), silent)}
    return {key: failures[kernel] for key, kernel in kernels.items() if kernel in failures}


def unlaunchable(context: ExecutionContext, programs: Iterable[Program], weights: int) -> Failed:
    """The steps that cannot be built or launched. Raises DeviceError if the device has faulted."""
    failed: Failed = {}
    with context.device.lock:
        for step in (step for program in programs for step in program.steps):
            try:
                bind_step(context, step, weights)()
            except DeviceError as error:
                failed[step.problem, step.choice.algorithm] = "crashed", str(error)
            context.stream.synchronize()
    return failed


def plan_around(error: FailedStepsError, target: Target) -> dict[str, str]:
    """Reasons by origin for the nodes that must go to the host, having no candidate left. `target` knows of
    the failures."""
    request, on_host, reported = error.planned.request, {}, set()
    network = request.network
    for program in error.planned.programs:
        origins = {node.name: node.origin for node in network.graphs[program.shapes].nodes}
        for step in program.steps:
            if not (failure := error.failed.get((step.problem, step.choice.algorithm))):
                continue
            reason, outcome = (
                f"its kernel {step.choice.algorithm} failed: {failure[1]}",
                "It takes the next candidate",
            )
            # A fused step falls apart into others.
            if len(step.nodes) == 1 and not usable(heuristic_ranking(step.problem, target)):
                if not (origin := origins.get(step.name)) or origin in network.on_host:
                    raise RejectedModelError(request.name, "failed_kernel", f"at {step.name!r}, {reason}")
                on_host[origin], outcome = reason, "It runs on the host"
            if step.name not in reported:
                log.warning("In %s at %r, %s. %s.", request.name, step.name, reason, outcome)
            reported.add(step.name)
    return on_host
