"""Triton's own client, unmodified."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.onnx_models import random_inputs, reference, relative_error
from tests.service.conftest import MODELS


def connect(server):
    return closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}"))


def tensors_of(inputs):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]


def triton_infer(server, model, inputs, **options):
    with connect(server) as client:
        return client.infer(model, tensors_of(inputs), **options)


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
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("net")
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
    result = triton_infer(server, "two", inputs, outputs=outputs, request_compression_algorithm=compression)
    assert "data" in result.get_output("mean")
    for name, expected in reference(MODELS["two"], inputs).items():
        assert relative_error(result.as_numpy(name), expected) < 1e-5


def test_binary_keeps_the_bits_of_nan_and_infinity(server):
    x = np.array([[0x7E01, 0xFC00]], np.uint16).view(np.float16)
    assert triton_infer(server, "half", {"x": x}).as_numpy("y").tobytes() == x.tobytes()


def test_strings_come_back(server):
    x = np.array([b"", "größe".encode()], object)
    assert triton_infer(server, "words", {"x": x}).as_numpy("y").tolist() == x.tolist()


def test_an_error_reaches_the_caller_in_words(server):
    with pytest.raises(InferenceServerException, match="send FP32"):
        triton_infer(server, "net", {"x": np.zeros((1, 3, 16, 16))})
