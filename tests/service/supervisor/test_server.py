"""The server's life: queueing, clients that leave, processes that die or stall, and stopping."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.onnx_models import Builder, random_inputs, reference, relative_error, residual_network, save
from tests.servers import (
    convserve,
    error_of,
    infer_body,
    is_running,
    outputs_of,
    raw_post,
    read_answer,
    resident_bytes,
    serving,
    wait_for,
)
from tests.service import costly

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
    with ThreadPoolExecutor() as pool, serving(path, *flags, "--workers", "2") as server:
        yield server, pool


def queue(server, pool, inputs, depth):
    future = pool.submit(server.infer, "net", inputs)
    wait_for(lambda: server.metric("queue_depth") == depth)
    return future


def raw_request(inputs):
    return raw_post("/v2/models/net/infer", json.dumps(infer_body(inputs)).encode())


def assert_right(response, inputs):
    assert relative_error(outputs_of(response)["y"], reference(MODEL, inputs)["y"]) < 1e-5


def test_a_caller_who_leaves_is_dropped_and_the_others_share_a_batch(patient):
    server, pool = patient
    with server.connect() as leaver:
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
    with server.connect() as slow:
        slow.sendall(request[:1000])
        waiting = queue(server, pool, ONE, 1)
        server.process.terminate()
        wait_for(lambda: server.status("/v2/health/ready") == 503)
        assert server.status("/v2/health/live") == 200
        assert "stopping" in error_of(server.infer("net", FULL), 503)
        slow.sendall(request[1000:])
        assert read_answer(slow).status_code == 200
    assert_right(waiting.result(), ONE)
    assert server.process.wait(30) == 0
    assert not is_running(engine)


def test_with_no_gpu_auto_serves_on_the_cpu_and_sigkill_leaves_nothing_behind(path):
    kubernetes = {"CONVSERVE_PORT": "tcp://10.0.0.1:8000", "CONVSERVE_SERVICE_HOST": "10.0.0.1"}
    with serving(path, CUDA_VISIBLE_DEVICES="", **kubernetes) as server:
        assert server.metric("model_info", device="cpu", reason="no_gpu") == 1
        assert "not pinned (no_gpu)" in server.log
        assert_right(server.infer("net", ONE), ONE)
        children = server.pids()
        assert len(children) == 2
        assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in children)
        for pid in children:
            os.kill(pid, signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: not any(map(is_running, children)))


def test_a_request_that_outlives_its_timeout_gets_503_and_never_runs(patient):
    server, _ = patient
    assert "timeout expired" in error_of(server.infer("net", ONE, parameters={"timeout": 50_000}), 503)
    assert_right(server.infer("net", FULL, parameters={"timeout": 30_000_000}), FULL)
    assert server.metric("batch_size_sum") == 4


def test_killed_workers_are_replaced_and_free_their_places_but_keep_their_counts(patient):
    server, _ = patient
    assert_right(server.infer("net", FULL), FULL)
    with server.connect() as first, server.connect() as second:
        for connection in (first, second):
            connection.sendall(raw_request(ONE))
        wait_for(lambda: server.metric("queue_depth") == 2)
        for pid in (killed := server.pids("worker")):
            os.kill(pid, signal.SIGKILL)
        assert first.recv(1) == second.recv(1) == b""
    wait_for(lambda: not any(map(is_running, killed)))
    # This connection is made while there is no worker, and waits for one.
    assert_right(server.infer("net", FULL), FULL)
    wait_for(lambda: server.metric("workers") == server.metric("worker_restarts_total") == 2)
    counts = ("queue_depth", "batch_size_sum", "request_seconds_count", "engine_restarts_total")
    assert list(map(server.metric, counts)) == [0, 8, 2, 0]


def test_a_stalled_engine_and_a_stalled_worker_are_replaced_and_idle_ones_are_not(path):
    with serving(path, "--device", "cpu", "--stall-timeout", "2s") as server:
        os.kill(engine := server.engine_pid, signal.SIGSTOP)
        assert "engine" in error_of(server.infer("net", ONE), 503)
        wait_for(lambda: server.status("/v2/health/ready") == 200)
        os.kill(worker := server.pids("worker")[0], signal.SIGSTOP)
        wait_for(lambda: not is_running(worker))
        assert_right(server.infer("net", ONE), ONE)
        assert not is_running(engine)
        assert server.log.count("made no progress for 2 s") == 2
        assert (server.metric("engine_restarts_total"), server.metric("worker_restarts_total")) == (1, 1)


def test_past_the_restart_limit_liveness_fails_and_the_server_exits(path):
    with serving(path, "--device", "cpu", "--max-restarts", "1") as server:
        path.write_text("no model")
        os.kill(server.engine_pid, signal.SIGKILL)
        wait_for(lambda: server.status("/v2/health/live") == 503)
        assert (server.status("/v2/health/ready"), server.metric("engine_up")) == (503, 0)
        assert server.process.wait(30) == 1
        assert "failed 2 times in a row (--max-restarts)" in server.log


def test_of_two_engines_each_has_its_plan_and_one_serves_while_the_other_restarts(path):
    with serving(path, "--device", "cpu,cpu") as server:
        assert server.http.get("/v2/models/net/plan?device=cpu.1").json()["device"] == "cpu.1"
        for restarts, pid in enumerate(server.pids("engine"), 1):
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: sum(sample.value for sample in server.samples("engine_up")) == 1)
            assert server.status("/v2/health/ready") == 200
            assert_right(server.infer("net", ONE), ONE)
            wait_for(lambda: all(sample.value for sample in server.samples("engine_up")))
            assert sum(sample.value for sample in server.samples("engine_restarts_total")) == restarts


def test_a_drain_that_runs_out_of_time_answers_503(path):
    flags = ["--device", "cpu", "--max-batch-delay", "50s", "--drain-timeout", "200ms"]
    with serving(path, *flags) as server, server.connect() as slow, server.connect() as queued:
        slow.sendall(raw_request(ONE)[:1000])
        queued.sendall(raw_request(ONE))
        wait_for(lambda: server.metric("queue_depth") == 1)
        for pid in (server.process.pid, *server.pids()):
            os.kill(pid, signal.SIGTERM)
        assert all("--drain-timeout" in error_of(read_answer(each), 503) for each in (slow, queued))
        assert server.process.wait(30) == 0


def test_uploads_past_the_memory_budget_get_503_and_their_memory_comes_back(path):
    nbytes = 48 << 20
    upload = raw_post("/v2/models/net/infer", bytes(nbytes - 1), length=nbytes)
    with serving(path, "--device", "cpu") as server:
        [worker] = server.pids("worker")
        before = resident_bytes(worker)
        with ExitStack() as stack:
            for _ in range(20):
                (last := stack.enter_context(server.connect())).sendall(upload)
            assert "memory for requests is full" in error_of(refusal := read_answer(last), 503)
            assert refusal.headers["Retry-After"] == "1"
            assert resident_bytes(worker) - before < 12 * nbytes
        wait_for(lambda: server.infer("net", ONE).status_code == 200)


def test_a_worker_does_not_keep_the_memory_of_large_images(tmp_path):
    b = Builder()
    model = b.model(b.Flatten(b.conv(b.input("N", 3, 8, 8), 3, 4, 1), name="y"))
    files = costly.image_file((8000, 6000), "JPEG"), costly.black_png(12_000, 10_000)
    with serving(save(model, tmp_path / "net.onnx"), "--device", "cpu") as server:
        [worker] = server.pids("worker")
        before = resident_bytes(worker)
        for file in files * 2:
            assert server.http.post("/v2/models/net/image", content=file).status_code == 200
        wait_for(lambda: resident_bytes(worker) - before < 100 << 20, 5)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_that_another_server_has_is_refused(server, path, flag):
    port = server.port if flag == "--port" else server.grpc_address.rpartition(":")[2]
    refused = convserve("serve", path, "--port", "0", flag, port)
    assert (refused.returncode, f"change --host or {flag}" in refused.stderr) == (1, True)


def test_sighup_ends_no_process(path):
    with serving(path, "--device", "cpu") as server:
        for pid in (server.process.pid, *(children := server.pids())):
            os.kill(pid, signal.SIGHUP)
        wait_for(lambda: "SIGHUP changes nothing" in server.log)
        assert_right(server.infer("net", ONE), ONE)
        assert server.pids() == children
