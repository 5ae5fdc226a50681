import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from gpu.device.compiler import compile_kernels
from gpu.device.discovery import count_gpus, load_libraries, open_gpu
from gpu.errors import NoDeviceError
from gpu.progress import silent

# Kernels that this process imports are interpreted. Those for a GPU are compiled in other processes.
os.environ["TRITON_INTERPRET"] = "1"
# With a GPU the default is a dozen, which most tests have no use for.
os.environ.setdefault("CONVSERVE_WORKERS", "1")
# Shrinking a failure would run the interpreter for minutes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")


@cache
def why_no_gpu():
    try:
        count_gpus()
        load_libraries()
    except NoDeviceError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--compile-sm90", action="store_true", help="compile each kernel that was interpreted")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The `gpu` tests read the whole card's memory and time its cache, so they run one at a time."""
    return None if why_no_gpu() else 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """For this process and the servers that it starts. Set CONVSERVE_CACHE_DIR to keep kernels."""
    return Path(os.environ.setdefault("CONVSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache"))))


@pytest.fixture(scope="session")
def cuda(cache_dir):
    with open_gpu(0, cache_dir) as gpu:
        yield gpu


@pytest.fixture(scope="session")
def interpreter(pytestconfig, cache_dir):
    """The interpreter runs much that does not compile, which --compile-sm90 finds after the last test."""
    from gpu.device.interpreter import InterpreterDevice

    yield (device := InterpreterDevice())
    if pytestconfig.getoption("--compile-sm90"):
        own = [kernel for kernel in device.prepared if kernel.function.startswith(".")]
        assert compile_kernels(own, 90, cache_dir, silent)[1] == {}


@pytest.fixture(scope="session", params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
