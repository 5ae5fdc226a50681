"""The plan store: what was measured, as one small JSON file for each record.

A file is named KIND-SUBJECT-TOOLCHAIN.json, the last two being digests of what was measured and of the
versions and kernel sources that it was measured with. So a stale record is never read, releases can share
a folder, and a folder can be copied. Each file is replaced in one step: a kill loses at most the record
being written, and of two writers one wins whole. Tunings may pick different winners, so they take turns.
"""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import orjson
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import TypeAdapter

from gpu.errors import UserError
from gpu.files import write_atomically
from gpu.plan.l2 import Finding
from gpu.plan.program import Ranked

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Kind(Generic[_Value]):
    name: str
    adapter: TypeAdapter[_Value]


KERNELS = Kind("kernels", TypeAdapter(tuple[Ranked, ...]))
WINNERS = Kind("winners", TypeAdapter(tuple[str, ...]))
REPLAYS = Kind("replays", TypeAdapter(int))
L2_FINDINGS = Kind("l2", TypeAdapter(tuple[Finding, ...]))
PROFILES = Kind("profile", TypeAdapter(tuple[float, ...]))


@dataclass(frozen=True)
class PlanStore:
    """A `frozen` store is never written, and a record that it lacks is an error."""

    folder: Path
    gpu: str
    toolchain: Mapping[str, str]
    frozen: bool = False
    _reported: Counter[str] = field(default_factory=Counter)
    _before_measuring: Callable[[], None] | None = None

    @contextmanager
    def tuning(self, patience_seconds: float) -> Iterator["PlanStore"]:
        """The same store, whose first miss waits for any other tuning in the folder and then keeps others
        waiting. So servers that start together measure once, and one that lacks nothing never waits."""
        lock = FileLock(self.folder / f".lock-{_digest([self.gpu, self.toolchain])[:8]}")
        take = cache(partial(_take, lock, patience_seconds))
        try:
            yield self if self.frozen else replace(self, _before_measuring=take)
        finally:
            lock.release()

    def find(self, kind: Kind[_Value], subject: object) -> _Value | None:
        """For a record that will be measured if it is missing. `subject` is anything that JSON can hold."""
        path = self._path(kind, subject)
        try:
            if self._before_measuring and not path.exists():
                self._before_measuring()
            return self._read(kind, subject)
        except FileNotFoundError:
            if any(self.folder.glob(f"{path.name.rpartition('-')[0]}-*.json")):
                self._report("stale", f"{path.name} was measured with other kernels or libraries")
        except (OSError, ValueError, LookupError, TypeError) as error:
            self._report(path.name, f"{path} is damaged ({str(error).splitlines()[0]})")
        self.refuse_if_frozen(path.name)
        return None

    def peek(self, kind: Kind[_Value], subject: object) -> _Value | None:
        """For a record that is only shown."""
        try:
            return self._read(kind, subject)
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def save(self, kind: Kind[_Value], subject: object, value: _Value) -> None:
        record = self._header(kind, subject) | {"value": kind.adapter.dump_python(value, exclude_none=True)}
        try:
            write_atomically(self._path(kind, subject), orjson.dumps(record, option=orjson.OPT_INDENT_2))
        except OSError as error:
            if not self._reported["unwritable"]:
                log.warning(
                    "Cannot write to %s: %s. The next start measures again.", self.folder, error.strerror
                )
            self._reported["unwritable"] += 1

    def refuse_if_frozen(self, missing: str) -> None:
        if self.frozen:
            raise UserError(
                f"the plans are frozen, and {self.folder} has no usable {missing} for {self.gpu}; "
                "run `convserve tune` with the same models, settings and versions, and copy its store here"
            )

    def _read(self, kind: Kind[_Value], subject: object) -> _Value:
        record = orjson.loads(self._path(kind, subject).read_bytes())
        for key, expected in self._header(kind, subject).items():
            if _digest(record[key]) != _digest(expected):
                raise ValueError(f"its {key} is not the one in its name")
        return kind.adapter.validate_python(record["value"])

    def _header(self, kind: Kind[Any], subject: object) -> dict[str, object]:
        return {
            "format": FORMAT_VERSION,
            "kind": kind.name,
            "gpu": self.gpu,
            "toolchain": self.toolchain,
            "subject": subject,
        }

    def _path(self, kind: Kind[Any], subject: object) -> Path:
        versions = _digest([FORMAT_VERSION, self.toolchain])[:8]
        return self.folder / f"{kind.name}-{_digest([self.gpu, subject])[:24]}-{versions}.json"

    def _report(self, key: str, message: str) -> None:
        """An upgrade makes every record stale at once, so that is said once."""
        if not self._reported[key] and not self.frozen:
            log.warning(
                "The plan store's record %s; measuring %s again.",
                message,
                "all such" if key == "stale" else "it",
            )
        self._reported[key] += 1


def _take(lock: BaseFileLock, patience_seconds: float) -> None:
    """It goes on without the lock after that long, or if the folder allows none."""
    with suppress(OSError):
        try:
            lock.acquire(0)
        except Timeout:
            log.info("Waiting for another process that is tuning into %s.", Path(lock.lock_file).parent)
            lock.acquire(patience_seconds if math.isfinite(patience_seconds) else -1)


def _digest(value: object) -> str:
    plain = orjson.loads(orjson.dumps(value))
    return hashlib.sha256(orjson.dumps(plain, option=orjson.OPT_SORT_KEYS)).hexdigest()
