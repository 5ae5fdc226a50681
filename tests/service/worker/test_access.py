"""API keys, TLS and JSON logs, all on one server."""

import json
import os
import signal
import ssl
from contextlib import suppress

import httpx
import pytest
from tritonclient.utils import InferenceServerException

from gpu.errors import UserError
from service.config.credentials import Credentials
from service.config.settings import Settings
from tests.onnx_models import random_inputs, reference, relative_error, residual_network, save
from tests.servers import error_of, infer_body, is_running, outputs_of, serving, wait_for, write_certificate
from tests.service.worker.test_tritonclient import connect, tensors_of, triton_grpc

MODEL = residual_network()
INPUTS = random_inputs(MODEL, 64)
KEY = {"authorization": "Bearer second-key"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    (folder / "keys").write_text("\ufeff# for the tests\r\nfirst-key\r\n\r\n  second-key \r\n")
    write_certificate(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--api-key-file", "keys", "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--grpc-port", "0"]
    flags += ["--log-format", "json", "--access-log", "--device", "cpu"]
    trusting = ssl.create_default_context(cafile=folder / "cert.pem")
    with (
        serving(save(MODEL, folder / "net.onnx"), *flags, cwd=folder) as running,
        httpx.Client(base_url=running.url, verify=trusting, trust_env=False) as running.http,
    ):
        yield running


def test_every_route_but_health_and_metrics_needs_a_key(server):
    paths = server.http.get("/openapi.json", headers=KEY).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/", "/docs", "/openapi.json", "/status/plans", "/metrics/../v2")]
    statuses = {path: server.http.request(method, path).status_code for method, path in routes}
    assert {path: status for path, status in statuses.items() if status != 401} == dict.fromkeys(
        ["/v2/health/live", "/v2/health/ready", "/metrics"], 200
    )


@pytest.mark.parametrize(
    "value", ["Bearer", "Bearer first", "first-key", "Bearer # for the tests", "Basic !"]
)
def test_a_wrong_key_is_told_what_to_send(server, value):
    response = server.http.get("/v2", headers={"Authorization": value})
    assert "Authorization: Bearer" in error_of(response, 401)
    assert response.headers["WWW-Authenticate"].startswith("Bearer")


def test_a_missing_key_and_a_wrong_one_are_told_apart(server):
    assert "has no key" in error_of(server.http.get("/v2"), 401)
    for wrong in ({"headers": {"Authorization": "Bearer wrong"}}, {"auth": ("me", "wrong")}):
        assert "not one that the server accepts" in error_of(server.http.get("/v2", **wrong), 401)


def test_each_key_works_and_a_browser_may_send_it_as_a_password(server):
    response = server.http.post("/v2/models/net/infer", json=infer_body(INPUTS), headers=KEY)
    assert relative_error(outputs_of(response)["y"], reference(MODEL, INPUTS)["y"]) < 1e-5
    assert server.http.get("/v2", headers={"Authorization": "bearer first-key"}).status_code == 200
    assert server.http.get("/", auth=("anyone", "first-key")).status_code == 200


def test_grpc_needs_tls_and_a_key_but_for_health(server, folder):
    tensors, errors = tensors_of(INPUTS, triton_grpc), []
    with connect(server, triton_grpc, ssl=True, root_certificates=str(folder / "cert.pem")) as client:
        assert client.is_server_ready()
        assert client.infer("net", tensors, headers=KEY).as_numpy("y").shape == (64, 10)
        for call in (client.get_server_metadata, lambda: client.infer("net", tensors)):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        client.start_stream(lambda result, error: errors.append(error))
        assert "UNAUTHENTICATED" in str(wait_for(lambda: errors)[0])
    with connect(server, triton_grpc) as plain, pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        plain.is_server_live()


def test_each_log_line_is_json_and_a_request_has_its_id_there(server):
    def id_of(headers, **fields):
        response = server.http.post(
            "/v2/models/net/infer", json=infer_body(INPUTS, **fields), headers=KEY | headers
        )
        return response.headers["X-Request-Id"]

    ids = [
        id_of({"X-Request-Id": "header"}, id="body"),
        id_of({}, id="body"),
        id_of({}, id="a\nb"),
        id_of({}),
    ]
    assert (ids[:2], len(set(ids))) == (["header", "body"], 4)
    wait_for(lambda: ids[-1] in server.log)
    lines = {line.get("request_id"): line for line in map(json.loads, server.log.splitlines())}
    assert {(lines[each]["path"], lines[each]["status"]) for each in ids} == {("/v2/models/net/infer", 200)}
    assert "-key" not in server.log


@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"api_key_file": "# none\n"}, "has no key"),
        ({"api_key_file": "good\ntwo words\n"}, "line 2"),
        ({"tls_cert": "no certificate"}, "PEM certificate"),
        ({"tls_cert": ""}, "PEM certificate"),
        ({"tls_key": "alone"}, "needs --tls-cert"),
    ],
)
def test_a_file_that_would_protect_nothing_is_refused(tmp_path, files, says):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=says):
        Credentials.read(Settings(**{name: tmp_path / name for name in files}))


def test_a_comment_may_follow_a_key_and_a_key_may_hold_a_hash(tmp_path):
    (path := tmp_path / "keys").write_text("sesame  # for the batch jobs\nwith#hash\t#another\n")
    credentials = Credentials.read(Settings(api_key_file=path))
    keys = [b"sesame", b"with#hash", b"with", b"sesame  # for the batch jobs"]
    assert [credentials.admits(b"Bearer " + key) for key in keys] == [True, True, False, False]


def test_sighup_takes_up_new_keys_and_a_new_certificate_unless_they_are_unusable(tmp_path):
    def status(key):
        trusting = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        with suppress(httpx.ConnectError), httpx.Client(verify=trusting, trust_env=False) as client:
            return client.get(f"{server.url}/v2", headers={"Authorization": f"Bearer {key}"}).status_code

    (keys := tmp_path / "keys").write_text("old\n")
    write_certificate(tmp_path)
    flags = ["--api-key-file", "keys", "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--grpc-port", "0"]
    with serving(save(MODEL, tmp_path / "net.onnx"), *flags, "--device", "cpu", cwd=tmp_path) as server:
        keys.write_text("new\n")
        write_certificate(tmp_path)
        assert status("new") is None
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: status("new") == 200)
        assert status("old") == 401
        with connect(server, triton_grpc, ssl=True, root_certificates=str(tmp_path / "cert.pem")) as client:
            assert client.is_model_ready("net", headers={"authorization": "Bearer new"})
        keys.write_text("")
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "Keeping the keys" in server.log)
        os.kill(worker := server.pids("worker")[0], signal.SIGKILL)
        wait_for(lambda: not is_running(worker))
        assert (status("new"), status("old")) == (200, 401)
