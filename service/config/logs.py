"""Sets up the log and the progress bars, both on stderr."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import orjson
import rich.progress
from rich.console import Console

from gpu.progress import Progress

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
# The id of the request being served, which is added to each log record.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
# Control characters but for tabs and newlines, and the characters that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text that is safe for a terminal: each control character is spelled as in JSON. Names come from models'
    files and from requests, and could otherwise hold escape codes."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _ConsoleHandler(logging.Handler):
    """Writes text lines. On a terminal they go above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        record.request = f"[{known}] " if (known := request_id.get()) else ""
        line = printable(self.format(record))
        if console.is_terminal:
            console.print(line)
        else:
            sys.stderr.write(line + "\n")


class _JsonHandler(logging.Handler):
    """Writes JSON lines. Each is one write, so that lines from different processes do not mix."""

    def emit(self, record: logging.LogRecord) -> None:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage().encode(errors="replace").decode(),
            **({"request_id": known} if (known := request_id.get()) else {}),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = logging.Formatter().formatException(record.exc_info)
        sys.stderr.write(printable(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE).decode()))


def configure_logging(log_format: str = "text") -> None:
    handler = _JsonHandler() if log_format == "json" else _ConsoleHandler()
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(request)s%(message)s", handlers=[handler], force=True
    )
    logging.captureWarnings(log_format == "json")
    for package in ("gpu", "service"):
        logging.getLogger(package).setLevel(logging.INFO)


def say(text: str, level: int = logging.INFO) -> None:
    """Prints text for the user with no log prefix, or as a log record if the log is JSON."""
    if _logs_json():
        logging.getLogger(__name__).log(level, "%s", text.strip())
    else:
        console.print(printable(text))


def _logs_json() -> bool:
    return any(isinstance(handler, _JsonHandler) for handler in logging.root.handlers)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Yields a progress callback. It draws a bar for each stage on a terminal, and elsewhere prints a line as
    each starts."""
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    stages: dict[str, rich.progress.TaskID] = {}
    is_drawn = console.is_terminal and not _logs_json()
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not is_drawn, redirect_stdout=sys.stdout.isatty()
    ) as bars:

        def show(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(printable(stage))
                if not is_drawn:
                    say(f"{stage} ({total})")
            bars.update(stages[stage], completed=done, total=total)

        yield show
