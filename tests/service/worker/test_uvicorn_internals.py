"""What service/worker/connection.py assumes of uvicorn's protocol class, which is not a public interface."""

import ast
import asyncio
import inspect
from pathlib import Path
from unittest.mock import Mock

import pytest
import uvicorn
from uvicorn.server import ServerState

import service

SERVICE = Path(service.__file__).parent
SOURCE = SERVICE / "worker" / "connection.py"
CHANGED = f"uvicorn {uvicorn.__version__} has changed under service/worker/connection.py"
# The methods that it overrides or calls, with their positional parameters.
METHODS = {
    "connection_made": ["transport"],
    "connection_lost": ["exc"],
    "pause_writing": [],
    "resume_writing": [],
    "on_message_begin": [],
    "on_headers_complete": [],
    "on_body": ["body"],
    "on_message_complete": [],
    "on_response_complete": [],
    "_start_asgi_task": ["cycle", "app"],
    "_unset_keepalive_if_required": [],
}
# The attributes that it reads or sets.
ATTRIBUTES = {
    "access_log", "cycle", "expect_100_continue", "flow", "headers", "parser", "pipeline", "scheme", "scope",
    "transport", "url",
}  # fmt: skip
CYCLE_ATTRIBUTES = {
    "disconnected", "keep_alive", "response_complete", "response_started", "scope", "transport",
}  # fmt: skip
REQUEST = b"POST /a HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n\r\n"


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"ok"})


@pytest.fixture
def internals():
    try:
        from uvicorn.protocols.http import httptools_impl
    except ImportError as error:
        pytest.fail(f"{CHANGED}: {error}")
    for name in ("HttpToolsProtocol", "RequestResponseCycle", "STATUS_LINE"):
        assert hasattr(httptools_impl, name), f"{CHANGED}: {name} is gone"
    return httptools_impl


def served(internals, requests, before_responses=lambda protocol: None):
    """Feeds requests to uvicorn's own class on a mock transport, and returns it once they are answered."""

    async def scenario():
        config, shared = uvicorn.Config(app, ws="none", lifespan="off", log_config=None), ServerState()
        protocol = internals.HttpToolsProtocol(config, shared, {})
        protocol.connection_made(
            Mock(get_extra_info=lambda name, default=None: default, is_closing=lambda: False)
        )
        protocol.parser.feed_data(requests)
        before_responses(protocol)
        while shared.tasks:
            await asyncio.sleep(0)
        return protocol

    try:
        return asyncio.run(asyncio.wait_for(scenario(), 30))
    except (AttributeError, TypeError, TimeoutError) as error:
        pytest.fail(f"{CHANGED}: {error!r}")


@pytest.mark.parametrize("name", METHODS)
def test_each_method_keeps_its_parameters(internals, name):
    method = getattr(internals.HttpToolsProtocol, name, None)
    assert method, f"{CHANGED}: {name} is gone"
    assert list(inspect.signature(method).parameters)[1:] == METHODS[name], f"{CHANGED}: {name}'s parameters"


def test_the_attributes_are_there_and_no_name_of_ours_hides_one_of_uvicorns(internals):
    protocol = served(internals, REQUEST)
    assert not (gone := CYCLE_ATTRIBUTES - set(dir(protocol.cycle))), f"{CHANGED}: its cycle lacks {gone}"
    [subclass] = (n for n in ast.parse(SOURCE.read_text()).body if getattr(n, "name", "") == "HttpConnection")
    used = {node.name for node in subclass.body if isinstance(node, ast.FunctionDef)} | {
        node.attr
        for node in ast.walk(subclass)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()")
    }
    expected = {*METHODS, *ATTRIBUTES, "__init__"} - {"connection_made"}
    differences = (used & set(dir(protocol))) ^ expected
    assert not differences, f"{CHANGED}, or the lists here are out of date: {differences} are gone or clash"


def test_a_response_is_two_writes_to_its_cycles_transport(internals):
    transport = Mock()
    served(internals, REQUEST, lambda protocol: setattr(protocol.cycle, "transport", transport))
    writes = [call.args[0] for call in transport.write.call_args_list]
    assert writes[1:] == [b"ok"], f"{CHANGED}: _OneWrite expects the head, then the body"
    assert writes[0].startswith(internals.STATUS_LINE[200]), f"{CHANGED}: STATUS_LINE"


def test_pipelined_requests_wait_with_their_cycles_and_each_starts_through_one_method(internals, monkeypatch):
    start, started, waiting = internals.HttpToolsProtocol._start_asgi_task, [], []

    def record(protocol, cycle, app):
        started.append(cycle)
        start(protocol, cycle, app)

    monkeypatch.setattr(internals.HttpToolsProtocol, "_start_asgi_task", record)
    served(internals, REQUEST * 2, lambda protocol: waiting.extend(pair[0] for pair in protocol.pipeline))
    assert len(started) == 2, f"{CHANGED}: a request no longer starts in _start_asgi_task"
    assert waiting == started[1:], f"{CHANGED}: `pipeline` no longer holds the cycles that wait"


def test_only_one_file_imports_uvicorns_protocol():
    assert [path for path in SERVICE.rglob("*.py") if "uvicorn.protocols" in path.read_text()] == [SOURCE]
