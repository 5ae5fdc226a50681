"""System shared memory, with Triton's own client, on the CPU and on a GPU."""

import os
import signal
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.onnx_models import random_inputs, reference, relative_error, save
from tests.servers import error_of, outputs_of, serving, wait_for
from tests.service.conftest import MODELS
from tests.service.worker.test_tritonclient import both_protocols, connect, tensors_of, triton

SIZE = 1 << 16
X = random_inputs(MODELS["net"], 5)["x"]
EXPECTED = reference(MODELS["net"], {"x": X})["y"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = [save(MODELS[name], folder / f"{name}.onnx") for name in ("net", "two", "nonzero")]
    flags = ["--client-shared-memory", "--grpc-port", "0", "--workers", "2", "--max-batch-size", "2"]
    with serving(*paths, *flags, "--device", request.param) as running:
        yield running


@pytest.fixture
def region(server):
    """The bytes of "r", which starts off a page's edge in its file."""
    path = Path("/dev/shm", f"convserve-test-{uuid.uuid4()}")
    try:
        mapped = np.memmap(path, np.uint8, "w+", shape=64 + SIZE)
        with connect(server) as client:
            client.register_system_shared_memory("r", f"/{path.name}", SIZE, 64)
            yield mapped[64:]
            client.unregister_system_shared_memory()
    finally:
        path.unlink(missing_ok=True)


def infer(server, region, protocol=triton, start=0, output_start=32768, output_bytes=EXPECTED.nbytes):
    region[:] = 0
    region[start : start + X.nbytes] = X.reshape(-1).view(np.uint8)
    x, y = protocol.InferInput("x", X.shape, "FP32"), protocol.InferRequestedOutput("y")
    x.set_shared_memory("r", X.nbytes, start)
    y.set_shared_memory("r", output_bytes, output_start)
    with connect(server, protocol) as client:
        described = client.infer("net", [x], outputs=[y]).get_output("y")
    # perf_analyzer fails on parameters that have no binary_data_size.
    assert protocol is not triton or described.keys() == {"name", "datatype", "shape"}
    return np.frombuffer(bytes(region[output_start:][: EXPECTED.nbytes]), "float32").reshape(EXPECTED.shape)


@both_protocols
@pytest.mark.parametrize("skew", [0, 1], ids=["aligned", "unaligned"])
def test_inputs_are_read_and_outputs_written_in_place_and_nothing_beyond(server, region, protocol, skew):
    y = infer(server, region, protocol, skew, 32768 + skew, 1000)
    assert relative_error(y, EXPECTED) < 5e-3
    assert not region[32768 + skew + y.nbytes :].any()


@both_protocols
def test_a_request_may_mix_shared_and_sent_tensors(server, region, protocol):
    inputs = random_inputs(MODELS["two"])
    expected, (a, b) = reference(MODELS["two"], inputs), tensors_of(inputs, protocol)
    region[: inputs["a"].nbytes] = inputs["a"].reshape(-1).view(np.uint8)
    a.set_shared_memory("r", inputs["a"].nbytes)
    outputs = [protocol.InferRequestedOutput(name) for name in ("sum", "mean")]
    outputs[0].set_shared_memory("r", expected["sum"].nbytes, 4096)
    with connect(server, protocol) as client:
        mean = client.infer("two", [a, b], outputs=outputs).as_numpy("mean")
    total = region[4096:][: expected["sum"].nbytes].view("float32")
    assert max(relative_error(mean, expected["mean"]), relative_error(total, expected["sum"].ravel())) < 5e-3


def test_an_output_whose_size_depends_on_the_data_is_written_too(server, region):
    (y := triton.InferRequestedOutput("y")).set_shared_memory("r", 64)
    with connect(server) as client:
        result = client.infer("nonzero", tensors_of({"x": np.array([0, 7, 0, 7], "float32")}), outputs=[y])
    assert (result.get_output("y")["shape"], region[:8].view("int32").tolist()) == ([1, 2], [1, 3])


@pytest.mark.parametrize(
    ("options", "says"),
    [({"output_bytes": 8}, "is 200 bytes, but"), ({"output_start": SIZE - 8}, f"within the {SIZE} bytes")],
)
def test_an_output_that_does_not_fit_is_refused(server, region, options, says):
    with pytest.raises(InferenceServerException, match=says):
        infer(server, region, **options)


@both_protocols
def test_a_region_is_listed_until_it_is_unregistered(server, region, protocol):
    [status] = server.http.get("/v2/systemsharedmemory/status").json()
    assert (status["name"], status["offset"], status["byte_size"]) == ("r", 64, SIZE)
    with connect(server, protocol) as client:
        with pytest.raises(InferenceServerException, match="registered already"):
            client.register_system_shared_memory("r", status["key"], 1)
        client.unregister_system_shared_memory("r")
        client.unregister_cuda_shared_memory()
        with pytest.raises(InferenceServerException, match="no shared memory region"):
            client.get_system_shared_memory_status("r")
    with pytest.raises(InferenceServerException, match="no shared memory region"):
        infer(server, region, protocol)
    assert not any(status["key"] in Path(f"/proc/{pid}/maps").read_text() for pid in server.pids())


def test_only_a_plain_file_in_dev_shm_that_is_long_enough_is_registered(server, region, tmp_path):
    def refusal(key, nbytes=1):
        fields = {"key": key, "byte_size": nbytes}
        return error_of(server.http.post("/v2/systemsharedmemory/region/s/register", json=fields), 400)

    own, outside = Path(region.filename), tmp_path / "outside"
    outside.write_text("private")
    assert f"has {64 + SIZE}" in refusal(own.name, 2 * SIZE)
    assert "byte_size" in refusal(own.name, 0)
    assert all("must name a file" in refusal(key) for key in (f"/../..{outside}", "..", "", "a\0"))
    own.unlink()
    assert "must share a /dev/shm" in refusal(own.name)
    own.symlink_to(outside)
    assert "symbolic links" in refusal(own.name)


def test_a_restarted_engine_has_the_region_even_if_its_file_lost_its_name(server, region):
    Path(region.filename).unlink()
    os.kill(server.engine_pid, signal.SIGKILL)
    wait_for(
        lambda: server.samples("engine_restarts_total")[0].value and server.status("/v2/health/ready") == 200
    )
    assert relative_error(infer(server, region), EXPECTED) < 5e-3


def test_a_file_that_is_cut_short_fails_its_requests_and_ends_no_process(server, region):
    processes = server.pids()
    os.truncate(region.filename, 0)
    (x := triton.InferInput("x", X.shape, "FP32")).set_shared_memory("r", X.nbytes)
    with connect(server) as client, pytest.raises(InferenceServerException, match="cut short"):
        client.infer("net", [x])
    assert server.pids() == processes


def test_a_file_that_is_cut_short_while_its_request_waits_ends_no_process(tmp_path):
    flags = ["--device", "cpu", "--client-shared-memory", "--max-batch-size", "6", "--max-batch-delay", "50s"]
    x = {"name": "x", "shape": X.shape, "datatype": "FP32"}
    x["parameters"] = {"shared_memory_region": "r", "shared_memory_byte_size": X.nbytes}
    with (
        serving(save(MODELS["net"], tmp_path / "net.onnx"), *flags) as server,
        tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="convserve-test-") as file,
        ThreadPoolExecutor(1) as pool,
    ):
        processes = server.pids()
        file.truncate(X.nbytes)
        region = {"key": Path(file.name).name, "byte_size": X.nbytes}
        server.http.post("/v2/systemsharedmemory/region/r/register", json=region).raise_for_status()
        waiting = pool.submit(server.http.post, "/v2/models/net/infer", json={"inputs": [x]})
        wait_for(lambda: server.metric("queue_depth") == 1)
        file.truncate(0)
        assert relative_error(outputs_of(server.infer("net", {"x": X[:1]}))["y"], EXPECTED[:1]) < 1e-5
        assert "cut short" in error_of(waiting.result(), 400)
        assert server.pids() == processes


def test_another_sites_page_cannot_register_a_region(server):
    response = server.http.post("/v2/systemsharedmemory/unregister", headers={"Origin": "null"})
    assert "another site" in error_of(response, 403)
