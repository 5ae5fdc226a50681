from contextlib import closing, nullcontext

from gpu.device.interpreter import InterpreterDevice
from gpu.progress import silent
from service.config.settings import Settings
from service.engine.loading import EngineLoader
from service.ipc.view import ModelKey
from service.models.source import resolve_models
from tests.onnx_models import perceptron, save


def test_a_model_whose_reload_is_undone_is_the_devices_own_again(tmp_path, monkeypatch):
    device, settings = InterpreterDevice(), Settings(device="cuda", max_batch_size=1, precision="fp32")
    device.uuid = device.description = "interpreter"
    monkeypatch.setattr("service.engine.loading.open_device", lambda settings: nullcontext(device))
    sources = [
        resolve_models([str(save(perceptron((4, width)), tmp_path / str(width) / "net.onnx"))], settings)[0]
        for width in (2, 8)
    ]
    old, new = ModelKey("net", "1", 0), ModelKey("net", "1", 1)
    with closing(EngineLoader(settings)) as loader:
        [model] = loader.load({old: sources[0]}, silent).values()
        memory = loader.gpu_state().memory
        loader.load({new: sources[1]}, silent, replacing=[old])
        loader.unload([new], silent, restoring=[old])
        # These are the models that share the L2, and that a later load leaves memory for.
        assert loader._session.instances == {"net": model.runner.instance}
        assert loader.gpu_state().memory == memory
