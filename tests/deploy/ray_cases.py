"""A real Ray cluster with two logical GPUs, whose replicas serve on the CPU. test_ray.py runs this file."""

import gzip
import json
import os
import signal
import socket
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests import photos
from tests.deploy.conftest import MODEL, answers_rightly
from tests.deploy.programs import DEPLOY, run
from tests.onnx_models import random_inputs, reference, relative_error
from tests.servers import Client, error_of, infer_body, is_running, outputs_of, traffic, wait_for
from tests.service.worker.test_tritonclient import triton_infer

RAY, SERVE = (Path(sys.executable).with_name(name) for name in ("ray", "serve"))


def deploy(folder, arguments):
    config = yaml.safe_load((DEPLOY / "ray/serve.yaml").read_text())
    config["applications"][0]["args"]["arguments"] = arguments
    (folder / "serve.yaml").write_text(yaml.dump(config))
    run(SERVE, "deploy", folder / "serve.yaml")


def application():
    return yaml.safe_load(run(SERVE, "status"))["applications"]["convserve"]


def servers():
    """Each replica's process id, and its server's. This namespace has only the cluster's processes."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if (words := path.read_text().split("\0"))[3:4] == ["service.cli.replica"]:
                found[int(words[4])] = int(path.parent.name)
    return found


def ready_replicas(client):
    with suppress(httpx.TransportError, ValueError):
        return {sample.labels["replica"] for sample in client.samples("ready") if sample.value}
    return set()


@pytest.fixture(scope="module")
def client(tmp_path_factory, model_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_ray.py, which isolates this"
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray's sockets need a shorter path than pytest's.
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,
    ):
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_TMPDIR", short)
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # the node's address is then loopback
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        run(RAY, "get-auth-token", "--generate")
        run(RAY, "start", "--head", "--num-cpus=4", "--num-gpus=2", "--disable-usage-stats")
        deploy(home, f"{model_path} --device cpu --max-body-size 1MiB")
        with (front := Client("http://127.0.0.1:8000")).http:
            wait_for(lambda: application()["status"] == "RUNNING" and len(ready_replicas(front)) == 2, 300)
            yield front


def test_each_gpu_has_one_server(client):
    environments = (Path(f"/proc/{pid}/environ").read_text().split("\0") for pid in servers().values())
    visible = [line for lines in environments for line in lines if line.startswith("CUDA_VISIBLE_DEVICES=")]
    assert sorted(visible) == ["CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=1"]


def test_the_routes_and_their_errors_are_the_servers(client):
    inputs, route = random_inputs(MODEL), "/v2/models/net"
    assert answers_rightly(client)
    assert (
        relative_error(triton_infer(client, "net", inputs).as_numpy("y"), reference(MODEL, inputs)["y"])
        < 1e-5
    )
    packed = gzip.compress(json.dumps(infer_body(inputs)).encode())
    headers = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip", "X-Request-Id": "mine"}
    answer = client.http.post(f"{route}/infer", content=packed, headers=headers)
    assert (answer.headers["content-encoding"], answer.headers["x-request-id"]) == ("gzip", "mine")
    assert outputs_of(answer)["y"].shape[1] == 10
    photo = (photos.FOLDER / photos.NAMES[0]).read_bytes()
    assert len(client.http.post(f"{route}/image?top=2", files={"file": photo}).json()["predictions"]) == 2
    assert {client.status(path) for path in ("/", "/v2", "/v2/health/ready", f"{route}/plan")} == {200}
    assert "there is no model 'a b?'" in error_of(client.http.get("/v2/models/a%20b%3F"), 404)
    assert "--max-body-size" in error_of(client.http.post(f"{route}/infer", content=bytes(8 << 20)), 413)


def test_one_scrape_counts_every_replicas_requests(client):
    def counts():
        return Counter({s.labels["replica"]: s.value for s in client.samples("requests_total", outcome="ok")})

    before = counts()
    assert all(answers_rightly(client) for _ in range(40))
    assert ((counts() - before).total(), len(counts() - before)) == (40, 2)
    assert run("promtool", "check", "metrics", stdin=client.http.get("/metrics").text) == ""


@pytest.mark.parametrize("victim", ["replica", "server"])
def test_the_other_replica_serves_while_a_killed_one_is_replaced(client, victim):
    inputs, callers, before = random_inputs(MODEL), 4, ready_replicas(client)
    expected, (replica, server) = reference(MODEL, inputs)["y"], servers().popitem()
    with traffic(lambda: client.infer("net", inputs), callers) as answers:
        wait_for(lambda: len(answers) > 50)
        os.kill(replica if victim == "replica" else server, signal.SIGKILL)
        killed_at = len(answers)
        wait_for(lambda: len(now := ready_replicas(client)) == 2 and now != before, 300)
    assert not is_running(server)
    right = [answer for answer in answers if answer.is_success]
    assert all(relative_error(outputs_of(answer)["y"], expected) < 1e-5 for answer in right)
    assert len(right) > killed_at + 50
    # Ray does not send again what the replica held, or took while its server was ending.
    assert len(answers) - len(right) <= 10 * callers, Counter(answer.status_code for answer in answers)


def test_a_setting_that_cannot_work_fails_the_deployment_by_name_and_the_old_servers_end(client, tmp_path):
    deploy(tmp_path, "--grpc-port 0")
    wait_for(lambda: "--grpc-port does not work behind Ray Serve" in str(application()), 300)
    run(SERVE, "shutdown", "--yes")
    wait_for(lambda: not servers())
