"""The server's life: queueing, clients that leave, a dying engine, and stopping."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.onnx_models import random_inputs, reference, relative_error, residual_network, save
from tests.servers import error_of, infer_body, outputs_of, serving, wait_for

MODEL = residual_network()
ONE = random_inputs(MODEL, 1)
FULL = random_inputs(MODEL, 4)


@pytest.fixture
def path(tmp_path):
    return save(MODEL, tmp_path / "net.onnx")


@pytest.fixture
def patient(path):
    """A request waits here until three more rows join it."""
    flags = ["--device", "cpu", "--max-batch-size", "4", "--max-batch-delay", "50s", "--max-queue", "2"]
    with ThreadPoolExecutor() as pool, serving(path, *flags) as server:
        yield server, pool


def queue(server, pool, inputs, depth):
    future = pool.submit(server.infer, "net", inputs)
    wait_for(lambda: server.metric("queue_depth") == depth)
    return future


def raw_request(inputs):
    body = json.dumps(infer_body(inputs)).encode()
    return (
        f"POST /v2/models/net/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        + body
    )


def assert_right(response, inputs):
    assert relative_error(outputs_of(response)["y"], reference(MODEL, inputs)["y"]) < 1e-5


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_caller_who_leaves_is_dropped_and_the_others_share_a_batch(patient):
    server, pool = patient
    with socket.create_connection(("127.0.0.1", server.port)) as leaver:
        leaver.sendall(raw_request(ONE))
        wait_for(lambda: server.metric("queue_depth") == 1)
        waiting = queue(server, pool, ONE, 2)
        refused = server.infer("net", ONE)
        assert "--max-queue" in error_of(refused, 503)
        assert refused.headers["Retry-After"] == "1"
    wait_for(lambda: server.metric("requests_total", outcome="cancelled") == 1)
    three = random_inputs(MODEL, 3, seed=2)
    assert_right(server.infer("net", three), three)
    assert_right(waiting.result(), ONE)
    assert (server.metric("batch_size_count"), server.metric("batch_size_sum")) == (1, 4)
    assert server.metric("requests_total", outcome="rejected") == 1


def test_a_killed_engine_fails_its_callers_and_is_replaced(patient):
    server, pool = patient
    waiting = queue(server, pool, ONE, 1)
    os.kill(server.engine_pid, signal.SIGKILL)
    assert "engine" in error_of(waiting.result(), 503)
    assert server.http.get("/v2/health/ready").status_code == 503
    assert server.http.get("/v2/health/live").status_code == 200
    wait_for(lambda: server.http.get("/v2/models/net/ready").status_code == 200)
    assert_right(server.infer("net", FULL), FULL)
    assert server.metric("engine_restarts_total", device="cpu") == 1


def test_sigterm_finishes_a_queued_and_a_half_uploaded_request(patient):
    server, pool = patient
    engine, request = server.engine_pid, raw_request(random_inputs(MODEL, 3))
    with socket.create_connection(("127.0.0.1", server.port), 30) as slow:
        slow.sendall(request[:1000])
        waiting = queue(server, pool, ONE, 1)
        server.process.terminate()

        def refuses_connections():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        wait_for(refuses_connections)
        slow.sendall(request[1000:])
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
    assert_right(waiting.result(), ONE)
    assert server.process.wait(30) == 0
    assert not is_running(engine)


def test_with_no_gpu_auto_serves_on_the_cpu_and_the_engine_dies_with_the_server(path, tmp_path):
    kubernetes = {"CONVSERVE_PORT": "tcp://10.0.0.1:8000", "CONVSERVE_SERVICE_HOST": "10.0.0.1"}
    with serving(path, CUDA_VISIBLE_DEVICES="", **kubernetes) as server:
        assert server.metric("model_info", device="cpu", reason="no_gpu") == 1
        assert "not pinned (no_gpu)" in server.log
        assert_right(server.infer("net", ONE), ONE)
        engine = server.engine_pid
        server.process.kill()
        wait_for(lambda: not is_running(engine))
