"""Whole servers whose models share a GPU's memory and streams."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.onnx_models import Builder, reference, relative_error, save
from tests.servers import ON_INTERPRETER, convserve, error_of, outputs_of, serving, wait_for

FLAGS = ("--device", "cuda", "--precision", "fp32", "--jpeg-decoder", "cpu", "--max-batch-size", "2")
FULL_GPU = """
if "service.engine" in sys.orig_argv:
    import os
    from gpu.device import interpreter
    from gpu.errors import OutOfMemoryError

    def map_unless_full(self):
        if os.path.exists({trigger!r}):
            raise OutOfMemoryError("the GPU is full")

    interpreter._HostRange.map = map_unless_full
"""


@pytest.fixture(params=[ON_INTERPRETER, pytest.param({}, marks=pytest.mark.gpu)], ids=["interpreter", "cuda"])
def environment(request):
    return request.param


def convolution(seed, *dims):
    b = Builder(seed=seed)
    return b.model(b.conv(b.input(*dims or ("N", 8, 2, 2)), 8, 8, 1, name="y"))


def assert_right(server, name, model, x):
    assert (
        relative_error(outputs_of(server.infer(name, {"x": x}))["y"], reference(model, {"x": x})["y"]) < 1e-5
    )


def test_paged_models_on_two_streams_answer_through_a_reload_and_a_restart(environment, tmp_path):
    models = {f"net{seed}": convolution(seed) for seed in range(5)}
    for name, model in models.items():
        save(model, tmp_path / name / "1" / "model.onnx")
    paging = ("--page-weights", "--memory-limit", "20MiB", "--streams", "2", "--model-control")

    def ask(seed):
        name = random.Random(seed).choice(list(models))
        assert_right(server, name, models[name], np.random.default_rng(seed).random((1, 8, 2, 2), "float32"))

    def assert_all_answer_within_the_limit():
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(ask, range(30)))
        memory = server.http.get("/v2/models/net0/plan").json()["memory"]
        resident = [sample.value for sample in server.samples("weights_resident", device="cuda:0")]
        assert (len(resident), memory["streams"], memory["total_bytes"]) == (5, 2, 20 << 20)
        assert 0 < sum(resident) == memory["resident_bytes"] >> 21 < 5

    with serving(tmp_path, *FLAGS, *paging, **environment) as server:
        assert_all_answer_within_the_limit()
        page_ins = [sample.value for sample in server.samples("weight_page_ins_total")]
        assert page_ins == [sample.value for sample in server.samples("weight_page_in_seconds_count")]
        assert sum(page_ins) > 0
        assert server.change("load", "net1").status_code == 200
        assert_all_answer_within_the_limit()
        os.kill(server.engine_pid, signal.SIGKILL)
        wait_for(lambda: server.metric("engine_restarts_total") and server.metric("engine_up"))
        wait_for(lambda: server.status("/v2/health/ready") == 200)
        assert_all_answer_within_the_limit()


def test_a_page_in_on_a_full_gpu_asks_the_caller_to_try_again(tmp_path):
    models, trigger = {f"net{seed}": convolution(seed) for seed in range(2)}, tmp_path / "full"
    paths = [save(model, tmp_path / f"{name}.onnx") for name, model in models.items()]
    opener = Path(ON_INTERPRETER["PYTHONPATH"], "sitecustomize.py").read_text()
    (tmp_path / "sitecustomize.py").write_text(opener + FULL_GPU.format(trigger=str(trigger)))
    paging, x = ("--page-weights", "--memory-limit", "9MiB"), np.ones((1, 8, 2, 2), "float32")
    with serving(*paths, *FLAGS, *paging, PYTHONPATH=str(tmp_path)) as server:
        assert_right(server, "net0", models["net0"], x)
        trigger.touch()
        response = server.infer("net1", {"x": x})
        assert "net1 cannot be paged in: the GPU is full; try again" in error_of(response, 503)
        assert response.headers["retry-after"] == "1"
        trigger.unlink()
        assert_right(server, "net1", models["net1"], x)
        assert server.metric("requests_total", model="net1", outcome="failed") == 1
        assert server.metric("engine_restarts_total") == 0


def test_a_file_for_one_row_merges_its_callers_and_keeps_its_interface(environment, tmp_path):
    b = Builder()
    model = b.model(b.Reshape(b.conv(b.input(1, 8, 2, 2), 8, 8, 1), np.array([1, -1]), name="y"))
    inputs = np.random.default_rng(0).random((2, 1, 8, 2, 2), "float32")
    path, seen = save(model, tmp_path / "net.onnx"), []
    for flags in (("--max-batch-size", "1"), ("--max-batch-delay", "60s")):
        with serving(path, *FLAGS, *flags, **environment) as server, ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda x, server=server: assert_right(server, "net", model, x), inputs))
            batches, config = (
                server.metric("batch_size_count"),
                server.http.get("/v2/models/net/config").json(),
            )
            refusal = error_of(server.infer("net", {"x": inputs[:, 0]}), 400)
            seen.append((batches, server.http.get("/v2/models/net").json(), config, refusal))
    (alone, *interface), (merged, *same) = seen
    assert (alone, merged, interface) == (2, 1, same)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--page-weights"], "--memory-limit"), (["--host-weight-limit", "1GiB"], "--page-weights")],
)
def test_a_flag_of_paging_that_would_do_nothing_is_refused(tmp_path, flags, cause):
    result = convserve("serve", save(convolution(0), tmp_path / "net.onnx"), *flags)
    assert (result.returncode, f"{cause}; give that too" in result.stderr) == (1, True)


def test_the_prediction_has_every_stream(tmp_path):
    path = save(convolution(0), tmp_path / "net.onnx")
    one, three = (convserve("plan", path, "--for-h100", "--streams", n).stdout for n in (1, 3))
    assert "GPU memory: 9 MiB" in one
    assert "GPU memory: 17 MiB" in three
