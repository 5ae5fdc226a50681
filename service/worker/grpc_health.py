"""The standard gRPC health service, grpc.health.v1, which Kubernetes' probes and load balancers call."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from service.worker import operations
from service.worker.state import WorkerState

INFERENCE_SERVICE = "inference.GRPCInferenceService"
_SERVICES = ("", INFERENCE_SERVICE)
_POLL_SECONDS = 0.2


def handler(state: WorkerState) -> Any:
    """The service's methods. They report the server's readiness, and need no key."""
    return grpc.method_handlers_generic_handler(
        "grpc.health.v1.Health",
        {
            "Check": grpc.unary_unary_rpc_method_handler(partial(_check, state)),
            "Watch": grpc.unary_stream_rpc_method_handler(partial(_watch, state)),
        },
    )


async def _check(state: WorkerState, data: bytes, context: Any) -> bytes:
    if (service := await _service(data, context)) not in _SERVICES:
        await context.abort(grpc.StatusCode.NOT_FOUND, f"name no service, or {INFERENCE_SERVICE}")
    return _response(state, service)


async def _watch(state: WorkerState, data: bytes, context: Any) -> AsyncIterator[bytes]:
    """Yields the status, and then each change of it."""
    service, last = await _service(data, context), None
    while True:
        if (response := _response(state, service)) != last:
            yield (last := response)
        await asyncio.sleep(_POLL_SECONDS)


async def _service(data: bytes, context: Any) -> str:
    try:
        return str(HealthCheckRequest.FromString(data).service)[:100]
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the message is no HealthCheckRequest")
        raise


def _response(state: WorkerState, service: str) -> bytes:
    status = "SERVING" if operations.is_ready(state) else "NOT_SERVING"
    response = HealthCheckResponse(status=status if service in _SERVICES else "SERVICE_UNKNOWN")
    return bytes(response.SerializeToString())
