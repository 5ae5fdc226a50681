"""What only gRPC has. test_tritonclient.py runs over both protocols."""

import queue

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.grpc import service_pb2

from tests.onnx_models import random_inputs, reference, relative_error
from tests.service.conftest import MODELS
from tests.service.worker.test_tritonclient import connect, tensors_of, triton_grpc, triton_infer

Code = grpc.StatusCode


def call(server, method, data):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(data, timeout=30)


def request(model="bytes", raw=(), **contents):
    x = {"name": "x", "datatype": "UINT8", "shape": [1, 2], "contents": contents or None}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[x], raw_input_contents=raw
    ).SerializeToString()


def test_health_and_metadata(server):
    with connect(server, triton_grpc) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        assert (client.is_model_ready("net", "1"), client.is_model_ready("absent")) == (True, False)
        assert client.get_server_metadata().name == "convserve"
        assert client.get_model_metadata("net").inputs[0].shape == [-1, 3, 16, 16]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_several_inputs_and_outputs_keep_their_names(server, compression):
    inputs = random_inputs(MODELS["two"], 11)
    result = triton_infer(
        server, "two", inputs, triton_grpc, compression_algorithm=compression, request_id="7"
    )
    assert result.get_response().id == "7"
    for name, expected in reference(MODELS["two"], inputs).items():
        assert relative_error(result.as_numpy(name), expected) < 1e-5


def test_typed_contents_are_read(server):
    answer = service_pb2.ModelInferResponse.FromString(
        call(server, "ModelInfer", request(uint_contents=[1, 255]))
    )
    assert answer.raw_output_contents == [b"\x01\xff"]


@pytest.mark.parametrize(
    ("method", "data", "code", "says"),
    [
        ("ModelInfer", request("absent", [b"12"]), Code.NOT_FOUND, "no model 'absent'"),
        ("ModelInfer", request(uint_contents=[1, 256]), Code.INVALID_ARGUMENT, "range of UINT8"),
        ("ModelInfer", request(raw=[b"123"]), Code.INVALID_ARGUMENT, "3 were sent"),
        ("ModelInfer", request(raw=[b"12", b"34"]), Code.INVALID_ARGUMENT, "one entry for each input"),
        ("ModelInfer", b"\xff\xff", Code.INVALID_ARGUMENT, "no ModelInferRequest"),
        ("ModelInfer", request(raw=[bytes(17 << 20)]), Code.RESOURCE_EXHAUSTED, str(16 << 20)),
        ("RepositoryIndex", b"", Code.PERMISSION_DENIED, "--model-control"),
        ("SystemSharedMemoryStatus", b"", Code.PERMISSION_DENIED, "--client-shared-memory"),
        ("TraceSetting", b"", Code.UNIMPLEMENTED, ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_a_fitting_code(server, method, data, code, says):
    with pytest.raises(grpc.RpcError) as raised:
        call(server, method, data)
    assert raised.value.code() == code
    assert says in raised.value.details()


def test_a_stream_answers_in_order_and_goes_on_after_an_error(server):
    answers = queue.Queue()
    with connect(server, triton_grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y")[0, 0]))
        for number in range(200):
            x = np.full((1, 3 if number == 5 else 2), number, "uint8")
            client.async_stream_infer("bytes", tensors_of({"x": x}, triton_grpc))
        client.stop_stream()
    found = [answers.get(timeout=30) for _ in range(200)]
    assert "send [-1, 2]" in str(found.pop(5))
    assert found == [number for number in range(200) if number != 5]


def test_the_standard_health_service_reports_readiness(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        health = HealthStub(channel)
        for service in ("", "inference.GRPCInferenceService"):
            assert health.Check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
        assert next(health.Watch(HealthCheckRequest())).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(HealthCheckRequest(service="other"))
