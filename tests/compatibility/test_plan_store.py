"""A plan store that release 0.1.0 wrote on an H100, with `convserve tune` and the FLAGS below."""

import json
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from gpu.errors import UserError
from gpu.load.options import Options
from gpu.progress import silent
from service.config.settings import Settings
from service.engine import loading
from service.ipc.view import ModelKey
from service.models.source import resolve_models
from tests.devices import loaded
from tests.onnx_models import bottlenecks, random_inputs, reference, relative_error, residual_network, save
from tests.servers import outputs_of, serving

STORE = Path(__file__).parents[1] / "samples" / "release-0.1.0" / "plans"
GPU = "NVIDIA H100 80GB HBM3"
FLAGS = ("--precision", "fp16", "--max-batch-size", "1", "--plan-store", STORE)
FROZEN = {"planner": "tuned", "store": STORE, "frozen": True, "replays": 1}


@pytest.fixture
def h100(interpreter, monkeypatch):
    """The interpreter under that GPU's name. It has no cuDNN, so every record is outdated."""
    monkeypatch.setattr(interpreter, "description", GPU)
    return interpreter


def test_a_frozen_load_keeps_the_old_winners_and_none_of_their_times(h100):
    [winners] = [json.loads(path.read_text())["value"] for path in STORE.glob("winners-*")]
    inputs = random_inputs(model := bottlenecks(), 1)
    with loaded(h100, model, [1], "fp16", **FROZEN) as (instance, plan):
        actual = instance.program_for(1).infer(inputs)["y"]
    choices = [step.choice for step in plan.programs[0].steps]
    assert {name for name in winners if not name.startswith("eng")} <= {each.algorithm for each in choices}
    assert (plan.tuning_outdated, {each.time_us for each in choices}) == (True, {None})
    assert relative_error(actual, reference(model, inputs)["y"]) < 1e-2


@pytest.mark.parametrize(
    ("model", "batch", "precision"),
    [(residual_network(), 1, "fp16"), (bottlenecks(), 2, "fp16"), (bottlenecks(), 1, "tf32")],
    ids=["model", "batch", "precision"],
)
def test_what_it_never_tuned_is_refused(h100, model, batch, precision):
    with pytest.raises(UserError, match="frozen"), loaded(h100, model, [batch], precision, **FROZEN):
        pass


def test_a_file_for_one_row_that_it_tuned_is_still_served_unmerged(h100, monkeypatch, tmp_path, caplog):
    (model := bottlenecks()).graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    settings = Settings(device="cuda", precision="fp16", planner="tuned", plan_store=STORE, frozen_plans=True)
    [source] = resolve_models([str(save(model, tmp_path / "net.onnx"))], settings)
    monkeypatch.setattr(loading, "open_device", lambda settings: nullcontext(h100))
    monkeypatch.setattr(loading, "session_options", lambda settings: Options(**FROZEN))
    with closing(loading.EngineLoader(settings)) as loader:
        [served] = loader.load({ModelKey("net", "1"): source}, silent).values()
    assert ([program.batch for program in served.info.plan.programs], served.info.mergeable) == ([1], False)
    assert "net runs each request alone" in caplog.text


@pytest.mark.gpu
def test_a_frozen_server_starts_on_it_and_its_metric_agrees_with_its_log(cuda, tmp_path):
    if cuda.description != GPU:
        pytest.skip(f"the store is of an {GPU}")
    inputs, path = random_inputs(model := bottlenecks(), 1), save(model, tmp_path / "net.onnx")
    with serving(path, *FLAGS, "--planner", "tuned", "--frozen-plans", "--device", "cuda") as server:
        actual = outputs_of(server.infer("net", inputs))["y"]
        assert server.metric("tuning_outdated", model="net") == ("`convserve tune` again" in server.log)
    assert relative_error(actual, reference(model, inputs)["y"]) < 1e-2
