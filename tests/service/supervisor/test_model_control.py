"""Loading and unloading in a real server, on the CPU and on a GPU."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.onnx_models import Builder, save
from tests.servers import convserve, error_of, outputs_of, resident_bytes, serving, traffic, wait_for
from tests.service.worker.test_tritonclient import connect, triton_grpc

ONES = {"x": np.ones((1, 8, 1, 1), "float32")}


def put(repository, name, factor, version=1, channels=8):
    """Its answer to ones is `factor`."""
    b = Builder()
    weights = np.full((channels, 8, 1, 1), factor / 8)
    return save(
        b.model(b.Flatten(b.Conv(b.input("N", 8, 1, 1), weights), name="y")),
        repository / name / str(version) / "model.onnx",
    )


def answer(server, model):
    response = server.infer(model, ONES)
    return (
        outputs_of(response)["y"].mean() if response.status_code == 200 else f"status {response.status_code}"
    )


def change(server, action, model):
    response = server.change(action, model)
    assert response.status_code == 200, response.text


def entries(server, name):
    listed = server.http.post("/v2/repository/index").json()
    return [(entry["version"], entry["state"], entry["reason"]) for entry in listed if entry["name"] == name]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, repository, tmp_path_factory):
    put(repository, "steady", 7)
    outside = put(tmp_path_factory.mktemp("outside"), "outside", 9)
    flags = ["--model-control", "--load-model", "steady", "--device", request.param, "--max-batch-size", "2"]
    flags += ["--workers", "2", "--grpc-port", "0"]
    with serving(repository, f"outside={outside}", *flags) as running:
        yield running


def test_tritons_client_loads_lists_and_unloads_and_the_series_come_and_go(server, repository):
    put(repository, "new", 2)
    with connect(server) as client:
        assert "model_repository" in client.get_server_metadata()["extensions"]
        assert entries(server, "new") == [("1", "UNAVAILABLE", "unloaded")]
        client.load_model("new")
        assert {
            "name": "new",
            "version": "1",
            "state": "READY",
            "reason": "",
        } in client.get_model_repository_index()
        assert (answer(server, "new"), server.metric("requests_total", model="new", outcome="ok")) == (2, 1)
        client.unload_model("new")
        client.unload_model("new")
        assert not client.is_model_ready("new")
    assert answer(server, "new") == "status 404"
    assert 'model="new"' not in server.http.get("/metrics").text
    ready = server.http.post("/v2/repository/index", json={"ready": True}).json()
    assert [entry["name"] for entry in ready] == ["outside", "steady"]


def test_tritons_grpc_client_loads_lists_and_unloads(server, repository):
    put(repository, "called", 2)
    with connect(server, triton_grpc) as client:
        client.load_model("called")
        assert answer(server, "called") == 2
        assert ("called", "READY") in [(m.name, m.state) for m in client.get_model_repository_index().models]
        client.unload_model("called")
        assert not client.is_model_ready("called")


def test_a_reload_drops_no_request_and_is_in_force_when_it_returns(server, repository):
    put(repository, "changing", 1)
    change(server, "load", "changing")
    with traffic(lambda: answer(server, "changing")) as answers:
        for factor, version in [(2, 1), (3, 2), (4, 2)]:
            put(repository, "changing", factor, version)
            change(server, "load", "changing")
            assert answer(server, "changing") == factor
    assert {1, 4} & set(answers)
    assert set(answers) <= {1, 2, 3, 4}
    assert server.http.get("/v2/models/changing").json()["versions"] == ["2"]
    assert [sample.labels["version"] for sample in server.samples("model_info", model="changing")] == ["2"]
    change(server, "unload", "changing")
    shutil.rmtree(repository / "changing")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1/model.onnx", "not a model", "model.onnx"),
        ("config.pbtxt", "nonsense", "not a model configuration"),
    ],
)
def test_a_reload_that_fails_keeps_what_was_served(server, repository, file, content, cause):
    put(repository, "fragile", 5)
    change(server, "load", "fragile")
    (repository / "fragile" / file).write_text(content)
    assert cause in error_of(server.change("load", "fragile"), 400)
    [(_, state, reason)] = entries(server, "fragile")
    assert (answer(server, "fragile"), state, cause in reason) == (5, "READY", True)
    shutil.rmtree(repository / "fragile")
    change(server, "unload", "fragile")


def test_several_versions_are_served_and_the_highest_is_the_default(server, repository):
    for version in (2, 10):
        put(repository, "many", version, version)
    (repository / "many" / "config.pbtxt").write_text("version_policy { all {} }")
    change(server, "load", "many")
    assert [answer(server, f"many{route}") for route in ("", "/versions/2", "/versions/10")] == [10, 2, 10]
    assert "its versions are 2, 10" in error_of(server.infer("many/versions/3", ONES), 404)
    change(server, "unload", "many")


def test_only_a_repositorys_own_files_can_be_loaded(server, repository):
    assert "no repository has a model" in error_of(server.change("load", "%2E%2E"), 404)
    assert "no repository has a model" in error_of(server.change("unload", "absent"), 404)
    for action in ("load", "unload"):
        assert "not from a repository" in error_of(server.change(action, "outside"), 400)
    uploaded = {"parameters": {"config": "{}", "file:1/model.onnx": "AAAA"}}
    assert "takes no parameters" in error_of(server.change("load", "steady", json=uploaded), 400)
    assert "send no body" in error_of(server.change("load", "steady", content="[1"), 400)
    assert "another site" in error_of(
        server.change("unload", "steady", headers={"Sec-Fetch-Site": "cross-site"}), 403
    )
    assert (answer(server, "steady"), answer(server, "outside")) == (7, 9)


@pytest.mark.parametrize("action", ["load", "unload"])
@pytest.mark.parametrize("origin", ["http://other.example", "null", "http://127.0.0.1:1"])
def test_another_sites_page_changes_nothing_but_the_servers_own_may(server, action, origin):
    assert "another site" in error_of(server.change(action, "steady", headers={"Origin": origin}), 403)
    assert answer(server, "steady") == 7
    assert server.http.post("/v2/repository/index", headers={"Origin": server.url}).status_code == 200


def test_changes_that_come_together_are_made_one_after_another(server, repository):
    put(repository, "contested", 3)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda action: change(server, action, "contested"), ["load", "unload"] * 3))
    change(server, "unload", "contested")
    assert entries(server, "contested") == [("1", "UNAVAILABLE", "unloaded")]


def test_fifty_loads_failures_and_unloads_under_traffic_lose_no_request_and_keep_no_model(server, repository):
    model_bytes = put(repository, "cycled", 3, channels=1 << 15).stat().st_size
    put(repository, "mislabelled", 3, channels=1 << 15)
    (repository / "mislabelled" / "labels.txt").write_text("one\n")
    readings = []
    with traffic(lambda: answer(server, "steady"), 2) as steady:
        for _ in range(50):
            change(server, "load", "cycled")
            assert server.change("load", "mislabelled").status_code == 400
            with ThreadPoolExecutor(1) as pool:
                racing = pool.submit(answer, server, "cycled")
                change(server, "unload", "cycled")
            assert racing.result() in (3, "status 404")
            predicted = [sample.value for sample in server.samples("memory_predicted_bytes")]
            readings.append((predicted, resident_bytes(server.engine_pid)))
    assert set(steady) == {7}
    assert readings[0][0] == readings[-1][0]
    # Forty models that were kept would be far above the allocator's own drift.
    assert readings[-1][1] - readings[9][1] < 20 * model_bytes


def test_a_restarted_engine_has_the_models_of_the_moment_but_for_one_whose_file_broke(server, repository):
    paths = [put(repository, name, 4) for name in ("late", "broken", "gone")]
    for name in ("late", "broken", "gone"):
        change(server, "load", name)
    change(server, "unload", "gone")
    paths[1].write_text("not a model")
    os.kill(server.engine_pid, signal.SIGKILL)
    wait_for(lambda: server.metric("engine_restarts_total") and answer(server, "late") == 4)
    assert [answer(server, name) for name in ("steady", "broken", "gone")] == [7, "status 404", "status 404"]
    assert "Going on without broken/1" in server.log
    change(server, "unload", "late")


def test_a_server_may_start_with_an_empty_repository_but_not_without_one(tmp_path):
    with serving(tmp_path, "--model-control", "--device", "cpu") as empty:
        assert empty.http.get("/v2/health/ready").status_code == 200
        put(tmp_path, "first", 6)
        change(empty, "load", "first")
        assert answer(empty, "first") == 6
    refused = convserve("serve", put(tmp_path, "first", 6), "--model-control", "--port", "0")
    assert (refused.returncode, "needs a repository" in refused.stderr) == (1, True)
