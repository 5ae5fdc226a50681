"""A real server on a GPU, with models that take many shapes or need the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from gpu.graph.onnx_file import read_model
from tests import ocr
from tests.onnx_models import Builder, recurrent_network, reference, relative_error, save, skip_network
from tests.servers import error_of, outputs_of, serving
from tests.service.worker.test_tritonclient import triton_infer

pytestmark = pytest.mark.gpu

CONFIG = """
max_batch_size = 2
l2_pinning = "on"
[models.text]
source = "{text}"
shape = "3x48x320"
max_shapes = 8
[models.skips]
source = "skips.onnx"
sample_input = "sample.png"
[models.speech]
source = "speech.onnx"
[models.loud]
source = "loud.onnx"
precision = "fp16"
[models.flat]
source = "flat.onnx"
"""


def loud():
    b = Builder()
    return b.model(b.Conv(b.input("N", 8, 2, 2), 1e6 * b.normal(8, 8, 1, 1), name="y"))


def flat():
    """Batch 1 is baked into it, so that all its rows come out as one."""
    b = Builder()
    return b.model(b.Reshape(b.conv(b.input("N", 3, 4, 4), 3, 8), np.array([1, -1]), name="y"))


MODELS = {"skips": skip_network(), "speech": recurrent_network(), "loud": loud(), "flat": flat()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, model in MODELS.items():
        save(model, folder / f"{name}.onnx")
    Image.effect_noise((12, 8), 50).save(folder / "sample.png")
    (folder / "config.toml").write_text(CONFIG.format(text=ocr.fetch("recogniser")))
    with serving("--config", folder / "config.toml", "--device", "cuda") as running:
        yield running


def assert_answers(server, name, *shape):
    inputs = {"x": np.random.default_rng(0).standard_normal(shape, "float32")}
    assert (
        relative_error(outputs_of(server.infer(name, inputs))["y"], reference(MODELS[name], inputs)["y"])
        < 5e-3
    )


def test_35_widths_are_read_within_a_bounded_cache_while_other_callers_are_served(server):
    model, widths = read_model(ocr.fetch("recogniser")), range(96, 96 + 35 * 16, 16)

    def read_all():
        for inputs in (ocr.rendered(48, width) for width in widths):
            [(name, expected)] = reference(model, inputs).items()
            actual = triton_infer(server, "text", inputs).as_numpy(name)
            assert ocr.decode(model, actual[0]).startswith("Quick")
            assert relative_error(actual, expected) < 2e-2

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_all)
        while not reading.done():
            assert_answers(server, "skips", 1, 3, 8, 12)
        reading.result()
    programs = server.http.get("/v2/models/text/plan").json()["programs"]
    assert [program["shape"] for program in programs[:3]] == ["1x3x48x320", "2x3x48x320", "1x3x48x528"]
    assert [program["planned_at_load"] for program in programs] == [True] * 2 + [False] * 8
    assert server.metric("cached_shapes", model="text") == 8
    assert server.metric("shape_plan_seconds_count", model="text") == 34
    assert server.metric("shape_evictions_total", model="text") == 26
    layers = server.samples("conv_plan_info", model="text")
    assert {sample.labels["shape"] for sample in layers} == {"1x3x48x320", "2x3x48x320"}
    assert sum(sample.value for sample in server.samples("late_conv_plans_total", model="text")) == 17 * len(
        layers
    )


def test_a_size_that_the_model_cannot_take_gets_400_and_the_server_goes_on(server):
    assert "Concat" in error_of(server.infer("skips", {"x": np.ones((1, 3, 5, 4), "float32")}), 400)
    for _ in range(2):
        assert_answers(server, "skips", 5, 3, 6, 4)
    assert server.metric("engine_restarts_total") == 0


def test_the_check_ran_on_the_configured_image(server):
    plan = server.http.get("/v2/models/skips/plan").json()
    [check] = plan["precision_checks"]
    assert (plan["programs"][0]["shape"], check["on_sample"]) == ("1x3x8x12", True)
    assert 0 < server.metric("precision_error", model="skips", precision="tf32") == check["error"] < 5e-3


def test_a_host_node_is_named_and_its_model_stays_on_the_gpu(server):
    assert_answers(server, "speech", 2, 4, 11)
    assert server.metric("host_node_info", model="speech", node="lstm", op="LSTM") == 1
    assert server.metric("model_info", model="speech", reason="gpu") == 1


def test_a_fallback_from_fp16_shows_and_so_does_an_overflow(server):
    assert server.metric("precision_fallback", model="loud") == 1
    assert server.metric("model_info", model="loud", precision="tf32") == 1
    assert_answers(server, "loud", 1, 8, 2, 2)
    triton_infer(server, "loud", {"x": np.full((1, 8, 2, 2), 1e38, "float32")})
    assert server.metric("non_finite_outputs_total", model="loud") == 1


def test_a_model_whose_rows_cannot_be_merged_runs_at_its_exact_batch(server):
    assert_answers(server, "flat", 3, 3, 4, 4)
    programs = server.http.get("/v2/models/flat/plan").json()["programs"]
    assert [program["shape"] for program in programs] == ["1x3x4x4", "3x3x4x4"]
