"""The plan store's files: one small JSON record for each thing that was measured.

A file is named KIND-SUBJECT-TOOLCHAIN.json. The last two are digests: of what was measured, and of the
versions and the kernels that it was measured with. So an outdated record is never mistaken for a current
one, releases can share a folder, and a folder can be copied. Each file is replaced in one step: a kill loses
at most the record being written, and of two writers one wins whole. Two tunings may pick different winners,
so they hold a lock.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import orjson
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import TypeAdapter

from gpu.errors import UserError
from gpu.files import write_atomically
from gpu.kernels.fingerprint import digest, launches_fingerprint
from gpu.kernels.launch import Launch
from gpu.kernels.precision import Precision
from gpu.plan.calibration import Calibration
from gpu.plan.l2.policy import SchemeResult
from gpu.plan.store import version_1
from gpu.providers.interface import Candidate

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_Value = TypeVar("_Value")
_DAMAGE = (OSError, ValueError, LookupError, TypeError)


class MissingRecordError(UserError):
    """A frozen store lacks a record."""


@dataclass(frozen=True)
class RecordKind(Generic[_Value]):
    name: str
    adapter: TypeAdapter[_Value]


KERNELS = RecordKind("kernels", TypeAdapter(tuple[Candidate, ...]))
WINNERS = RecordKind("winners", TypeAdapter(tuple[str, ...]))
REPLAYS = RecordKind("replays", TypeAdapter(int))
TUNED_MODELS = RecordKind("model", TypeAdapter(str))
L2_RESULTS = RecordKind("l2", TypeAdapter(tuple[SchemeResult, ...]))
LAYER_PRECISIONS = RecordKind("precisions", TypeAdapter(dict[str, Precision]))
CALIBRATIONS = RecordKind("calibration", TypeAdapter(Calibration))
PROFILES = RecordKind("profile", TypeAdapter(tuple[float, ...]))


@dataclass(frozen=True)
class RecordKey(Generic[_Value]):
    """What finds a record. `subject` is JSON, and the record holds while the `launches` are unchanged.

    `version_1_subject` gives the subject as format 1 had it, if that format had such a record.
    """

    kind: RecordKind[_Value]
    subject: object
    launches: Collection[Launch] = ()
    version_1_subject: Callable[[], object] = lambda: None

    @cached_property
    def kernels(self) -> str:
        return launches_fingerprint(self.launches)[:16]


@dataclass(frozen=True)
class PlanStore:
    """A folder of records for one model of GPU. A `frozen` store is never written."""

    folder: Path
    gpu: str
    toolchain: Mapping[str, str]
    frozen: bool = False
    _reported: set[str] = field(default_factory=set)
    _before_measuring: Callable[[], None] | None = None

    @contextmanager
    def tuning(
        self, timeout_seconds: float, waiting: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> Iterator["PlanStore"]:
        """The same store, whose first miss takes the folder's lock until exit. So servers that start
        together measure once, and one that lacks nothing never waits. Any wait is inside `waiting()`."""
        lock = FileLock(self.folder / f".lock-{digest([self.gpu, dict(self.toolchain)])[:8]}")
        take = cache(partial(_acquire, lock, timeout_seconds, waiting))
        try:
            yield self if self.frozen else replace(self, _before_measuring=take)
        finally:
            lock.release()

    def find(self, key: RecordKey[_Value]) -> _Value | None:
        """The current record, for a caller that measures a missing one. A frozen store raises
        MissingRecordError instead."""
        if self._before_measuring and self.peek(key) is None:
            self._before_measuring()
        for path, header in self._current(key):
            try:
                return _read(path, key.kind, header)
            except FileNotFoundError:
                continue
            except _DAMAGE as error:
                self._warn(
                    path.name, f"{path} is damaged ({str(error).splitlines()[0]}); measuring it again."
                )
        name = next(self._current(key))[0].name
        self.refuse_if_frozen(name)
        # An upgrade outdates many records at once, so that is said once.
        if "outdated" not in self._reported and self.outdated(key) is not None:
            self._warn(
                "outdated", f"{name} was measured with other kernels or libraries; measuring all such again."
            )
        return None

    def peek(self, key: RecordKey[_Value]) -> _Value | None:
        """The current record, if there is one."""
        for path, header in self._current(key):
            with suppress(*_DAMAGE):
                return _read(path, key.kind, header)
        return None

    def outdated(self, key: RecordKey[_Value], formats: Sequence[int] = (FORMAT_VERSION, 1)) -> _Value | None:
        """The newest record of that subject from any kernels and libraries. Its times cannot be trusted."""
        for version in formats:
            subject = key.version_1_subject() if version == 1 else key.subject
            header, found = {"format": version, "gpu": self.gpu, "subject": subject}, []
            for path in self.folder.glob(f"{self._stem(key.kind, subject)}-*.json"):
                with suppress(*_DAMAGE):
                    value = _read(path, key.kind, header)
                    found.append((orjson.loads(path.read_bytes()).get("written", ""), path, value))
            if found:
                return max(found, key=lambda each: each[:2])[2]
        return None

    def subjects(self, kind: RecordKind[Any]) -> Iterator[Any]:
        """The subject of each record of a kind for this GPU, current or not."""
        for path in self.folder.glob(f"{kind.name}-*.json"):
            with suppress(*_DAMAGE):
                if (record := orjson.loads(path.read_bytes()))["gpu"] == self.gpu:
                    yield record["subject"]

    def has_any(self, kind: RecordKind[Any]) -> bool:
        """Whether there is a record of that kind, for any GPU."""
        return any(self.folder.glob(f"{kind.name}-*.json"))

    def has_format(self, version: int) -> bool:
        """Whether any record for this GPU is of that format."""
        for path in self.folder.glob("*.json"):
            with suppress(*_DAMAGE):
                record = orjson.loads(path.read_bytes())
                if (record["format"], record["gpu"]) == (version, self.gpu):
                    return True
        return False

    def save(self, key: RecordKey[_Value], value: _Value) -> None:
        if self.frozen:
            return
        path, header = next(self._current(key))
        dumped = key.kind.adapter.dump_python(value, exclude_defaults=True)
        record = header | {"written": datetime.now(UTC).isoformat(), "value": dumped}
        try:
            write_atomically(path, orjson.dumps(record, option=orjson.OPT_INDENT_2))
        except OSError as error:
            if "unwritable" not in self._reported:
                log.warning(
                    "Cannot write to %s: %s. The next start measures again.", self.folder, error.strerror
                )
            self._reported.add("unwritable")

    def refuse_if_frozen(self, missing: str) -> None:
        if self.frozen:
            raise MissingRecordError(
                f"the plans are frozen, and {self.folder} has no usable {missing} for {self.gpu}; "
                "run `convserve tune` with the same models, settings and versions, and copy its store here"
            )

    def _current(self, key: RecordKey[Any]) -> Iterator[tuple[Path, dict[str, object]]]:
        """The path and header of each file that would be a current record, this format's first."""
        yield self._file(FORMAT_VERSION, key.kind, key.subject, {**self.toolchain, "kernels": key.kernels})
        toolchain = version_1.toolchain_if_unchanged(self.toolchain, key.launches)
        if toolchain and (subject := key.version_1_subject()) is not None:
            yield self._file(1, key.kind, subject, toolchain)

    def _file(
        self, version: int, kind: RecordKind[Any], subject: object, toolchain: dict[str, str]
    ) -> tuple[Path, dict[str, object]]:
        path = self.folder / f"{self._stem(kind, subject)}-{digest([version, toolchain])[:8]}.json"
        return path, {
            "format": version,
            "kind": kind.name,
            "gpu": self.gpu,
            "toolchain": toolchain,
            "subject": subject,
        }

    def _stem(self, kind: RecordKind[Any], subject: object) -> str:
        return f"{kind.name}-{digest([self.gpu, subject])[:24]}"

    def _warn(self, once_for: str, message: str) -> None:
        if once_for not in self._reported and not self.frozen:
            log.warning("The plan store's record %s", message)
        self._reported.add(once_for)


def _read(path: Path, kind: RecordKind[_Value], header: Mapping[str, object]) -> _Value:
    record = orjson.loads(path.read_bytes())
    for name, expected in header.items():
        if digest(record[name]) != digest(expected):
            raise ValueError(f"its {name} is not the one in its name")
    return kind.adapter.validate_python(record["value"])


def _acquire(
    lock: BaseFileLock, timeout_seconds: float, waiting: Callable[[], AbstractContextManager[object]]
) -> None:
    """Takes the lock, or goes on without it after the timeout or if the folder allows none."""
    with suppress(OSError):
        try:
            lock.acquire(0)
        except Timeout:
            log.info("Waiting for another process that is tuning into %s.", Path(lock.lock_file).parent)
            with waiting():
                lock.acquire(timeout_seconds if math.isfinite(timeout_seconds) else -1)
