"""Runs the console script's function. The `run` fixture calls this in a child process that it reuses."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

from service.cli import main


def run_main(arguments, variables):
    """Like running `convserve`, with no CONVSERVE_ variable but those given."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CONVSERVE_")}
    status, stdout, stderr = 0, io.StringIO(), io.StringIO()
    with (
        patch.dict(os.environ, inherited | variables, clear=True),
        patch.object(sys, "argv", ["convserve", *arguments]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as ended:
            status = ended.code or 0
    return CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())
