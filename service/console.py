"""Logs and progress, on stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from gpu.progress import Progress

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_ConsoleHandler()])
    for package in ("gpu", "service"):
        logging.getLogger(package).setLevel(logging.INFO)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each stage on a terminal; elsewhere a line as each starts."""
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    stages: dict[str, rich.progress.TaskID] = {}
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def show(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage)
                if not console.is_terminal:
                    console.print(f"{stage} ({total})")
            bars.update(stages[stage], completed=done, total=total)

        yield show
