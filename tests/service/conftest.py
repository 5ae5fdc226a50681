import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx_models import Builder, residual_network, save, two_way_network
from tests.servers import serving
from tests.task_models import DETECTORS, OTHERS, write_models


def echo(dtype, *dims):
    b = Builder(dtype)
    return b.model(b.Identity(b.input(*dims), name="y"))


def centred():
    """Its rows depend on each other."""
    b = Builder()
    x = b.input("N", 4)
    return b.model(b.Sub(x, b.ReduceMean(x, axes=[0]), name="y"))


def skip_connection():
    """It takes even heights and widths only."""
    b = Builder()
    x = b.input("N", 1, "?", "?")
    small = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    return b.model(b.Add(x, b.Resize(small, "", np.array([1.0, 1, 2, 2])), name="y"))


def non_zero():
    """Its output's size depends on the data."""
    b = Builder()
    return b.model(b.Cast(b.NonZero(b.input("N")), to=TensorProto.INT32, name="y"), dtype="int32")


MODELS = {
    "net": residual_network(),
    "soft": residual_network(softmax=True),
    "fixed": residual_network(2),
    "two": two_way_network(),
    "half": echo("float16", "N", 2),
    "bytes": echo("uint8", "N", 2),
    "words": echo("object", "N"),
    "pixels": echo("float32", "N", 3, 4, 4),
    "centred": centred(),
    "skips": skip_connection(),
    "nonzero": non_zero(),
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = [save(model, folder / name / f"{name}.onnx") for name, model in MODELS.items()]
    (folder / "net" / "labels.txt").write_text("".join(f"class {index}\n" for index in range(10)))
    flags = ["--device", "cpu", "--l2-pinning", "on", "--max-batch-size", "8", "--max-body-size", "16MiB"]
    with serving(*paths, *flags, "--workers", "2", "--grpc-port", "0", "--triton-metrics") as running:
        yield running


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def task_server(request, tmp_path_factory):
    """Serves a model of each task and layout."""
    folders = write_models(tmp_path_factory.mktemp("tasks"), DETECTORS | OTHERS)
    flags = ["--device", request.param, "--precision", "fp32", "--l2-pinning", "off", "--max-batch-size", "4"]
    with serving(*folders, *flags, "--grpc-port", "0", "--max-request-images", "20") as running:
        running.device = request.param
        yield running
