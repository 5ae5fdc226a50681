"""Triton's own client, unmodified."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.onnx_models import random_inputs, reference, relative_error
from tests.service.conftest import MODELS

both_protocols = pytest.mark.parametrize("protocol", [triton, triton_grpc], ids=["http", "grpc"])


def connect(server, protocol=triton, **options):
    address = f"127.0.0.1:{server.port}" if protocol is triton else server.grpc_address
    return closing(protocol.InferenceServerClient(address, **options))


def as_json(protocol):
    return {} if protocol is triton else {"as_json": True}


def tensors_of(inputs, protocol=triton):
    return [
        protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in inputs.items()
    ]


def triton_infer(server, model, inputs, protocol=triton, **options):
    with connect(server, protocol) as client:
        return client.infer(model, tensors_of(inputs, protocol), **options)


def call_concurrently(server, model, inputs, repeats):
    """One thread and connection for each input. Returns each one's results."""
    together = Barrier(len(inputs))

    def call(caller):
        with connect(server) as client:
            together.wait()
            return [
                client.infer(model, tensors_of(inputs[caller]), request_id=str(caller))
                for _ in range(repeats)
            ]

    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(call, range(len(inputs))))


def test_health_and_metadata(server):
    with connect(server) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("net", "1")
        assert not client.is_model_ready("absent")
        extensions = client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("net")
    assert extensions == ["binary_tensor_data", "classification", "model_configuration", "statistics"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3, 16, 16]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 10]}]


def test_64_concurrent_callers_get_their_own_answers(server):
    inputs = [random_inputs(MODELS["two"], 1 + caller % 11, caller) for caller in range(64)]
    for caller, results in enumerate(call_concurrently(server, "two", inputs, repeats=3)):
        expected = reference(MODELS["two"], inputs[caller])
        for result in results:
            assert result.get_response()["id"] == str(caller)
            assert all(relative_error(result.as_numpy(name), expected[name]) < 1e-5 for name in expected)


def test_rows_that_depend_on_each_other_are_neither_merged_nor_split(server):
    inputs = [random_inputs(MODELS["centred"], 2 + caller, caller) for caller in range(16)]
    for sent, results in zip(inputs, call_concurrently(server, "centred", inputs, repeats=3), strict=True):
        assert all(
            relative_error(result.as_numpy("y"), sent["x"] - sent["x"].mean(0)) < 1e-5 for result in results
        )


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compressed_requests_with_binary_and_json_outputs(server, compression):
    inputs = random_inputs(MODELS["two"])
    outputs = [triton.InferRequestedOutput("mean", binary_data=False), triton.InferRequestedOutput("sum")]
    result = triton_infer(
        server,
        "two",
        inputs,
        outputs=outputs,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert "data" in result.get_output("mean")
    for name, expected in reference(MODELS["two"], inputs).items():
        assert relative_error(result.as_numpy(name), expected) < 1e-5


@both_protocols
def test_binary_keeps_the_bits_of_nan_and_infinity(server, protocol):
    x = np.array([[0x7E01, 0xFC00]], np.uint16).view(np.float16)
    assert triton_infer(server, "half", {"x": x}, protocol).as_numpy("y").tobytes() == x.tobytes()


@both_protocols
def test_strings_come_back(server, protocol):
    x = np.array([b"", "größe".encode()], object)
    assert triton_infer(server, "words", {"x": x}, protocol).as_numpy("y").tolist() == x.tolist()


@both_protocols
def test_an_error_reaches_the_caller_in_words(server, protocol):
    with pytest.raises(InferenceServerException, match="send FP32"):
        triton_infer(server, "net", {"x": np.zeros((1, 3, 16, 16))}, protocol)


@both_protocols
@pytest.mark.parametrize(("model", "rows", "dims"), [("net", 8, [3, 16, 16]), ("fixed", 0, [2, 3, 16, 16])])
def test_the_config_leaves_out_the_batch_axis_only_where_requests_are_merged(
    server, protocol, model, rows, dims
):
    with connect(server, protocol) as client:
        config = client.get_model_config(model, **as_json(protocol))
    [x] = (config := config.get("config", config))["input"]
    assert (config.get("max_batch_size", 0), "dynamic_batching" in config) == (rows, rows > 0)
    assert (x["name"], x["data_type"], list(map(int, x["dims"]))) == ("x", "TYPE_FP32", dims)


@both_protocols
def test_statistics_count_requests_rows_and_batches(server, protocol):
    def counts():
        with connect(server, protocol) as client:
            assert len(client.get_inference_statistics(**as_json(protocol))["model_stats"]) == len(MODELS)
            [stats] = client.get_inference_statistics("soft", "1", **as_json(protocol))["model_stats"]
        parts = [stats["inference_stats"][part].get("count", 0) for part in ("success", "fail", "queue")]
        return np.array([stats.get("inference_count", 0), stats.get("execution_count", 0), *parts], int)

    before = counts()
    triton_infer(server, "soft", random_inputs(MODELS["soft"], 11), protocol)
    server.infer("soft", {})
    assert (counts() - before).tolist() == [11, 2, 1, 1, 1]


@both_protocols
def test_classification_gives_each_rows_best_values_with_their_labels(server, protocol):
    inputs, outputs = random_inputs(MODELS["net"]), [protocol.InferRequestedOutput("y", class_count=3)]
    rows = triton_infer(server, "net", inputs, protocol, outputs=outputs).as_numpy("y")
    for row, logits in zip(rows, reference(MODELS["net"], inputs)["y"], strict=True):
        values, indexes, labels = zip(*(entry.decode().split(":") for entry in row), strict=True)
        best = np.argsort(-logits)[:3]
        assert (list(map(int, indexes)), list(labels)) == (list(best), [f"class {index}" for index in best])
        assert list(map(float, values)) == pytest.approx(logits[best], abs=1e-4)


def test_classification_takes_whole_numbers_and_more_classes_than_there_are(server):
    outputs = [triton.InferRequestedOutput("y", class_count=9)]
    result = triton_infer(server, "bytes", {"x": np.array([[0, 255], [7, 7]], "uint8")}, outputs=outputs)
    assert result.as_numpy("y").tolist() == [[b"255:1", b"0:0"], [b"7:0", b"7:1"]]
