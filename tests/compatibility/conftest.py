import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.compatibility.command import run_main
from tests.compatibility.released import SAMPLES
from tests.onnx_models import Builder, residual_network, save
from tests.servers import serving


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    """Runs `convserve` commands in one child process, since a process for each would take a minute."""
    cache = {"XDG_CACHE_HOME": tmp_path_factory.mktemp("cache")}
    with ProcessPoolExecutor(1, get_context("spawn")) as child:

        def run(*arguments, **variables):
            texts = {name: str(value) for name, value in (cache | variables).items()}
            return child.submit(run_main, list(map(str, arguments)), texts).result(600)

        yield run


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A CPU server on the sample config file's two models and a repository, with every optional route on."""
    folder = tmp_path_factory.mktemp("release")
    config = shutil.copy(SAMPLES / "config-v1.toml", folder)
    save(residual_network(size="S", classes=3), folder / "models/parts.onnx")
    b = Builder()
    save(b.model(b.conv(b.input("N", 3, 4, 4), 3, 2, name="y")), folder / "repository/segmenter/1/model.onnx")
    save(residual_network(), folder / "repository/spare/1/model.onnx")
    # The config file names a model on the hub. A small one takes its place in an offline cache.
    cached, commit = folder / "hub/models--microsoft--resnet-50", "0" * 40
    save(residual_network(), cached / "snapshots" / commit / "model.onnx")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with serving(
        *("resnet", "parts", folder / "repository", "--config", config, "--device", "cpu"),
        *("--grpc-port", 0, "--model-control", "--client-shared-memory", "--triton-metrics"),
        HF_HUB_CACHE=str(folder / "hub"),
        HF_HUB_OFFLINE="1",
    ) as running:
        yield running
