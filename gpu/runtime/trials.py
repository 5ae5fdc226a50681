"""Checking and timing candidates in a child process, which a bad kernel may take down with it."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

from gpu.errors import UserError
from gpu.kernels.problems import ConvProblem
from gpu.plan.program import Choice, Ranked
from gpu.processes import spawn
from gpu.progress import silent
from gpu.runtime.device import Opener
from gpu.runtime.testbed import Example, Testbed, comparison, tolerance

# For opening the device, and for a problem's reference, which no candidate is to blame for.
_SET_UP_SECONDS = 300
_EXAMPLES_AHEAD = 4


@dataclass(frozen=True)
class Job:
    problem: ConvProblem
    candidates: tuple[Choice, ...]


def run_trials(
    opener: Opener, jobs: Sequence[Job], deadline_seconds: float
) -> Iterator[tuple[Job, list[Ranked]]]:
    """Each job with its results, in order. A candidate that faults, or takes longer than the deadline,
    is rejected, and a new process goes on from the one after it."""
    child: _Child | None = None
    try:
        for index, job in enumerate(jobs):
            results: list[Ranked] = []
            while rest := job.candidates[len(results) :]:
                child = child or _Child(opener, [replace(job, candidates=rest), *jobs[index + 1 :]])
                if (failure := child.receive(_SET_UP_SECONDS)) is not None:
                    raise UserError(f"the tuning process could not start on a layer: {failure[1]}")
                for candidate in rest:
                    outcome = child.receive(deadline_seconds)
                    if not isinstance(outcome, Ranked):
                        results.append(candidate.ranked(*(outcome or ("crashed", None))))
                        child.close()
                        child = None
                        break
                    results.append(outcome)
            yield job, results
    finally:
        if child:
            child.close()


class _Child:
    def __init__(self, opener: Opener, jobs: Sequence[Job]) -> None:
        self._process, self._pipe = spawn(_serve)
        self._pipe.send((opener, [job for job in jobs if job.candidates]))

    def receive(self, seconds: float) -> Any:
        """None when a problem is set up, a candidate's result, or else a failure and its detail."""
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
            for job, example in zip(jobs, _examples(jobs), strict=True):
                with ExitStack() as stack:
                    testbed = Testbed(device, example, stack)
                    pipe.send(None)
                    for candidate in job.candidates:
                        pipe.send(_try(testbed, job.problem, candidate))
    except UserError as error:
        pipe.send(("crashed", str(error)))
    except BrokenPipeError:
        os._exit(1)


def _examples(jobs: Sequence[Job]) -> Iterator[Example]:
    """The next few references are computed while the GPU works on this one."""
    with ThreadPoolExecutor(_EXAMPLES_AHEAD) as pool:
        ahead = deque(pool.submit(Example.of, job.problem) for job in jobs[:_EXAMPLES_AHEAD])
        for job in jobs[_EXAMPLES_AHEAD:]:
            ahead.append(pool.submit(Example.of, job.problem))
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _try(testbed: Testbed, problem: ConvProblem, candidate: Choice) -> Ranked:
    most = tolerance(problem)
    with testbed.scratch(candidate) as addresses:
        error, error_with_nan = testbed.errors(candidate, addresses)
        if error > most:
            return candidate.ranked("wrong_result", f"an element is off by {error:.2g}, over {most:g}")
        if error_with_nan > most:
            return candidate.ranked(
                "drops_nan", "NaN in the input did not reach exactly the outputs that read it"
            )
        time_us = testbed.time_us(candidate, addresses)
    return replace(candidate.ranked(), time_us=round(time_us, 2), error=float(f"{error:.2g}"))
