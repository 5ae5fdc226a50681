"""scripts/environment, with an environment whose Python only records what pip is asked to install."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """#!/bin/sh
[ "$3" = install ] || exit 0
for last; do :; done
echo "$last" >>installs
[ ! -e pip-fails ]
"""


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "my clone"
    for name, text in {".venv/bin/python": PYTHON, "bin/nvidia-smi": "#!/bin/sh\nexit 1\n"}.items():
        (clone / name).parent.mkdir(parents=True)
        (clone / name).write_text(text)
        (clone / name).chmod(0o755)
    (clone / "scripts").mkdir()
    for name in ("scripts/environment", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, clone / name)
    return clone


def installs(clone, *extras, status=0):
    """What one run of the script asks pip for."""
    (clone / "installs").write_text("")
    environment = {"PATH": f"{clone / 'bin'}:{os.environ['PATH']}"}
    assert subprocess.run([clone / "scripts/environment", *extras], env=environment).returncode == status
    return (clone / "installs").read_text().split()


def test_nothing_is_installed_again_for_extras_that_are_there(clone):
    assert installs(clone, "export") == [".[export]"]
    assert installs(clone) == []
    assert installs(clone, "test", "export") == [".[test,export]"]
    assert installs(clone, "ray") == [".[ray]"]
    assert installs(clone, "test") == installs(clone, "ray", "export") == []


def test_new_constraints_outdate_every_extra(clone):
    installs(clone, "test")
    (clone / "constraints.txt").write_text("numpy==2.3.0\n")
    assert installs(clone) == ["."]
    assert installs(clone, "test") == [".[test]"]


def test_a_failed_install_is_tried_again(clone):
    (clone / "pip-fails").touch()
    installs(clone, "test", status=1)
    (clone / "pip-fails").unlink()
    assert installs(clone, "test") == [".[test]"]


def test_a_driver_that_was_installed_later_brings_the_gpu_extra(clone):
    assert installs(clone) == ["."]
    (clone / "bin/nvidia-smi").write_text("#!/bin/sh\n")
    assert installs(clone) == [".[gpu]"]
