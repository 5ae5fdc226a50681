"""JPEGs, two engines and a fault, in a real server on a GPU."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from service.config.image import ImageSettings
from service.tasks import images, preprocess
from tests.onnx_models import Builder, random_inputs, reference, relative_error, residual_network, save
from tests.servers import error_of, outputs_of, serving, wait_for
from tests.service.tasks.test_jpeg import CAT, LEFT_TO_PILLOW, MAX_DIFFERENCE, WHOLE, turned
from tests.service.worker.test_tritonclient import call_concurrently

pytestmark = pytest.mark.gpu

MODEL = residual_network()
FLAGS = ("--max-batch-size", "4", "--workers", "3")


def test_jpegs_share_batches_with_other_images_and_a_damaged_one_fails_alone(tmp_path):
    b = Builder()
    path = save(b.model(b.Relu(b.input("N", 3, 32, 32), name="y")), tmp_path / "pixels.onnx")
    target = preprocess.ImageInput("x", "float32", 1, 3, (32, 32), channels_last=False)
    quick = [turned(CAT.rotate(9 * n).resize((200 + n, 150)), 1 + n % 8) for n in range(40)]
    slow = [LEFT_TO_PILLOW[kind] for kind in ("progressive", "CMYK", "RGB-coded", "tiny", "PNG")]
    short = WHOLE[:-3000] + WHOLE[-2:]
    files = [*quick, *slow * 4, short, LEFT_TO_PILLOW["cut off"]] * 3
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    flags = ["--device", "cuda", "--max-batch-delay", "5ms", "--triton-metrics"]
    with serving(path, *FLAGS, *flags) as server, ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda data: server.http.post("/v2/models/pixels/image", content=data), files)
        for data, answer in zip(files, answers, strict=True):
            if data is LEFT_TO_PILLOW["cut off"]:
                assert "cut off" in error_of(answer, 400)
                continue
            expected = preprocess.to_tensor(images.decode(data), target, ImageSettings())
            assert 255 * np.abs(outputs_of(answer)["y"] - expected).max() <= MAX_DIFFERENCE
        assert [server.metric("pictures_total", decoder=decoder) for decoder in ("gpu", "cpu")] == [120, 63]
        assert server.metric("batch_size_count") < 183
        assert 'nv_gpu_memory_used_bytes{gpu_uuid="GPU-' in server.http.get("/metrics").text


def test_two_engines_on_one_card_answer_alike_and_one_covers_for_the_other(tmp_path):
    inputs = [random_inputs(MODEL, 1 + caller % 5, caller) for caller in range(24)]

    def assert_all_right():
        for sent, results in zip(inputs, call_concurrently(server, "net", inputs, 5), strict=True):
            expected = reference(MODEL, sent)["y"]
            assert all(relative_error(result.as_numpy("y"), expected) < 5e-3 for result in results)

    def engines_up():
        return sum(sample.value for sample in server.samples("engine_up"))

    with serving(save(MODEL, tmp_path / "net.onnx"), *FLAGS, "--device", "cuda:0,0") as server:
        assert {sample.labels["device"] for sample in server.samples("model_info")} == {"cuda:0", "cuda:0.1"}
        assert server.http.get("/v2/models/net/plan?device=cuda:0.1").json()["programs"]
        assert_all_right()
        for pid in server.pids("engine"):
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: engines_up() == 1)
            assert_all_right()
            wait_for(lambda: engines_up() == 2)
        assert server.metric("requests_total", outcome="ok") == 3 * 24 * 5


# Imported by every process of the server. While the file is there, the engine's next batch writes to
# memory that is not mapped, which no later call in that process recovers from.
SABOTAGE = """
import os, sys
if "service.engine" in sys.orig_argv:
    from gpu.runtime.executor import Executor
    launch = Executor.launch

    def faulty(self, loaded, *rest):
        if os.path.exists({trigger!r}):
            os.remove({trigger!r})
            from gpu.kernels import resample
            preprocessing = resample.Preprocessing("float32", 3, False, False, "bilinear", (1,), (0,))
            wild = dict.fromkeys(("pixels", "table", "y"), 4096)
            loaded.context.stream.bind_launch(resample.launch(preprocessing, 1, (8, 8)), wild)()
        return launch(self, loaded, *rest)

    Executor.launch = faulty
"""


def test_a_permanent_cuda_error_fails_its_caller_and_the_server_recovers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(trigger=str(tmp_path / "trigger")))
    inputs, search_path = random_inputs(MODEL), os.pathsep.join([str(tmp_path), os.getenv("PYTHONPATH", "")])
    with serving(
        save(MODEL, tmp_path / "net.onnx"), *FLAGS, "--device", "cuda", PYTHONPATH=search_path
    ) as server:
        before = outputs_of(server.infer("net", inputs))["y"]
        (tmp_path / "trigger").touch()
        assert "engine" in error_of(server.infer("net", inputs), 503)
        assert server.status("/v2/health/ready") == 503
        wait_for(lambda: server.status("/v2/health/ready") == 200)
        np.testing.assert_array_equal(outputs_of(server.infer("net", inputs))["y"], before)
        assert "ILLEGAL_ADDRESS" in server.log
