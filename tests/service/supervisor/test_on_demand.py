"""--load-on-demand and --idle-unload in a real server."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.supervisor.on_demand import RETRY_SECONDS
from tests.servers import convserve, error_of, serving, wait_for
from tests.service.supervisor.test_model_control import ONES, answer, change, entries, put
from tests.service.worker.test_tritonclient import triton_grpc


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module")
def server(repository):
    put(repository, "steady", 7)
    flags = ["--load-on-demand", "--idle-unload", "2s", "--model-control", "--load-model", "steady"]
    with serving(repository, *flags, "--device", "cpu", "--workers", "2", "--grpc-port", "0") as running:
        yield running


def is_ready(server, name):
    return server.http.get(f"/v2/models/{name}/ready").status_code == 200


def test_with_no_other_flag_nothing_loads_before_a_request(tmp_path):
    put(tmp_path, "only", 3)
    with serving(tmp_path, "--load-on-demand", "--device", "cpu") as server:
        assert (server.http.get("/v2/health/ready").status_code, is_ready(server, "only")) == (200, False)
        assert not server.samples("model_info")
        assert (answer(server, "only"), is_ready(server, "only")) == (3, True)


def test_many_callers_share_one_load(server, repository):
    put(repository, "crowded", 2)
    assert entries(server, "crowded") == [("1", "UNAVAILABLE", "unloaded")]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda _: answer(server, "crowded"), range(24))) == [2] * 24
    assert server.log.count("Loaded crowded") == 1


def test_an_idle_model_is_unloaded_and_comes_back_but_a_busy_or_requested_one_stays(server, repository):
    for name in ("idle", "busy", "requested"):
        put(repository, name, 4)
        assert answer(server, name) == 4
    change(server, "load", "requested")
    until = time.monotonic() + 3
    wait_for(
        lambda: answer(server, "busy") == 4 and time.monotonic() > until and not is_ready(server, "idle")
    )
    assert "Unloaded busy" not in server.log
    assert (is_ready(server, "requested"), is_ready(server, "steady"), answer(server, "idle")) == (
        True,
        True,
        4,
    )


def test_a_failed_load_is_reported_and_tried_again_only_later(server, repository):
    put(repository, "broken", 5).write_bytes(b"not a model")
    started = time.monotonic()
    for _ in range(5):
        assert "broken is not ready" in error_of(server.infer("broken", ONES), 404)
    assert server.log.count("broken was not loaded") <= 1 + (time.monotonic() - started) // RETRY_SECONDS
    put(repository, "broken", 5)
    wait_for(lambda: answer(server, "broken") == 5)
    assert time.monotonic() - started >= RETRY_SECONDS


def test_an_unknown_name_is_refused_with_the_known_ones(server):
    assert "steady" in error_of(server.infer("absent", ONES), 404)


def test_asking_for_metadata_over_grpc_loads_the_model(server, repository):
    put(repository, "described", 1)
    with triton_grpc.InferenceServerClient(server.grpc_address) as client:
        assert client.get_model_metadata("described").inputs[0].name == "x"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--load-on-demand"], "needs a repository"), (["--idle-unload", "1h"], "--load-on-demand")],
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, flags, cause):
    result = convserve("serve", put(tmp_path, "one", 1), *flags)
    assert (result.returncode != 0, cause in result.stderr) == (True, True)
