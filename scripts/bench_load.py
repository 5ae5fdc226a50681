"""A closed-loop HTTP load: each connection sends its next request when it has read the last answer."""

import multiprocessing
import re
import socket
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import orjson

from tests.servers import raw_post

PROCESSES, TIMEOUT_SECONDS = 4, 30
_WARM_UP_SECONDS = 1.5
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: (\d+)")


class Caller:
    """A client library would take more of the cores than the server does."""

    def __init__(self, port, timeout_seconds=TIMEOUT_SECONDS):
        self._port, self._timeval = port, np.array([timeout_seconds, 0]).tobytes()
        self.connect()

    def connect(self):
        self._socket = socket.create_connection(("127.0.0.1", self._port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Unlike Python's own timeout, this costs no call to poll.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, self._timeval)

    def close(self):
        self._socket.close()

    def call(self, request):
        """The status and the body. Raises BlockingIOError after the timeout in silence."""
        self._socket.sendall(request)
        data = self._read()
        while b"\r\n\r\n" not in data:
            data += self._read()
        head, _, body = data.partition(b"\r\n\r\n")
        while len(body) < int(_LENGTH.search(head)[1]):
            body += self._read()
        return int(head[9:12]), body

    def _read(self):
        if not (data := self._socket.recv(1 << 14)):
            raise ConnectionResetError
        return data


class Load(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float

    @property
    def cells(self):
        return f"{self.per_second:,.0f}", f"{self.p50_ms:.1f}", f"{self.p99_ms:.1f}"


def tensor_request(model, x):
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32", "parameters": {"binary_data_size": x.nbytes}}
    header = orjson.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    length = f"Inference-Header-Content-Length: {len(header)}"
    return raw_post(f"/v2/models/{model}/infer", header + x.tobytes(), length)


def in_processes():
    return ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("fork"))


def in_threads(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def run_load(port, requests, connections, seconds):
    """Any answer but 200 is an error."""
    start = time.monotonic() + _WARM_UP_SECONDS
    arguments = port, requests, connections // PROCESSES, start, start + seconds
    with in_processes() as pool:
        jobs = [pool.submit(_keep_calling, *arguments) for _ in range(PROCESSES)]
        latencies = np.concatenate([job.result() for job in jobs])
    return Load(len(latencies) / seconds, *1e3 * np.percentile(latencies, [50, 99]))


def _keep_calling(port, requests, connections, start, stop):
    def keep_calling(turn):
        latencies = []
        with closing(Caller(port)) as caller:
            while (sent := time.monotonic()) < stop:
                status, body = caller.call(requests[(turn := turn + 1) % len(requests)])
                assert status == 200, body
                if start <= (now := time.monotonic()) < stop:
                    latencies.append(now - sent)
        return latencies

    return np.concatenate(in_threads(keep_calling, connections))
