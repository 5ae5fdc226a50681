"""The tuner, which measures the candidates that the plan store lacks."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpu.device.compiler import OUT_OF_TIME
from gpu.device.interface import Device
from gpu.kernels.problems import ConvProblem, Problem
from gpu.plan.kernel_selection import tuned
from gpu.plan.store.keys import kernels_key
from gpu.plan.store.records import PlanStore
from gpu.progress import Progress
from gpu.providers.interface import Candidate, Failure, Ranking, Target
from gpu.providers.limits import Limits
from gpu.tuning.harness import comparison
from gpu.tuning.trials import TrialJob, run_trials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuner:
    """Checks and times each problem's candidates, and keeps the results in `measured` and in the store.

    No problem is begun after the `deadline`, which is on the monotonic clock. A candidate that takes over
    `stall_seconds` is rejected. `failed` has what went wrong outside of a problem's own trials.
    """

    device: Device
    store: PlanStore | None
    limits: Limits
    deadline: float = math.inf
    stall_seconds: float = 30
    measured: dict[ConvProblem, Ranking] = field(default_factory=dict)
    failed: dict[tuple[Problem, str], Failure] = field(default_factory=dict)

    @cached_property
    def target(self) -> Target:
        return replace(self.device.target(self.limits), failed=self.failed)

    def measure(self, problems: Collection[ConvProblem], progress: Progress) -> None:
        """Adds the problems to `measured`, as far as the deadline allows."""
        pending = self._pending([problem for problem in problems if problem not in self.measured], progress)
        if not pending:
            return
        jobs = [TrialJob(problem, tuple(wanted)) for problem, (wanted, _) in pending.items()]
        for problem, results in self.run(jobs, progress) if time.monotonic() < self.deadline else ():
            self._keep(problem, [*pending[problem][1], *results])
            if time.monotonic() > self.deadline:
                break
        if left := len(pending.keys() - self.measured.keys()):
            log.warning("--tune-budget ran out. %d layers keep the heuristic's kernel; tune again.", left)

    def run(
        self, jobs: Sequence[TrialJob], progress: Progress
    ) -> Iterator[tuple[ConvProblem, list[Candidate]]]:
        """Compiles and tries the jobs' candidates. A job that the deadline left uncompiled is dropped."""
        launches = [candidate.launch for job in jobs for candidate in job.candidates if candidate.launch]
        checks = [comparison(job.problem.operands()["y"]) for job in jobs]
        failures = self.device.prepare(
            dict.fromkeys(each.kernel for each in checks + launches), progress, self.deadline
        )
        ready, uncompiled = [], {}
        for job in jobs:
            failed = {
                c: failures[c.launch.kernel]
                for c in job.candidates
                if c.launch and c.launch.kernel in failures
            }
            if OUT_OF_TIME not in failed.values():
                uncompiled[job.problem] = [
                    candidate.rejecting(*failure) for candidate, failure in failed.items()
                ]
                ready.append(replace(job, candidates=tuple(c for c in job.candidates if c not in failed)))
        progress("Checking and timing kernels", 0, len(ready))
        for done, (job, results) in enumerate(run_trials(self.device, ready, self.stall_seconds), 1):
            for candidate in results:
                _warn_of_failure(job.problem, candidate)
            progress("Checking and timing kernels", done, len(ready))
            yield job.problem, [*uncompiled[job.problem], *results]

    def quarantine(self, problem: ConvProblem, candidate: Candidate, reason: str, detail: str) -> None:
        """Rejects a candidate that passed its own trials but failed inside a program."""
        _warn_of_failure(
            problem, rejected := replace(candidate.rejecting(reason, detail), time_us=None, error=None)
        )
        self.failed[problem, candidate.algorithm] = reason, detail
        if problem in self.measured:
            others = [each for each in self.measured[problem] if each.algorithm != candidate.algorithm]
            self._keep(problem, [*others, rejected])

    def _pending(
        self, problems: Collection[ConvProblem], progress: Progress
    ) -> dict[ConvProblem, tuple[list[Candidate], list[Candidate]]]:
        """Reads the store. Returns, for each problem that it cannot answer, what to try and what is known."""
        pending, target = {}, self.target
        for done, problem in enumerate(problems, 1):
            record = self.store.find(kernels_key(problem, target)) if self.store else None
            if record is not None and tuned.is_complete(problem, record, target):
                self.measured[problem] = record
                continue
            if self.store:
                self.store.refuse_if_frozen("time for a kernel that was ruled out when it was tuned")
            pending[problem] = tuned.to_measure(problem, target, record or ())
            progress("Listing candidates", done, len(problems))
        return pending

    def _keep(self, problem: ConvProblem, record: Iterable[Candidate]) -> None:
        self.measured[problem] = tuned.fastest_first(candidate.without_launch() for candidate in record)
        if self.store:
            self.store.save(kernels_key(problem, self.target), self.measured[problem])


def _warn_of_failure(problem: ConvProblem, candidate: Candidate) -> None:
    # Some of cuDNN's engines are known to drop NaN, which is no news to anyone.
    if candidate.rejected in tuned.FAILURES and (candidate.provider, candidate.rejected) != (
        "cudnn",
        "drops_nan",
    ):
        log.warning(
            "Rejected %s for %s (%s): %s", candidate.algorithm, problem, candidate.rejected, candidate.detail
        )
