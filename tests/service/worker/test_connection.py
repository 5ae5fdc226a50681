"""HTTP as it is on the socket: odd clients, slow clients and large bodies."""

import gzip
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from service.worker.http_server import MAX_CONNECTIONS
from tests.onnx_models import save
from tests.servers import COMMAND, error_of, raw_post, read_answer, serving, started
from tests.service.conftest import echo

INFER, RAW = "/v2/models/echo/infer", "Inference-Header-Content-Length: 0"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save(echo("uint8", 1, "N"), tmp_path_factory.mktemp("echo") / "echo.onnx")


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--device", "cpu", "--client-timeout", "2s") as running:
        yield running
        assert "Traceback" not in running.log


def noise(nbytes):
    return np.random.default_rng(nbytes).bytes(nbytes)


def echoed(response):
    assert response.status_code == 200, response.text
    return response.content[int(response.headers["Inference-Header-Content-Length"]) :]


def test_pipelined_requests_are_answered_in_order_in_whatever_pieces_they_come(server):
    bodies = [noise(nbytes) for nbytes in (1, 5000, 2, 300_000, 3, 4096, 4)]
    stream = b"".join(raw_post(INFER, body, RAW) for body in bodies)
    for step in (len(stream), 4097, 61):
        with server.connect() as connection, ThreadPoolExecutor(1) as pool:
            pool.map(connection.sendall, [stream[at : at + step] for at in range(0, len(stream), step)])
            assert [echoed(read_answer(connection)) for _ in bodies] == bodies


def test_a_connection_goes_on_after_an_answer_that_came_before_the_body(server):
    with server.connect() as connection:
        refused = raw_post("/v2/models/absent/infer", noise(100_000))
        connection.sendall(refused[:9000])
        assert read_answer(connection).status_code == 404
        connection.sendall(refused[9000:] + raw_post(INFER, b"next", RAW))
        assert echoed(read_answer(connection)) == b"next"


def test_a_client_that_asks_first_gets_100_continue_or_a_refusal(server):
    with server.connect() as connection:
        connection.sendall(raw_post(INFER, b"", RAW, "Expect: 100-continue", length=4))
        assert read_answer(connection).status_code == 100
        connection.sendall(b"body")
        assert echoed(read_answer(connection)) == b"body"
        connection.sendall(raw_post(INFER, b"", "Expect: 100-continue", length=1 << 40))
        assert (read_answer(connection).status_code, connection.recv(1)) == (413, b"")


def test_of_repeated_headers_the_first_encoding_and_the_last_request_id_count(server):
    repeated = "Content-Encoding: gzip", "Content-Encoding: identity", "X-Request-Id: a", "X-Request-Id: b"
    with server.connect() as connection:
        connection.sendall(raw_post(INFER, gzip.compress(b"body"), RAW, *repeated))
        answer = read_answer(connection)
    assert (echoed(answer), answer.headers["x-request-id"]) == (b"body", "b")


def test_an_offer_of_http2_is_declined_and_the_body_is_read(server):
    with server.connect() as connection:
        connection.sendall(raw_post(INFER, body := noise(9000), RAW, "Connection: Upgrade", "Upgrade: h2c"))
        assert echoed(read_answer(connection)) == body


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400),
        (raw_post(INFER, b"0\r\n\r\n", "Transfer-Encoding: chunked"), 400),
        (b"GET / HTTP/1.1\r\nCookie: " + b"x" * (68 << 10), 431),
    ],
    ids=["no HTTP", "a tunnel", "two lengths", "endless headers"],
)
def test_what_is_no_request_gets_an_error_in_json(server, data, status):
    with server.connect() as connection:
        connection.sendall(data)
        assert error_of(read_answer(connection), status)


def test_clients_that_stop_sending_or_reading_are_ended_and_hold_up_nobody(server):
    with ExitStack() as stack:
        silent, in_head, in_body, deaf = (stack.enter_context(server.connect()) for _ in range(4))
        deaf.sendall(raw_post(INFER, bytes(32 << 20), RAW))
        deaf.recv(1)
        in_head.sendall(b"POST /v2 HT")
        in_body.sendall(raw_post(INFER, b"half", length=8))
        assert server.status("/v2/models/echo/ready") == 200
        assert server.metric("queue_depth") == 0
        assert all("--client-timeout" in error_of(read_answer(each), 408) for each in (in_head, in_body))
        assert silent.recv(1) == in_head.recv(1) == in_body.recv(1) == b""
        time.sleep(1)
        received = 0
        with suppress(ConnectionError):
            while piece := deaf.recv(1 << 20):
                received += len(piece)
        assert received < 32 << 20


def test_large_requests_wait_for_the_overflow_and_keep_their_bytes(path):
    def call(number):
        body = noise(1000 + number) * 50_000
        packed = gzip.compress(body, 1)
        headers = dict([RAW.split(": ")]) | {"Content-Encoding": "gzip"}
        return echoed(server.http.post(INFER, content=packed, headers=headers)) == body

    # With four workers, each has the smallest pool.
    with serving(path, "--device", "cpu", "--workers", "4") as server, ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(6)))


def test_at_the_limit_of_connections_an_idle_one_makes_room(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with serving(path, "--device", "cpu") as server, ExitStack() as stack:
        idle = [stack.enter_context(server.connect()) for _ in range(MAX_CONNECTIONS)]
        assert server.status("/v2/health/ready") == 200
        assert idle[0].recv(1) == b""


def test_two_thousand_connections_are_served_under_a_soft_limit_of_1024_files(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    command = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *COMMAND, "serve", path, "--port", "0"]
    with started([*command, "--device", "cpu"]) as server, ExitStack() as stack:
        for connection in [stack.enter_context(server.connect()) for _ in range(2000)]:
            connection.sendall(raw_post(INFER, b"hello", RAW))
            assert echoed(read_answer(connection)) == b"hello"


@pytest.mark.parametrize(
    "route", ["/v2/health/live", "/v2/health/ready", "/v2/models/echo/ready", "/metrics"]
)
def test_head_gets_the_head_of_a_get_and_no_body(server, route):
    with server.connect() as connection, connection.makefile("rb") as file:
        connection.sendall(f"HEAD {route} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode())
        head, _, body = file.read().partition(b"\r\n\r\n")
    assert (head[:12], body) == (b"HTTP/1.1 200", b"")


@pytest.mark.parametrize("delay", ["0ms", "1500ms"])
def test_a_client_that_half_closes_gets_all_its_answers(tmp_path, delay):
    path = save(echo("uint8", "N", 2), tmp_path / "echo.onnx")
    with (
        serving(path, "--device", "cpu", "--max-batch-delay", delay) as server,
        server.connect() as connection,
    ):
        connection.sendall(raw_post(INFER, b"ab", RAW) + raw_post(INFER, b"cd", RAW))
        connection.shutdown(socket.SHUT_WR)
        assert [echoed(read_answer(connection)) for _ in range(2)] == [b"ab", b"cd"]
        assert connection.recv(1) == b""
