"""The command line: `commands` declares each command, and the module of its name does the work."""

from service.cli.commands import app, main

__all__ = ["app", "main"]
