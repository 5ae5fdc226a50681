"""--precision int8, --calibration, layer_precisions and `convserve check`, as a user runs them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import photos
from tests.onnx_models import bottlenecks, quantized, random_inputs, reference, relative_error, save
from tests.servers import convserve, serving

STORED = Path(__file__).parents[2] / "samples" / "calibration-2"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has net.onnx, and 7 inputs among other files in data/."""
    save(bottlenecks(), tmp_path / "net.onnx")
    (data := tmp_path / "data" / "more").mkdir(parents=True)
    shutil.copy(photos.CAT, data / "cat.PNG")
    noise = np.random.default_rng(0).standard_normal((6, 3, 20, 24))
    np.save(data.parent / "four.npy", noise[:4])
    np.save(data / "row.npy", noise[4])
    np.savez(data / "named.npz", x=noise[5:])
    (data / "notes.txt").write_text("no image")
    (data / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVSERVE_PLAN_STORE", str(tmp_path / "plans"))
    return tmp_path


def planned(*arguments, model="net.onnx"):
    result = convserve("plan", model, "--for-h100", "--max-batch-size", "2", "--json", *arguments)
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout or "null"), result.stderr


def maths(plan):
    return {step["name"]: step["math"] for step in plan["programs"][-1]["steps"] if step["op"] == "Conv"}


def test_the_ranges_are_stored_so_that_a_second_start_and_a_frozen_one_need_no_images(folder):
    first, log = planned("--precision", "int8", "--calibration", "data")
    assert (first["precision"], maths(first)["middle1"]) == ("int8", "int8")
    assert first["layer_precisions"]["classifier"] == {"precision": "fp16", "reason": "slower"}
    assert ("Calibrated net on 7 inputs" in log, "Skipping cut.jpg" in log, "notes" in log) == (
        True,
        True,
        False,
    )
    assert "Calibrated" not in planned("--precision", "int8", "--calibration", "data")[1]
    shutil.rmtree("data")
    for flags in ([], ["--frozen-plans"], ["--calibration", "data"]):
        assert planned("--precision", "int8", *flags)[0] == first


def test_a_stored_calibration_of_format_2_is_read(folder):
    plan, _ = planned("--precision", "int8", "--plan-store", STORED, "--frozen-plans")
    assert maths(plan)["middle1"] == "int8"


def test_other_inputs_another_method_or_other_weights_calibrate_again(folder):
    flags = "--precision", "int8", "--calibration", "data"
    planned(*flags)
    assert "7 inputs, by entropy" in planned(*flags, "--calibration-method", "entropy")[1]
    Path("data/four.npy").unlink()
    assert "Calibrated net on 3 inputs" in planned(*flags)[1]
    model = bottlenecks()
    model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
    save(model, folder / "net.onnx")
    assert "has no ranges for this model" in planned("--precision", "int8")[1]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ([], "needs --calibration FOLDER"),
        (["--calibration", "missing"], "missing is not a folder"),
        (["--calibration", "empty"], "it has no image, .npy or .npz file"),
        (["--calibration", "wrong"], "which 2x5 does not fit"),
        (["--calibration", "data", "--frozen-plans"], "the plans are frozen"),
    ],
)
def test_with_no_usable_inputs_it_says_so(folder, flags, says):
    for name in ("empty", "wrong"):
        (folder / name).mkdir()
    np.save("wrong/a.npy", np.zeros((2, 5)))
    plan, log = planned("--precision", "int8", *flags)
    assert (plan, says in log.splitlines()[-1]) == (None, True), log


def test_auto_is_int8_for_a_quantised_file_alone(folder):
    quantized(bottlenecks(), folder)
    plan, _ = planned(model="int8.onnx")
    assert (plan["precision"], set(maths(plan).values()), plan["programs"][0]["host_trips"]) == (
        "int8",
        {"int8"},
        0,
    )
    plan, log = planned("--calibration", "data")
    assert (plan["precision"], "does not use --calibration" in log) == ("tf32", True)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('middle1 = "fp32"', ""),
        ('midle1 = "fp32"', "did you mean 'middle1'?"),
        ('middle1 = "int8"', "needs --precision int8"),
    ],
)
def test_the_config_file_fixes_a_layers_precision(folder, line, says):
    Path("a.toml").write_text(f'precision = "fp16"\n[models.net.layer_precisions]\n{line}')
    plan, log = planned("--config", "a.toml")
    assert says in log
    if not says:
        assert (maths(plan)["middle0"], maths(plan)["middle1"]) == ("fp16", "fp32")
        assert plan["layer_precisions"] == {"middle1": {"precision": "fp32", "reason": "configured"}}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_gives_the_error_the_agreement_and_the_layers(folder, device):
    def checked(*flags):
        result = convserve("check", "net.onnx", "--data", "data", "--device", device, *flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    narrow = json.loads(checked("--precision", "int8", "--calibration", "data", "--json"))
    half = json.loads(checked("--precision", "fp16", "--json"))
    assert 0 < 4 * half["outputs"]["y"]["error"] < narrow["outputs"]["y"]["error"] < 0.1
    assert (half["samples"], half["top1_agreement"], "emulated" in half["device"]) == (7, 1, device == "cpu")
    errors = [layer["error"] for layer in narrow["layers"]]
    assert (errors, narrow["layers"][0]["math"]) == (sorted(errors, reverse=True), "int8")
    assert "The top class is the same for 100.0%" in checked("--precision", "bf16")


@pytest.mark.gpu
def test_a_calibrated_model_is_served_and_its_metrics_show_each_layer(folder):
    inputs = random_inputs(bottlenecks(), 2)
    with serving(
        "net.onnx", "--precision", "int8", "--calibration", "data", "--max-batch-size", "2"
    ) as server:
        tensor = {
            "name": "x",
            "datatype": "FP32",
            "shape": inputs["x"].shape,
            "data": inputs["x"].ravel().tolist(),
        }
        [output] = server.http.post("/v2/models/net/infer", json={"inputs": [tensor]}).json()["outputs"]
        assert (
            server.metric("layer_precision_info", layer="classifier", precision="fp16", reason="slower") == 1
        )
        assert {
            each.labels["math"]
            for each in server.samples("conv_plan_info")
            if each.labels["layer"] == "middle1"
        } == {"int8"}
    assert relative_error(np.reshape(output["data"], (2, 10)), reference(bottlenecks(), inputs)["y"]) < 0.1
