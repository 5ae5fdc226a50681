"""Running the real programs that read the files in deploy/."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def found(program):
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not on PATH")
    return path


def run(program, *arguments, status=0, stdin=None, cwd=None, **environment):
    """Returns stdout, or stderr if it is to fail."""
    result = subprocess.run(
        [found(program), *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        timeout=1800,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


@contextmanager
def running(folder, program, *arguments):
    """Its log is a file in the folder."""
    with (
        (folder / f"{Path(program).name}.log").open("w") as log,
        subprocess.Popen(
            [found(program), *map(str, arguments)], stdout=log, stderr=log, cwd=folder
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
