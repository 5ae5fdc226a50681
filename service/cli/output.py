"""Prints a command's result on stdout, as JSON or as text and tables."""

import sys

import orjson
from rich.console import Console


def report(as_json: bool, document: object, *parts: object) -> None:
    """Prints `document` as JSON if that was asked for, and otherwise the `parts`."""
    if as_json:
        print(orjson.dumps(document, option=orjson.OPT_INDENT_2).decode())
    else:
        print_parts(*parts)


def print_parts(*parts: object) -> None:
    """Prints text and tables. In a pipe, lines are not wrapped to a terminal's width."""
    # Into a pipe, lines keep their length.
    stdout = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250)
    for part in parts:
        stdout.print(part)
