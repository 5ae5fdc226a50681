"""The infer route, over a socket."""

import gzip
import json
import socket
import zlib

import numpy as np
import pytest

from tests.onnx_models import random_inputs, reference, relative_error
from tests.servers import error_of, infer_body, outputs_of
from tests.service.conftest import MODELS

INFER = "/v2/models/net/infer"
HEADER = "Inference-Header-Content-Length"
X = np.random.default_rng(0).integers(-3, 4, (2, 3, 16, 16)).astype("float32")
EXPECTED = reference(MODELS["net"], {"x": X})["y"]
BODY = json.dumps(infer_body({"x": X})).encode()


def changed(**fields):
    return {"inputs": [infer_body({"x": X})["inputs"][0] | fields]}


@pytest.mark.parametrize(
    "data", [X, X.ravel(), X.reshape(2, -1), X.astype(int)], ids=["nested", "flat", "rows", "int"]
)
def test_json_data_in_any_usual_form_gives_a_flat_answer_with_its_shape(server, data):
    response = server.http.post(INFER, json=changed(data=data.tolist()) | {"id": "a1"})
    answer = response.json()
    assert (answer["model_name"], answer["model_version"], answer["id"]) == ("net", "1", "a1")
    assert len(answer["outputs"][0]["data"]) == 20
    assert relative_error(outputs_of(response)["y"], EXPECTED) < 1e-5


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (BODY, {}),
        (BODY, {"Content-Type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + BODY, {"Content-Type": "application/json; charset=utf-8"}),
        (gzip.compress(BODY), {"Content-Encoding": "gzip"}),
        (zlib.compress(BODY), {"Content-Encoding": "deflate"}),
        (zlib.compress(BODY, wbits=-15), {"Content-Encoding": "deflate"}),
        (iter([BODY[:99], BODY[99:]]), {}),
        (BODY + b" " * 200_000, {}),
    ],
    ids=["no type", "curl", "charset", "gzip", "deflate", "bare deflate", "chunked", "large"],
)
def test_the_body_is_read_whatever_its_type_and_encoding(server, content, headers):
    assert (
        relative_error(outputs_of(server.http.post(INFER, content=content, headers=headers))["y"], EXPECTED)
        < 1e-5
    )


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (changed(data=[1, 2]), "has 1536 elements, but the data has 2"),
        (changed(name="image"), "its inputs are ['x']"),
        (changed(datatype="FP64"), "send FP32"),
        (changed(shape=[2, 768]), "send [-1, 3, 16, 16]"),
        (changed(shape=[3, 16, 16]), "with a batch axis, yours is [1, 3, 16, 16]"),
        (changed(shape=[-1, 3, 16, 16]), "inputs.0.shape.0"),
        (changed(shape=[0, 3, 16, 16], data=[]), "at least one"),
        (changed(shape=[10**15, 3, 16, 16]), "--max-body-size"),
        (changed(data=X.transpose(0, 2, 3, 1).tolist()), "nested as [2, 16, 16, 3]"),
        (changed(data=[[1], [2, 3]]), "not all of one length"),
        (changed(data=["1"] * X.size), "must be numbers"),
        (changed(data=[None] * X.size), "must be numbers"),
        (changed(data=[1e300] * X.size), "outside the range of FP32"),
        (changed(data=None), "either data or"),
        (changed() | {"outputs": [{"name": "z"}]}, "its outputs are ['y']"),
        (changed() | {"outputs": [{"name": "y", "parameters": {"classification": -3}}]}, "from 0 up"),
        (changed() | {"parameters": {"timeout": "1s"}}, "timeout must be a whole number"),
        (changed(data=None, parameters={"shared_memory_region": "a"}), "--client-shared-memory"),
        ({"inputs": changed()["inputs"] * 2}, "listed twice"),
        ({"inputs": []}, "lacks the inputs ['x']"),
        ({"instances": []}, "inputs: Field required"),
        ([1], "A request looks like"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_told_what_to_send(server, body, says):
    assert says in error_of(server.http.post(INFER, json=body), 400)


@pytest.mark.parametrize("content", [b"", b"{", b'{"inputs": NaN}', b"\xff\xfe"])
def test_a_body_that_is_not_json_is_refused(server, content):
    assert "not valid JSON" in error_of(server.http.post(INFER, content=content), 400)


@pytest.mark.parametrize(
    ("size", "payload", "length", "says"),
    [
        (X.nbytes, X.tobytes()[:-1], None, "bytes are left"),
        (X.nbytes, X.tobytes() + b"!", None, "belong to no input"),
        (4, b"1234", None, f"is {X.nbytes} bytes, but 4 were sent"),
        (-4, b"1234", None, "binary_data_size is -4"),
        ("4", b"1234", None, "binary_data_size is '4'"),
        (4, b"1234", "99999", "the whole body has"),
        (4, b"1234", "-1", "must be the number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_binary_sizes_must_add_up(server, size, payload, length, says):
    header = json.dumps(changed(data=None, parameters={"binary_data_size": size})).encode()
    response = server.http.post(INFER, content=header + payload, headers={HEADER: length or str(len(header))})
    assert says in error_of(response, 400)


def test_a_body_of_bare_tensor_bytes_gets_a_binary_answer(server):
    response = server.http.post(INFER, content=X.tobytes(), headers={HEADER: "0"})
    y = np.frombuffer(response.content[int(response.headers[HEADER]) :], "float32")
    assert relative_error(y.reshape(2, 10), EXPECTED) < 1e-5


def post_values(server, model, datatype, data):
    tensor = {"name": "x", "shape": [1, 2], "datatype": datatype, "data": data}
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]})


def test_fp16_travels_as_json_numbers(server):
    assert outputs_of(post_values(server, "half", "FP16", [0.5, 3]))["y"].tolist() == [[0.5, 3]]
    assert "outside the range of FP16" in error_of(post_values(server, "half", "FP16", [1e6, 0]), 400)


def test_integers_are_never_wrapped_or_cut(server):
    assert outputs_of(post_values(server, "bytes", "UINT8", [255, 2.0]))["y"].tolist() == [[255, 2]]
    assert "range of UINT8" in error_of(post_values(server, "bytes", "UINT8", [256, 0]), 400)
    assert "range of UINT8" in error_of(post_values(server, "bytes", "UINT8", [-1.0, 0]), 400)
    assert "whole numbers" in error_of(post_values(server, "bytes", "UINT8", [1.5, 0]), 400)


def test_an_infinite_output_is_not_written_as_json(server):
    x = np.full((2, 4), 3e38, "float32")
    assert "binary_data" in error_of(server.infer("centred", {"x": x}), 400)


def test_only_the_outputs_asked_for_come_back(server):
    inputs = random_inputs(MODELS["two"], 19)
    outputs = outputs_of(server.infer("two", inputs, outputs=[{"name": "mean"}]))
    assert list(outputs) == ["mean"]
    assert relative_error(outputs["mean"], reference(MODELS["two"], inputs)["mean"]) < 1e-5


def test_inputs_must_agree_on_their_rows(server):
    inputs = {"a": random_inputs(MODELS["two"], 1)["a"], "b": random_inputs(MODELS["two"], 2)["b"]}
    assert "same number of rows" in error_of(server.infer("two", inputs), 400)


def test_a_fixed_batch_is_served_at_that_size(server):
    assert relative_error(outputs_of(server.infer("fixed", {"x": X}))["y"], EXPECTED) < 1e-5
    assert "send [2, 3, 16, 16]" in error_of(server.infer("fixed", {"x": X[:1]}), 400)


def test_a_size_that_the_model_cannot_take_is_the_callers_error_alone(server):
    assert "cannot take x [1, 1, 5, 5]" in error_of(
        server.infer("skips", {"x": np.ones((1, 1, 5, 5), "f")}), 400
    )
    assert (outputs_of(server.infer("skips", {"x": np.ones((1, 1, 4, 6), "f")}))["y"] == 2).all()


@pytest.mark.parametrize(("x", "y"), [([0, 7, 0, 7], [[1, 3]]), ([0], [[]])])
def test_an_outputs_size_may_depend_on_the_data(server, x, y):
    assert outputs_of(server.infer("nonzero", {"x": np.array(x, "float32")}))["y"].tolist() == y


@pytest.mark.parametrize(
    ("content", "headers"),
    [(iter([b" " * (1 << 20)] * 17), {}), (gzip.compress(b" " * (17 << 20)), {"Content-Encoding": "gzip"})],
    ids=["chunked", "compressed"],
)
def test_a_body_over_the_limit_is_told_the_limit(server, content, headers):
    assert "16 MiB" in error_of(server.http.post(INFER, content=content, headers=headers), 413)


def test_a_declared_length_over_the_limit_is_refused_before_the_body_comes(server):
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.sendall(f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: {10**12}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_broken_or_unknown_encoding_is_named(server):
    cut = gzip.compress(BODY)[:-20]
    assert "cut off" in error_of(
        server.http.post(INFER, content=cut, headers={"Content-Encoding": "gzip"}), 400
    )
    assert "gzip" in error_of(server.http.post(INFER, content=BODY, headers={"Content-Encoding": "br"}), 415)
