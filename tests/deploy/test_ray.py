import sys
from pathlib import Path

import pytest

from tests.deploy.programs import ROOT, found, run


@pytest.mark.slow
def test_ray_serve_in_namespaces_of_its_own(tmp_path):
    """Some of Ray's servers listen on every address, and its processes outlive a crash."""
    pytest.importorskip("ray.serve")
    namespaces = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = f'{found("ip")} link set lo up && "$@"; exit $?'
    cases = [
        sys.executable,
        "-m",
        "pytest",
        "--tb=short",
        f"--basetemp={tmp_path}",
        Path(__file__).with_name("ray_cases.py"),
    ]
    assert " passed" in run("unshare", *namespaces, "sh", "-c", script, "sh", *cases, cwd=ROOT)
