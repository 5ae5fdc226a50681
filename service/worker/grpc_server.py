"""A worker's gRPC server: keys, limits and errors around the methods of the inference service."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from gpu.errors import InputError
from service.config.logs import request_id
from service.protocol import grpc_limits
from service.protocol.errors import RequestError, client_too_slow, server_failed
from service.protocol.schemas import MAX_DOCUMENT_BYTES
from service.worker import grpc_health, grpc_methods
from service.worker.grpc_flow import StreamFlow, UnaryFlow
from service.worker.middleware import RequestContext
from service.worker.state import LONG_WORK_BYTES, WorkerState

log = logging.getLogger(__name__)

_OPEN_METHODS = ("ServerLive", "ServerReady")
_MAX_CALLS = 2048
# A stream reads no further while this many of its answers are outstanding.
_MAX_OUTSTANDING = 64
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


async def start(state: WorkerState, address: str) -> Any:
    """Starts a gRPC server on the address that all workers share, and returns it."""
    settings = state.settings
    timeout_ms = min(round(1e3 * settings.client_timeout), 2**31 - 1)
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_receive_message_length": min(settings.max_body_size, 2**31 - 1),
        "grpc.server_handshake_timeout_ms": timeout_ms,
        # Pings detect a client that has vanished. A client's own pings are never held against it.
        "grpc.keepalive_time_ms": timeout_ms,
        "grpc.keepalive_timeout_ms": timeout_ms,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,
    }
    # Unary methods are registered as streams, so that a call's key is checked before its message is read, and
    # the read can time out.
    handlers = {
        name: grpc.stream_unary_rpc_method_handler(partial(_unary, state, name))
        for name in (*grpc_methods.METHODS, "ModelInfer")
    }
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(partial(_stream, state))
    server = grpc.aio.server(
        handlers=[
            grpc.method_handlers_generic_handler(grpc_health.INFERENCE_SERVICE, handlers),
            grpc_health.handler(state),
        ],
        options=list(options.items()),
        maximum_concurrent_rpcs=_MAX_CALLS,
    )
    if state.credentials.certificate:
        server.add_secure_port(address, _tls_credentials(state))
    else:
        server.add_insecure_port(address)
    await server.start()
    return server


def _tls_credentials(state: WorkerState) -> Any:
    """gRPC's credentials, which take up the worker's current certificate at the next handshake."""
    in_use = state.credentials

    def configuration() -> Any:
        return grpc.ssl_server_certificate_configuration([(in_use.private_key, in_use.certificate)])

    def if_changed() -> Any:
        nonlocal in_use
        if in_use is state.credentials:
            return None
        in_use = state.credentials
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed)


async def _unary(state: WorkerState, name: str, messages: object, context: Any) -> bytes:
    """Serves one call of a unary method."""

    async def answer() -> Any:
        try:
            async with asyncio.timeout(state.settings.client_timeout):
                data = await context.read()
        except TimeoutError:
            raise client_too_slow(state.settings.client_timeout) from None
        message = await _parse(state, name, data)
        if name == "ModelInfer":
            return await grpc_methods.model_infer(state, message, len(data), UnaryFlow(state, context))
        fields = await grpc_methods.METHODS[name](state, message)
        return ParseDict(fields or {}, getattr(service_pb2, f"{name}Response")())

    outcome = await _in_request_context(state, name, context, answer)
    context.set_trailing_metadata([("x-request-id", request_id.get())])
    if isinstance(outcome, RequestError):
        await _abort(context, outcome)
    return bytes(outcome.SerializeToString())


async def _stream(state: WorkerState, messages: object, context: Any) -> None:
    """Serves ModelStreamInfer. Its requests run concurrently and are answered in order, and one that fails
    does not end the stream."""

    async def answer(data: bytes, flow: StreamFlow) -> bytes:
        response = service_pb2.ModelStreamInferResponse()

        async def run() -> None:
            message = await _parse(state, "ModelInfer", data)
            response.infer_response.id = message.id
            response.infer_response.CopyFrom(await grpc_methods.model_infer(state, message, len(data), flow))

        if error := await _in_request_context(state, "ModelStreamInfer", context, run):
            response.error_message = str(error)
        response.infer_response.parameters["triton_final_response"].bool_param = True
        return bytes(response.SerializeToString())

    async def read(group: asyncio.TaskGroup) -> None:
        while (data := await context.read()) is not grpc.aio.EOF:
            flows.append(StreamFlow(flows[-1] if flows else None))
            await answers.put(group.create_task(answer(data, flows[-1])))
        await answers.put(None)

    answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(_MAX_OUTSTANDING)
    flows: deque[StreamFlow] = deque()
    if refusal := await _in_request_context(state, "ModelStreamInfer", context, partial(asyncio.sleep, 0)):
        await _abort(context, refusal)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(read(group))
            while task := await answers.get():
                await asyncio.wait_for(context.write(await task), state.settings.client_timeout)
                flows.popleft().end()
                del task  # or an idle stream would keep its last response
    except* TimeoutError:
        context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
    finally:
        for flow in flows:
            flow.end()


async def _in_request_context(
    state: WorkerState, name: str, context: Any, work: Callable[[], Awaitable[Any]]
) -> Any:
    """Admits and logs a call around `work`. Returns the result, or the failure as a RequestError."""
    metadata = dict(context.invocation_metadata() or ())
    with RequestContext(state, "gRPC", name, metadata.get("x-request-id")) as request_context:
        try:
            if name not in _OPEN_METHODS:
                request_context.admit(metadata.get("authorization", "").encode(errors="replace"))
            outcome = await work()
        except RequestError as error:
            outcome = RequestError(error.status, str(error))
        except InputError as error:
            outcome = RequestError(400, str(error))
        except Exception:
            log.exception("%s failed", name)
            outcome = server_failed()
        request_context.status = outcome.status if isinstance(outcome, RequestError) else 200
        return outcome


async def _parse(state: WorkerState, name: str, data: Any) -> Any:
    def parse() -> Any:
        grpc_limits.check_size(data, name == "ModelInfer")
        return getattr(service_pb2, f"{name}Request").FromString(data)

    try:
        if data is not grpc.aio.EOF:
            return await state.compute(parse, len(data) > MAX_DOCUMENT_BYTES, len(data) > LONG_WORK_BYTES)
    except DecodeError as error:
        raise InputError(f"the message is no {name}Request") from error
    raise InputError(f"the call has no {name}Request within --max-body-size")


async def _abort(context: Any, error: RequestError) -> None:
    # The details travel in a header, and clients refuse long ones.
    await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), str(error)[:2000])
