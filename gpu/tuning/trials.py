"""Checking and timing candidates in a child process, which a bad kernel may take down with it."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

from gpu.device.interface import Device, DeviceOpener
from gpu.errors import UserError
from gpu.kernels.problems import ConvProblem
from gpu.processes import spawn
from gpu.progress import silent
from gpu.providers.interface import Candidate
from gpu.tuning.harness import KernelHarness, ReferenceData, comparison, tolerance

log = logging.getLogger(__name__)

# For opening the device, and for a problem's reference, which no candidate is to blame for.
_SET_UP_SECONDS = 300
_REFERENCES_AHEAD = 4


@dataclass(frozen=True)
class TrialJob:
    """A problem's candidates to check, and to time if they pass and the job `is_timed`."""

    problem: ConvProblem
    candidates: tuple[Candidate, ...]
    is_timed: bool = True


def run_trials(
    device: Device, jobs: Sequence[TrialJob], deadline_seconds: float
) -> Iterator[tuple[TrialJob, list[Candidate]]]:
    """Runs the jobs, and yields each with its results. A candidate that faults, or takes longer than the
    deadline, is rejected, and a new process goes on from the one after it.

    In EXCLUSIVE_PROCESS mode they run in this process, which such a candidate then stops.
    """
    if not (opener := device.opener()):
        yield from _run_here(device, jobs)
        return
    child: _TrialProcess | None = None
    try:
        for index, job in enumerate(jobs):
            results: list[Candidate] = []
            while rest := job.candidates[len(results) :]:
                child = child or _TrialProcess(opener, [replace(job, candidates=rest), *jobs[index + 1 :]])
                if (failure := child.receive(_SET_UP_SECONDS)) is not None:
                    raise UserError(f"the tuning process could not start on a layer: {failure[1]}")
                for candidate in rest:
                    outcome = child.receive(deadline_seconds)
                    if not isinstance(outcome, Candidate):
                        results.append(candidate.rejecting(*(outcome or ("crashed", None))))
                        child.close()
                        child = None
                        break
                    results.append(replace(outcome, launch=candidate.launch))
            yield job, results
    finally:
        if child:
            child.close()


def _run_here(device: Device, jobs: Sequence[TrialJob]) -> Iterator[tuple[TrialJob, list[Candidate]]]:
    if jobs:
        log.warning(
            "The GPU is in EXCLUSIVE_PROCESS mode, so kernels are tried in this process, not in a child."
        )
    for job, reference in zip(jobs, _references(jobs), strict=True):
        with device.lock, ExitStack() as stack:
            harness = KernelHarness(device, reference, stack)
            results = [_try(harness, job, candidate) for candidate in job.candidates]
        yield job, results


class _TrialProcess:
    def __init__(self, opener: DeviceOpener, jobs: Sequence[TrialJob]) -> None:
        self._process, self._pipe = spawn(_serve)
        self._pipe.send((opener, [job for job in jobs if job.candidates]))

    def receive(self, seconds: float) -> Any:
        """The next message: None when a problem is set up, a candidate's result, or a failure."""
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return "crashed", f"the process ended with status {self._process.exitcode}"
        return "stalled", f"no answer in {seconds:g} s"

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    opener, jobs = pipe.recv()
    try:
        with opener() as device:
            kernels = {choice.launch.kernel for job in jobs for choice in job.candidates if choice.launch}
            kernels |= {comparison(job.problem.operands()["y"]).kernel for job in jobs}
            device.require(kernels, silent)
            for job, reference in zip(jobs, _references(jobs), strict=True):
                with ExitStack() as stack:
                    harness = KernelHarness(device, reference, stack)
                    pipe.send(None)
                    for candidate in job.candidates:
                        pipe.send(_try(harness, job, candidate).without_launch())
    except UserError as error:
        pipe.send(("crashed", str(error)))
    except BrokenPipeError:
        os._exit(1)


def _references(jobs: Sequence[TrialJob]) -> Iterator[ReferenceData]:
    """Each job's reference data. The next few are computed while the GPU works on this one."""
    with ThreadPoolExecutor(_REFERENCES_AHEAD) as pool:
        ahead = deque(pool.submit(ReferenceData.of, job.problem) for job in jobs[:_REFERENCES_AHEAD])
        for job in jobs[_REFERENCES_AHEAD:]:
            ahead.append(pool.submit(ReferenceData.of, job.problem))
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _try(harness: KernelHarness, job: TrialJob, candidate: Candidate) -> Candidate:
    limit = tolerance(job.problem)
    with harness.scratch(candidate) as addresses:
        error, error_with_nan = harness.errors(candidate, addresses)
        if error > limit:
            return candidate.rejecting("wrong_result", f"an element is off by {error:.2g}, over {limit:g}")
        if error_with_nan > limit:
            return candidate.rejecting(
                "drops_nan", "NaN in the input did not reach exactly the outputs that read it"
            )
        time_us = round(harness.time_us(candidate, addresses), 2) if job.is_timed else None
    return replace(candidate, time_us=time_us, error=float(f"{error:.2g}"))
