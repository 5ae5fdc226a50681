"""Prints a command's result on stdout, as JSON or as text and tables."""

import sys

import orjson
from rich.console import Console, RenderableType
from rich.segment import Segments

from service.config.logs import printable


def report(as_json: bool, document: object, *parts: RenderableType) -> None:
    """Prints `document` as JSON if that was asked for, and otherwise the `parts`."""
    if as_json:
        print(printable(orjson.dumps(document, option=orjson.OPT_INDENT_2).decode()))
    else:
        print_parts(*parts)


def print_parts(*parts: RenderableType) -> None:
    """Prints text and tables, without any escape codes that they hold. In a pipe, lines are not wrapped to a
    terminal's width."""
    stdout = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250)
    for part in parts:
        segments = (each._replace(text=printable(each.text)) for each in stdout.render(part))
        stdout.print(Segments(segments), crop=False)
