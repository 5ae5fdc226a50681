"""Repositories written for Triton, as its clients see them."""

import json

import numpy as np
import pytest
from onnx import helper, numpy_helper
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests import photos
from tests.onnx_models import Builder, reference, save
from tests.servers import error_of, outputs_of, serving
from tests.service.conftest import echo
from tests.service.worker.test_tritonclient import (
    as_json,
    both_protocols,
    connect,
    triton,
    triton_grpc,
    triton_infer,
)


def densenet():
    """Has the tensors of the model in Triton's quick start: [1, 3, 224, 224] to [1, 1000, 1, 1]."""
    b = Builder()
    x = b.input(1, 3, 224, 224, name="data_0")
    x = b.AveragePool(x, kernel_shape=[8, 8], strides=[8, 8])
    x = b.Concat(x, b.Relu(b.conv(x, 3, 13)), axis=1)
    return b.model(b.conv(b.GlobalAveragePool(x), 16, 1000, 1, name="fc6_1"))


def two_heads():
    b = Builder()
    x = b.input("N", 3)
    return b.model(b.Identity(x, name="colour"), b.Neg(x, name="animal"))


def with_gain():
    """Multiplies by "gain", an input that has 2 as its initializer."""
    b = Builder()
    model = b.model(b.Mul(b.input("N", 2), "gain", name="y"))
    model.graph.input.append(helper.make_tensor_value_info("gain", 1, [1]))
    model.graph.initializer.append(numpy_helper.from_array(np.array([2], "float32"), "gain"))
    return model


DENSENET, LABELS = densenet(), [f"CLASS {index}" for index in range(1000)]
QUICK_START = """
platform: "onnxruntime_onnx"
max_batch_size : %d
input [ { name: "data_0" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, 224, 224 ] %s } ]
output [ {
  name: "fc6_1" data_type: TYPE_FP32 dims: [ 1000 ] reshape { shape: %s }
  label_filename: "densenet_labels.txt"
} ]
"""
SCALARS = """
input { name: "x" dims: [1] reshape { shape: [] } }
output { name: "y" dims: [1] reshape { shape: [] } }
"""
METADATA = "{'names': {0: 'person'}, 'imgsz': [640, 640]}"
THREE = echo("float32", "N", 3)
# Each model, its config.pbtxt, and its other files.
REPOSITORY = {
    "densenet_onnx": (
        DENSENET,
        QUICK_START % (0, "reshape { shape: [ 1, 3, 224, 224 ] }", [1, 1000, 1, 1]),
        {"densenet_labels.txt": "\n".join(LABELS)},
    ),
    "densenet_batched": (
        DENSENET,
        QUICK_START % (1, "", [1000, 1, 1]),
        {"densenet_labels.txt": "\r\n".join(LABELS)},
    ),
    "scalar": (
        echo("float32"),
        SCALARS,
        {},
    ),
    "bare_scalar": (echo("float32"), "", {}),
    "scalar_rows": (
        echo("float32", "N"),
        f"max_batch_size: 4 {SCALARS}",
        {},
    ),
    "unbatched": (
        THREE,
        'max_batch_size: 0 input { name: "x" dims: [-1, 3] } output { name: "y" dims: [-1, 3] }',
        {},
    ),
    "described": (THREE, f'parameters {{ key: "metadata" value {{ string_value: "{METADATA}" }} }}', {}),
    "heads": (
        two_heads(),
        'output [{ name: "colour" label_filename: "c.txt" }, { name: "animal" label_filename: "a.txt" }]',
        {"c.txt": "red\ngreen\nblue\n", "a.txt": "cat\ndog\n"},
    ),
    "numbered": (THREE, "", {"config.json": json.dumps({"id2label": {"1": "one", "2": "two"}})}),
    "gain": (
        with_gain(),
        'input [{ name: "x" dims: [-1, 2] }, { name: "gain" dims: [1] optional: true }]',
        {},
    ),
    "audio": (echo("float32", "N", "T"), "", {}),
    "stale": (THREE, 'input { name: "x" data_type: TYPE_FP16 dims: [7] }', {}),
    "stateful": (THREE, "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 5 }", {}),
    "python": (THREE, 'backend: "python"', {}),
}
X = {"x": np.array([[1, 3, 2]], "float32")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name, (model, config, files) in REPOSITORY.items():
        save(model, folder / name / "1" / "model.onnx")
        for file, text in {"config.pbtxt": config, **files}.items():
            (folder / name / file).write_text(text)
    save(THREE, folder / "zero" / "0" / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--device", "cpu", "--grpc-port", "0", "--model-control") as running:
        yield running


def described(server, model, protocol):
    """The model's metadata and its configuration."""
    with connect(server, protocol) as client:
        metadata = client.get_model_metadata(model, **as_json(protocol))
        config = client.get_model_config(model, **as_json(protocol))
    return metadata, config.get("config", config)


def shapes(tensors):
    return [list(map(int, tensor["shape"])) for tensor in tensors]


def classes(server, model, inputs, protocol, **counts):
    outputs = [protocol.InferRequestedOutput(name, class_count=count) for name, count in counts.items()]
    result = triton_infer(server, model, inputs, protocol, outputs=outputs)
    return [result.as_numpy(name).astype(str).tolist() for name in counts]


def index(server, name):
    listed = server.http.post("/v2/repository/index").json()
    return {entry["version"]: (entry["state"], entry["reason"]) for entry in listed if entry["name"] == name}


@both_protocols
@pytest.mark.parametrize("model", ["densenet_onnx", "densenet_batched"])
def test_the_quick_starts_image_client_classifies_a_photo(server, protocol, model):
    """As in image_client.py, all that the client knows of the model comes from the server."""
    metadata, config = described(server, model, protocol)
    [x], [y], is_batched = metadata["inputs"], metadata["outputs"], config.get("max_batch_size", 0) > 0
    assert (config["input"][0]["format"], x["datatype"], y["datatype"]) == ("FORMAT_NCHW", "FP32", "FP32")
    [_, height, width], [count] = (shape[is_batched:] for shape in shapes([x, y]))
    pixels = np.asarray(Image.open(photos.CAT).resize((width, height), Image.BILINEAR), "float32")
    tensor = (pixels / 127.5 - 1).transpose(2, 0, 1)
    sent = {x["name"]: tensor[None] if is_batched else tensor}
    [listed] = classes(server, model, sent, protocol, **{y["name"]: 3})
    scores, indices, labels = zip(
        *(each.split(":") for each in (listed[0] if is_batched else listed)), strict=True
    )
    expected = reference(DENSENET, {"data_0": tensor[None]})["fc6_1"].reshape(count)
    best = np.argsort(-expected)[:3].tolist()
    assert (list(map(int, indices)), list(labels)) == (best, [LABELS[each] for each in best])
    assert list(map(float, scores)) == pytest.approx(expected[best], abs=1e-5)


@both_protocols
def test_a_request_is_answered_in_the_configured_shapes_or_the_files_as_it_was_sent(server, protocol):
    metadata, config = described(server, "densenet_onnx", protocol)
    assert shapes([*metadata["inputs"], *metadata["outputs"]]) == [[3, 224, 224], [1000]]
    assert shapes([config["input"][0]["reshape"], config["output"][0]["reshape"]]) == [
        [1, 3, 224, 224],
        [1, 1000, 1, 1],
    ]
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    expected = reference(DENSENET, {"data_0": x})["fc6_1"]
    for sent, answered in [(x, expected), (x[0], expected.ravel())]:
        y = triton_infer(server, "densenet_onnx", {"data_0": sent}, protocol).as_numpy("fc6_1")
        np.testing.assert_allclose(y, answered, atol=1e-5, strict=True)
    with pytest.raises(InferenceServerException, match=r"send \[1, 3, 224, 224\] or \[3, 224, 224\]"):
        triton_infer(server, "densenet_onnx", {"data_0": x[0, 0]}, protocol)


@pytest.mark.parametrize(
    ("model", "sent", "answered"),
    [
        ("scalar", [2], [2]),
        ("scalar", 2, 2),
        ("bare_scalar", [2], 2),
        ("scalar_rows", [[2], [3]], [[2], [3]]),
        ("scalar_rows", [2, 3], [2, 3]),
    ],
)
def test_a_scalar_may_be_a_tensor_of_one_element(server, model, sent, answered):
    assert outputs_of(server.infer(model, {"x": np.array(sent, "float32")}))["y"].tolist() == answered


@both_protocols
def test_with_no_batch_size_the_dims_are_whole_and_so_is_the_classification(server, protocol):
    _, config = described(server, "unbatched", protocol)
    assert (config.get("max_batch_size", 0), list(map(int, config["input"][0]["dims"]))) == (0, [-1, 3])
    x = {"x": np.array([[1, 2, 3], [6, 5, 4]], "float32")}
    assert classes(server, "unbatched", x, protocol, y=2) == [["6.000000:3", "5.000000:4"]]


@both_protocols
def test_parameters_come_back_from_the_configuration(server, protocol):
    assert described(server, "described", protocol)[1]["parameters"] == {
        "metadata": {"string_value": METADATA}
    }


@both_protocols
def test_each_output_has_its_own_labels_and_a_short_file_leaves_the_rest_unnamed(server, protocol):
    assert classes(server, "heads", X, protocol, colour=1, animal=3) == [
        [["3.000000:1:green"]],
        [["-1.000000:0:cat", "-2.000000:2", "-3.000000:1:dog"]],
    ]


def test_labels_in_a_config_json_keep_their_numbers(server):
    assert classes(server, "numbered", X, triton, y=3) == [
        [["3.000000:1:one", "2.000000:2:two", "1.000000:0"]]
    ]


@both_protocols
def test_an_optional_input_overrides_its_initializer(server, protocol):
    x, gain = {"x": np.array([[1, 2], [3, 4]], "float32")}, {"gain": np.array([10], "float32")}
    assert triton_infer(server, "gain", x | gain, protocol).as_numpy("y").tolist() == [[10, 20], [30, 40]]
    assert triton_infer(server, "gain", x, protocol).as_numpy("y").tolist() == [[2, 4], [6, 8]]
    inputs = described(server, "gain", protocol)[1]["input"]
    assert {each["name"]: each.get("optional", False) for each in inputs} == {"x": False, "gain": True}


def test_raw_bytes_for_rows_of_any_length_are_one_row(server):
    data, header = np.arange(5, dtype="float32").tobytes(), "Inference-Header-Content-Length"
    response = server.http.post("/v2/models/audio/infer", content=data, headers={header: "0"})
    json_bytes = int(response.headers[header])
    assert json.loads(response.content[:json_bytes])["outputs"][0]["shape"] == [1, 5]
    assert response.content[json_bytes:] == data


def test_a_config_that_contradicts_its_file_is_logged_and_the_file_counts(server):
    assert outputs_of(server.infer("stale", X))["y"].tolist() == [[1, 3, 2]]
    assert "'x' is TYPE_FP32, not TYPE_FP16" in server.log
    assert "'x' has the shape [-1, 3], not [7]" in server.log


@pytest.mark.parametrize(
    ("model", "says"), [("stateful", "sequence_batching"), ("python", "Triton's python")]
)
def test_a_model_that_would_answer_wrongly_is_not_ready_and_says_why(server, model, says):
    with connect(server, triton_grpc) as client:
        assert (client.is_server_ready(), client.is_model_ready(model)) == (True, False)
    [(state, reason)] = index(server, model).values()
    assert (state, says in reason) == ("UNAVAILABLE", True)
    assert says in error_of(server.infer(model, X), 404)
    assert says in error_of(server.change("load", model), 400)


def test_version_zero_is_served(server):
    assert server.infer("zero", X).json()["model_version"] == "0"
    assert outputs_of(server.infer("zero/versions/0", X))["y"].tolist() == [[1, 3, 2]]


def test_a_versions_failure_is_shown_on_that_version_alone(server, folder):
    save(THREE, folder / "growing" / "1" / "model.onnx")
    assert server.change("load", "growing").status_code == 200
    save(THREE, folder / "growing" / "2" / "model.onnx").write_text("not a model")
    assert server.change("load", "growing").status_code == 400
    found = index(server, "growing")
    assert (found["1"], found["2"][0], "2/model.onnx" in found["2"][1]) == (
        ("READY", ""),
        "UNAVAILABLE",
        True,
    )


@both_protocols
def test_a_priority_and_a_sequence_change_no_answer_and_are_logged_once(server, protocol):
    for _ in range(2):
        result = triton_infer(server, "described", X, protocol, priority=1, sequence_id=7)
        assert result.as_numpy("y").tolist() == [[1, 3, 2]]
    assert [server.log.count(f"parameter {name}, which") for name in ("priority", "sequence_id")] == [1, 1]


@pytest.mark.parametrize("method", ["get_trace_settings", "get_log_settings"])
@both_protocols
def test_an_extension_that_is_not_supported_is_an_error(server, protocol, method):
    with connect(server, protocol) as client, pytest.raises(InferenceServerException, match=r"404|UNIMPL"):
        getattr(client, method)()
