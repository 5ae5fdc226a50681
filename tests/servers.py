"""A real server process on loopback."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from service.protocol.tensors import DATATYPES
from tests.onnx_models import Builder, save

COMMAND = [sys.executable, "-m", "service"]
# The environment in which a server's engine takes Triton's interpreter for its GPU.
ON_INTERPRETER = {"PYTHONPATH": str(Path(__file__).with_name("interpreter_as_gpu"))}
PAGED_INPUTS = {"x": np.ones((1, 8, 1, 1), "float32")}


def convserve(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=600,
    )


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def write_certificate(folder):
    """key.pem, and cert.pem for 127.0.0.1, signed by that key."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        f"{command} -keyout key.pem -out cert.pem".split(), cwd=folder, check=True, capture_output=True
    )


class Client:
    def __init__(self, url):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def status(self, path):
        return self.http.get(path).status_code

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 30)

    def infer(self, model, inputs, **fields):
        return self.http.post(f"/v2/models/{model}/infer", json=infer_body(inputs, **fields))

    def change(self, action, model, **options):
        return self.http.post(f"/v2/repository/models/{model}/{action}", **options)

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        found = (sample for family in families for sample in family.samples)
        return [s for s in found if s.name == f"convserve_{name}" and labels.items() <= s.labels.items()]

    def metric(self, name, **labels):
        [sample] = self.samples(name, **labels)
        return sample.value


class Server(Client):
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        wait_for(lambda: "  try  " in self.log or process.poll() is not None, 900)
        assert process.poll() is None, self.log
        super().__init__(re.search(r"ready at ([^\s\\]+)", self.log)[1])
        self.grpc_address = next(iter(re.findall(r"gRPC at ([\d.:]+)", self.log)), None)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def engine_pid(self):
        [pid] = self.pids("engine")
        return pid

    def pids(self, role=""):
        """Of its engines, its workers, or both."""
        found = []
        for path in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
            with suppress(FileNotFoundError, ProcessLookupError):
                pids = map(int, path.read_text().split())
                found += [
                    pid for pid in pids if f"\0service.{role}" in Path(f"/proc/{pid}/cmdline").read_text()
                ]
        return sorted(set(found))


def serving(*arguments, cwd=None, **environment):
    return started([*COMMAND, "serve", "--port", "0", *map(str, arguments)], cwd, **environment)


def serving_paged(folder):
    """The models a and b on the interpreter, with room for one's weights. Each takes `PAGED_INPUTS`."""
    b = Builder()
    model = b.model(b.conv(b.input("N", 8, 1, 1), 8, 8, 1, name="y"))
    paths = [save(model, folder / f"{name}.onnx") for name in "ab"]
    flags = ("--device", "cuda", "--jpeg-decoder", "cpu", "--max-batch-size", 1, "--memory-limit", "10MiB")
    return serving(*paths, *flags, "--page-weights", **ON_INTERPRETER)


@contextmanager
def started(command, cwd=None, **environment):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd, env=os.environ | environment)
        try:
            server = Server(process, Path(log.name))
            with server.http:
                yield server
        finally:
            process.terminate()
            process.wait(60)


def is_running(pid):
    """The first thread can be a zombie while the others still hold the process's sockets open."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return "\nState:\tZ" not in status or "\nThreads:\t1\n" not in status
    except (FileNotFoundError, ProcessLookupError):
        return False


def raw_post(path, body, *headers, length=None):
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length or len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def read_answer(connection):
    """The next one on a socket, and nothing of those after it."""
    with connection.makefile("rb", 0) as file:
        status = int(file.readline().split()[1])
        headers = [line.decode().strip().split(": ", 1) for line in iter(file.readline, b"\r\n")]
        body, length = b"", int(dict(headers).get("content-length", 0))
        while len(body) < length:
            body += file.read(length - len(body))
    return httpx.Response(status, headers=headers, content=body)


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def traffic(call, callers=3):
    """Each caller calls without pause until the exit. The list then has all that the calls returned."""
    stop, results = threading.Event(), []

    def keep_calling():
        while not stop.is_set():
            results.append(call())

    with ThreadPoolExecutor(callers) as pool:
        jobs = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield results
        finally:
            stop.set()
    for job in jobs:
        job.result()


def infer_body(inputs, **fields):
    tensors = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": DATATYPES[array.dtype.name],
            "data": array.ravel().tolist(),
        }
        for name, array in inputs.items()
    ]
    return {"inputs": tensors, **fields}


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {
        output["name"]: np.reshape(output["data"], output["shape"]) for output in response.json()["outputs"]
    }


def error_of(response, status):
    assert response.status_code == status, response.text
    assert list(response.json()) == ["error"]
    return response.json()["error"]
