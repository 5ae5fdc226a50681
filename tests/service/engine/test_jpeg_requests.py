"""JPEGs through an engine's runner and scheduler. Without a GPU, Pillow is in nvJPEG's place."""

import mmap
import threading
from contextlib import closing, nullcontext

import numpy as np
import pytest
from PIL import Image

from gpu.device.interpreter import InterpreterDevice
from gpu.kernels.precision import Precision
from gpu.plan.planner import ModelRequest
from gpu.progress import silent
from gpu.runtime.loaded_program import BatchItem
from gpu.runtime.preprocessor import MIN_BACKGROUND_IMAGES
from service.config.image import ImageSettings
from service.config.settings import Settings
from service.engine.loading import EngineLoader
from service.ipc.view import ModelKey
from service.models.source import resolve_models
from service.tasks import images, jpeg, preprocess
from tests.devices import network_of
from tests.onnx_models import Builder, reference, save
from tests.service.engine.harness import scheduled
from tests.service.tasks.test_images import encoded
from tests.service.tasks.test_jpeg import LETTERBOX, SMALL, PillowDecoder


def test_a_jpeg_and_a_tensor_share_a_batch_each_with_its_pixel_mask(tmp_path, monkeypatch):
    b = Builder()
    x, mask = b.input("N", 3, 8, 8), b.input("N", 8, 8, name="pixel_mask", dtype="int64")
    inside = b.Unsqueeze(b.Cast(mask, to=1), np.array([1]))
    model = b.model(b.Add(b.conv(x, 3, 2, 1), inside, name="y"))
    settings = Settings(
        device="cuda", max_batch_size=2, precision="fp32", models={"net": {"image": LETTERBOX}}
    )
    [source] = resolve_models([str(save(model, tmp_path / "net.onnx"))], settings)
    device = InterpreterDevice()
    device.uuid = device.description = "interpreter"
    device.jpeg_decoder = lambda stream: nullcontext(PillowDecoder())
    monkeypatch.setattr("service.engine.loading.open_device", lambda settings: nullcontext(device))
    with closing(EngineLoader(settings, request_memory=np.zeros(mmap.PAGESIZE, np.uint8))) as loader:
        [loaded] = loader.load({ModelKey("net", "1"): source}, silent).values()
        target, file = preprocess.image_input(loaded.info.signature), encoded(SMALL, "JPEG", quality=40)
        image, geometry = jpeg.for_gpu(memoryview(file), target, source.image)
        on_cpu = preprocess.to_inputs(images.decode(file), target, source.image)
        on_gpu = {"x": image, **preprocess.companions(target, geometry)}
        batch = [
            BatchItem(inputs, {"y": np.empty((1, 2, 8, 8), np.float32)}, 1) for inputs in (on_cpu, on_gpu)
        ]
        loaded.runner.launch(batch, 0).wait()
    assert on_cpu["pixel_mask"][0, :, 0].tolist() == [0, 1, 1, 1, 1, 1, 1, 0]
    assert not image.failed
    for item in batch:
        assert item.outputs["y"] == pytest.approx(reference(model, on_cpu)["y"], abs=0.01)


def test_a_finished_batch_is_answered_while_the_decoder_takes_the_next(device):
    b, rows, settings = Builder(), MIN_BACKGROUND_IMAGES, ImageSettings()
    model = b.model(b.Relu(b.conv(b.input("N", 3, 4, 4), 3, 2, 1), name="y"))
    network = network_of(model, [rows])
    target = preprocess.image_input(network.signature)
    files = [encoded(Image.new("RGB", (16, 16), (15 * n, 99, 250 - 15 * n)), "JPEG") for n in range(2 * rows)]
    may_decode = threading.Semaphore(1)

    def wrap(executor):
        launch = executor.launch

        def launch_when_allowed(*arguments):
            submit = executor.preprocessor._submit
            executor.preprocessor._submit = lambda *own: may_decode.acquire(timeout=120) and submit(*own)
            pending = launch(*arguments)
            executor.preprocessor._submit = submit
            return pending

        executor.launch = launch_when_allowed
        return executor

    request = ModelRequest("model", network, Precision.FP32)
    preprocessing = preprocess.gpu_preprocessing(network.signature, settings)
    with scheduled(device, [request], delay=60, wrap=wrap, preprocessing=preprocessing) as client:
        with device.lock:
            for file in files:
                client.send_jpeg(jpeg.for_gpu(memoryview(file), target, settings)[0])
        replies = client.replies(rows)
        may_decode.release()
        replies += client.replies(rows)
    for file, reply in zip(files, replies, strict=True):
        expected = reference(model, preprocess.to_inputs(images.decode(file), target, settings))["y"]
        assert reply.outputs["y"] == pytest.approx(expected, abs=0.03)
