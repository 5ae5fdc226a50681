"""Installing into a clean environment, and using it from outside the checkout."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from service import __version__, page
from tests.deploy.conftest import answers_rightly
from tests.deploy.programs import ROOT, run
from tests.servers import started

pytestmark = pytest.mark.slow

# With an empty PATH there is no C compiler and no nvcc.
BARE = {"PYTHONPATH": "", "PATH": "", "LD_LIBRARY_PATH": "", "CUDA_HOME": "", "CUDA_PATH": ""}
LOAD_AND_COMPILE = """
import importlib.util, json, pathlib

if __name__ == "__main__":
    from cuda.pathfinder import load_nvidia_dynamic_lib
    from gpu.progress import silent
    from gpu.device.compiler import compile_kernels
    from gpu.device.discovery import load_libraries
    from gpu.runtime.finite import read_only_scan

    load_libraries()
    load_nvidia_dynamic_lib("nvjpeg")
    import cudnn, gpu.device.cuda.device

    binaries, failures = compile_kernels([read_only_scan(1024).kernel], 90, pathlib.Path("cache"), silent)
    mapped = {line.split()[-1] for line in open("/proc/self/maps")}
    has_torch = bool(importlib.util.find_spec("torch"))
    print(json.dumps([cudnn.backend_version(), len(binaries), has_torch, sorted(mapped)]))
"""


def install(folder, requirement):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)
    return folder / "venv/bin"


def assert_serves(programs, model_path):
    outside = programs.parents[1]
    assert run(programs / "convserve", "--version", cwd=outside, **BARE) == f"convserve {__version__}\n"
    command = [programs / "convserve", "serve", model_path, "--port", "0", "--device", "cpu"]
    with started(command, outside, **BARE) as server:
        assert answers_rightly(server)
        assert server.http.get("/").content == page.render(None)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the working tree's files, so that a build leaves nothing in the real one."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m."]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture
def folder(tmp_path):
    """An environment takes gigabytes, and pytest would keep it."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_wheel_has_every_file_and_the_licence_and_serves(checkout, folder, model_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, checkout)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    sources = set(run("git", "ls-files", "gpu", "service", cwd=checkout).splitlines())
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert f"convserve-{__version__}.dist-info/licenses/LICENSE" in names
    assert_serves(install(folder, wheel), model_path)


def test_a_git_url_serves_and_its_gpu_extra_needs_no_toolkit_and_no_pytorch(checkout, folder, model_path):
    programs = install(folder, f"convserve[gpu] @ git+file://localhost{checkout}")
    run(programs / "pip", "check")
    assert_serves(programs, model_path)
    (folder / "probe.py").write_text(LOAD_AND_COMPILE)
    version, kernels, has_torch, mapped = json.loads(run(programs / "python", "probe.py", cwd=folder, **BARE))
    assert (version // 100, kernels, has_torch) == (919, 1, False)
    for library in ("libcudart", "libnvrtc", "libcublasLt", "libcudnn", "libnvjpeg"):
        paths = [Path(path) for path in mapped if Path(path).name.startswith(library)]
        assert paths
        assert all(path.is_relative_to(folder) for path in paths), paths
