"""Requests that stall or end an engine, and files that change under one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.onnx_models import save
from tests.servers import error_of, outputs_of, serving, traffic, wait_for
from tests.service import costly
from tests.service.supervisor.test_model_control import answer, change, entries, put

ENDLESS, QUICK = ({"x": np.full((1, 1), value, "float32")} for value in (60_000, 2))


@pytest.fixture
def spinner(tmp_path):
    return save(costly.spinner(), tmp_path / "spinner.onnx")


def restart_engine(server):
    before = server.metric("engine_restarts_total")
    os.kill(server.engine_pid, signal.SIGKILL)
    wait_for(lambda: server.metric("engine_restarts_total") > before and server.metric("engine_up"))
    wait_for(lambda: server.status("/v2/health/ready") == 200)


def test_a_request_that_stalls_the_engine_six_times_fails_alone_and_the_server_lives(spinner):
    with serving(spinner, "--device", "cpu", "--stall-timeout", "2s", "--max-restarts", "1") as server:
        with traffic(lambda: server.infer("spinner", QUICK), 2) as others:
            for _ in range(6):
                assert "2 s (--stall-timeout)" in error_of(server.infer("spinner", ENDLESS), 500)
        assert {outputs_of(response)["y"].item() for response in others} == {2}
        assert outputs_of(server.infer("spinner", QUICK))["y"] == 2
        assert (server.status("/v2/health/live"), server.metric("engine_restarts_total") >= 6) == (200, True)


def test_those_who_share_a_batch_with_a_request_that_stalls_are_answered(spinner):
    flags = ["--device", "cpu", "--stall-timeout", "2s", "--max-batch-size", "2", "--max-batch-delay", "50s"]
    with serving(spinner, *flags) as server, ThreadPoolExecutor(2) as pool:
        endless, quick = pool.map(lambda inputs: server.infer("spinner", inputs), [ENDLESS, QUICK])
        assert "--stall-timeout" in error_of(endless, 500)
        assert outputs_of(quick)["y"] == 2
        assert server.metric("engine_restarts_total") == 2


def test_an_engine_that_ends_over_a_request_fails_that_one_and_uses_up_no_restart(spinner):
    with serving(spinner, "--device", "cpu", "--max-restarts", "0") as server, ThreadPoolExecutor(2) as pool:
        running = pool.submit(server.infer, "spinner", ENDLESS)
        wait_for(lambda: server.metric("queue_depth") == 1)
        # Once this has timed out, the engine is busy with the first.
        assert "timeout" in error_of(server.infer("spinner", QUICK, parameters={"timeout": 300_000}), 503)
        waiting = pool.submit(server.infer, "spinner", QUICK)
        wait_for(lambda: server.metric("queue_depth") == 2)
        os.kill(server.engine_pid, signal.SIGKILL)
        assert "the engine ended" in error_of(running.result(), 503)
        assert outputs_of(waiting.result())["y"] == 2


def test_a_restarted_engine_serves_no_file_that_has_changed_and_all_the_others(tmp_path):
    names = ("steady", "rewritten", "replaced", "cut", "deleted", "external")
    paths = {name: put(tmp_path, name, 3) for name in names}
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(paths["external"]), paths["external"], **external)
    with serving(tmp_path, "--device", "cpu", "--model-control") as server:
        assert [answer(server, name) for name in names] == [3] * 6
        put(tmp_path, "rewritten", 3)
        put(tmp_path, "replaced", 4)
        os.truncate(paths["cut"], 100)
        paths["deleted"].unlink()
        paths["external"].with_name("weights").write_bytes(np.ones(64, "float32").tobytes())
        restart_engine(server)
        assert [answer(server, name) for name in names] == [3, 3, *["status 404"] * 4]
        assert "its file had changed" in error_of(server.http.get("/v2/models/replaced/ready"), 404)
        [(_, state, reason)] = entries(server, "replaced")
        assert (state, "its file had changed" in reason) == ("UNAVAILABLE", True)
        change(server, "load", "replaced")
        assert (answer(server, "replaced"), entries(server, "replaced")) == (4, [("1", "READY", "")])


def test_a_reload_that_fails_on_the_second_engine_is_undone_on_the_first(tmp_path):
    path = put(tmp_path, "net", 1)
    with serving(tmp_path, "--device", "cpu,cpu", "--model-control") as server, ThreadPoolExecutor(1) as pool:
        put(tmp_path, "net", 2)
        os.kill(second := server.pids("engine")[1], signal.SIGSTOP)
        try:
            reloading = pool.submit(server.change, "load", "net")
            wait_for(lambda: server.log.count("net/1 runs on the CPU") == 3)
            os.truncate(path, 100)
        finally:
            os.kill(second, signal.SIGCONT)
        assert "what was served is unchanged" in error_of(reloading.result(), 400)
        # Requests that come one at a time go to the engines in turn.
        assert [answer(server, "net") for _ in range(4)] == [1] * 4
        assert len(server.samples("model_info")) == 2
        put(tmp_path, "net", 3)
        change(server, "load", "net")
        assert [answer(server, "net") for _ in range(4)] == [3] * 4
