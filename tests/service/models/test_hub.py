"""Downloads from a hub on loopback that fails in chosen ways."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from gpu.errors import ModelError
from service.config.settings import Settings
from service.models.source import resolve_models
from tests.onnx_models import perceptron

MODEL, PREPROCESSOR = perceptron((4, 2)).SerializeToString(), "preprocessor_config.json"


class Hub(BaseHTTPRequestHandler):
    """The server's `files` has each file's bytes, or the status to fail with, or None to hang up."""

    def do_HEAD(self):
        found = self.server.files.get(self.path.partition("/resolve/")[2].partition("/")[2], 404)
        if found is None:
            self.connection.shutdown(socket.SHUT_RDWR)
            return b""
        status, data = (found, b"") if isinstance(found, int) else (200, found)
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def files(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {"model.onnx": MODEL, PREPROCESSOR: b'{"image_mean": 0.5}'}
        url = f"http://127.0.0.1:{hub.server_port}"
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The client waits between its retries.
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        huggingface_hub.close_session()
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub.files
        hub.shutdown()
        huggingface_hub.close_session()


def resolve():
    [source] = resolve_models(["hf:owner/net"], Settings())
    return source


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_a_side_file_that_the_hub_fails_to_give_fails_the_load(files, status):
    files[PREPROCESSOR] = status
    with pytest.raises(ModelError, match=rf"cannot download {PREPROCESSOR}.*{status}"):
        resolve()


def test_a_side_file_whose_connection_breaks_fails_the_load(files):
    files[PREPROCESSOR] = None
    with pytest.raises(ModelError, match=f"cannot download {PREPROCESSOR}"):
        resolve()


def test_only_a_404_means_that_there_is_no_such_file(files):
    del files[PREPROCESSOR]
    assert resolve().image.mean == (0,)


def test_while_the_hub_fails_the_cache_has_the_files_and_knows_those_that_are_absent(files):
    assert resolve().image.mean == (0.5,)
    files |= dict.fromkeys(["model.onnx", PREPROCESSOR, "config.json", "labels.txt"], 503)
    assert resolve().image.mean == (0.5,)


def test_a_side_file_beside_the_model_hides_none_of_the_roots_others(files):
    files["onnx/model.onnx"] = files.pop("model.onnx")
    files["config.json"] = json.dumps({"id2label": {0: "stale", 1: "names"}}).encode()
    files["onnx/config.json"] = json.dumps({"id2label": {0: "cat", 1: "dog"}}).encode()
    source = resolve()
    assert (source.image.mean, source.labels_of(["y"])["y"]) == ((0.5,), {0: "cat", 1: "dog"})


@pytest.mark.parametrize(
    ("has_extra", "says"),
    [(False, r'pip install -c constraints.txt "\.\[export\]"'), (True, "no model.safetensors to export")],
)
def test_a_model_with_no_onnx_file_needs_the_extra_and_safetensors(files, monkeypatch, has_extra, says):
    monkeypatch.setattr("service.models.export.find_spec", lambda name: has_extra)
    del files["model.onnx"]
    files |= {"config.json": b'{"architectures": ["ViTModel"]}', "pytorch_model.bin": b"a pickle"}
    with pytest.raises(ModelError, match=says):
        resolve_models(["hf:owner/net"], Settings())
