"""The gRPC methods. Their messages are Triton's, so only the names are ours to keep."""

from contextlib import suppress

import grpc
import pytest

from tests.compatibility.released import facts


def status_of(server, method):
    """The status of a call with one empty message, which every method can parse."""
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(method)(iter([b""]), timeout=30)
        with suppress(grpc.RpcError):
            list(call)
        return call.code()


@pytest.mark.parametrize("method", facts("grpc-methods.txt"))
def test_a_method_is_implemented(server, method):
    answered = (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
    assert status_of(server, method) in answered


def test_an_unknown_method_is_told_apart(server):
    assert status_of(server, "/inference.GRPCInferenceService/Absent") == grpc.StatusCode.UNIMPLEMENTED
