"""Measuring what the plan store lacks."""

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from gpu.kernels.problems import ConvProblem
from gpu.plan import subjects, tuned
from gpu.plan.limits import Limits
from gpu.plan.program import Choice, Ranked
from gpu.plan.store import KERNELS, PlanStore
from gpu.progress import Progress
from gpu.runtime.compiler import OUT_OF_TIME
from gpu.runtime.device import Device
from gpu.runtime.testbed import comparison
from gpu.runtime.trials import Job, run_trials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuner:
    """`records` has each problem that is fully measured. No problem is begun after the `deadline`, which is
    on the monotonic clock; a candidate that takes over `stall_seconds` is given up."""

    device: Device
    store: PlanStore | None
    limits: Limits
    deadline: float = math.inf
    stall_seconds: float = 30
    records: dict[ConvProblem, tuple[Ranked, ...]] = field(default_factory=dict)

    def measure(self, problems: Collection[ConvProblem], progress: Progress) -> None:
        pending = self._pending(problems, progress)
        if not pending:
            return
        jobs = self._compile(pending, progress) if time.monotonic() < self.deadline else []
        progress("Checking and timing kernels", 0, len(jobs))
        for done, (job, results) in enumerate(run_trials(self.device.opener(), jobs, self.stall_seconds), 1):
            self._keep(job.problem, [*pending[job.problem][1], *results], results)
            progress("Checking and timing kernels", done, len(jobs))
            if time.monotonic() > self.deadline:
                break
        if left := len(pending.keys() - self.records.keys()):
            log.warning("--tune-budget ran out. %d layers keep the heuristic's kernel; tune again.", left)

    def usable(self, problem: ConvProblem) -> list[Choice]:
        return tuned.usable(problem, self.device.chip, self.records[problem], self.limits)

    def quarantine(self, problem: ConvProblem, choice: Choice, reason: str, detail: str) -> None:
        rejected = choice.ranked(reason, detail)
        others = [ranked for ranked in self.records[problem] if ranked.algorithm != choice.algorithm]
        self._keep(problem, [*others, rejected], [rejected])

    def _pending(
        self, problems: Collection[ConvProblem], progress: Progress
    ) -> dict[ConvProblem, tuple[list[Choice], list[Ranked]]]:
        """For each problem that the store cannot answer: its candidates, and what needs no trial."""
        pending = {}
        for done, problem in enumerate(problems, 1):
            record = self.store.find(KERNELS, subjects.of_problem(problem)) if self.store else None
            if record is not None and tuned.is_complete(record, self.limits):
                self.records[problem] = record
                continue
            if self.store:
                self.store.refuse_if_frozen("time for a kernel that was ruled out when it was tuned")
            pending[problem] = tuned.to_measure(
                problem, self.device.chip, self.device.rank, self.limits, record or ()
            )
            progress("Listing candidates", done, len(problems))
        return pending

    def _compile(
        self, pending: dict[ConvProblem, tuple[list[Choice], list[Ranked]]], progress: Progress
    ) -> list[Job]:
        launches = [choice.launch for choices, _ in pending.values() for choice in choices if choice.launch]
        checks = [comparison(problem.operands()["y"]) for problem in pending]
        kernels = dict.fromkeys(launch.kernel for launch in checks + launches)
        failures = self.device.prepare(kernels, progress, self.deadline)
        jobs = []
        for problem, (choices, known) in pending.items():
            failed = {
                choice: failures[choice.launch.kernel]
                for choice in choices
                if choice.launch and choice.launch.kernel in failures
            }
            if OUT_OF_TIME not in failed.values():
                known += [choice.ranked(*failure) for choice, failure in failed.items()]
                jobs.append(Job(problem, tuple(choice for choice in choices if choice not in failed)))
        return jobs

    def _keep(self, problem: ConvProblem, record: list[Ranked], news: list[Ranked]) -> None:
        for ranked in news:
            # Some of cuDNN's engines are known to drop NaN, which is no news to anyone.
            if ranked.rejected in tuned.FAILURES and (ranked.provider, ranked.rejected) != (
                "cudnn",
                "drops_nan",
            ):
                log.warning(
                    "Rejected %s for %s (%s): %s", ranked.algorithm, problem, ranked.rejected, ranked.detail
                )
        self.records[problem] = tuned.by_time(record)
        if self.store:
            self.store.save(KERNELS, subjects.of_problem(problem), self.records[problem])
