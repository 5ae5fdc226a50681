"""Distinct requests with checked answers, while the engine and then a worker are killed.

A request is one of a few images, with its own number written into the first pixels. The model hands those
pixels back beside its logits, which must be nearest to ONNX Runtime's for that image.
"""

import multiprocessing
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from scripts.bench_load import PROCESSES, Caller, in_processes, in_threads, tensor_request
from scripts.bench_memory import gpu_bytes, mebibytes
from scripts.bench_models import print_table
from tests.onnx_models import reference
from tests.servers import wait_for

REQUESTS, CONNECTIONS, IMAGES = 500_000, 64, 32
TOLERANCE = 0.05
# In base 256 and below 1, so that fp16 holds each exactly and the logits hardly notice.
DIGITS = 4
# Shares of the requests. Memory is read at each.
EVENTS = {0.1: None, 0.25: None, 0.3: "engine", 0.45: None, 0.6: "worker", 0.75: None, 0.98: None}
_next_number = multiprocessing.Value("q", 0)


def with_stamp(path):
    model, bounds = onnx.load(path), {"starts": [0, 0, 0], "ends": [1, 1, DIGITS], "axes": [1, 2, 3]}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in bounds.items())
    model.graph.node.append(helper.make_node("Slice", ["x", *bounds], ["stamp"]))
    model.graph.output.append(
        helper.make_tensor_value_info("stamp", onnx.TensorProto.FLOAT, [None, 1, 1, DIGITS])
    )
    onnx.save(model, stamped := path.with_stem(f"{path.stem}-stamped"))
    return stamped


def soak(server, name, path):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((IMAGES, 3, 7, 7), np.float32).repeat(32, 2).repeat(32, 3)
    images[:, 0, 0, :DIGITS] = 0.5
    expected, _ = reference(onnx.load(path), {"x": images}).values()
    arguments, rows = (server.port, [tensor_request(name, x[None]) for x in images], expected), []
    with in_processes() as pool:
        jobs = [pool.submit(_keep_checking, *arguments, images[0].nbytes) for _ in range(PROCESSES)]
        for share, victim in EVENTS.items():
            wait_for(
                lambda due=share * REQUESTS: _next_number.value >= due or any(j.done() for j in jobs), 600
            )
            if victim:
                os.kill(server.pids(victim)[0], signal.SIGKILL)
                continue
            host = sum(map(_proportional_bytes, [server.process.pid, *server.pids()]))
            rows.append(
                (f"{share * REQUESTS:,.0f}", mebibytes(host), mebibytes(gpu_bytes(server.engine_pid)))
            )
        counts, times, errors = zip(*(each for job in jobs for each in job.result()), strict=True)
    times = np.sort(np.concatenate(times))
    print(f"\nThe soak took {times[-1] - times[0]:.0f} s: {dict(sum(counts, Counter()))}")
    print(f"Largest relative error {max(errors):.1e}; longest time with no 200, {np.diff(times).max():.1f} s")
    print(f"Restarts: engine {server.metric('engine_restarts_total')}, worker", end=" ")
    print(server.metric("worker_restarts_total"))
    print_table("MiB during the soak", ["requests", "host, all processes", "GPU"], rows)


def _proportional_bytes(pid):
    """Shared pages count once in a sum of these."""
    lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def _numbers():
    while True:
        with _next_number.get_lock():
            number, _next_number.value = _next_number.value, _next_number.value + 1
        if number >= REQUESTS:
            return
        yield number


def _keep_checking(port, requests, expected, tensor_bytes):
    lengths = np.square(expected).sum(1)

    def keep_checking(_):
        own, counts, times, worst = list(map(bytearray, requests)), Counter(), [], 0
        caller = Caller(port)
        for number in _numbers():
            stamp = (np.frombuffer(number.to_bytes(DIGITS), np.uint8) / np.float32(256)).tobytes()
            request = own[image := number % IMAGES]
            request[-tensor_bytes : len(stamp) - tensor_bytes] = stamp
            body = _insist(caller, request, counts)
            times.append(time.monotonic())
            logits = np.frombuffer(body[-len(stamp) - expected[0].nbytes : -len(stamp)], np.float32)
            error = np.sqrt(np.square(logits - expected[image]).sum() / lengths[image])
            is_nearest = (lengths - 2 * np.einsum("ij,j->i", expected, logits)).argmin() == image
            counts["right" if body.endswith(stamp) and is_nearest and error < TOLERANCE else "wrong"] += 1
            worst = max(worst, error)
        return counts, times, worst

    return in_threads(keep_checking, CONNECTIONS // PROCESSES)


def _insist(caller, request, counts):
    """Sends it again after a 503 or a closed connection. Silence and other statuses end the soak."""
    while True:
        status, body = "closed", b""
        with suppress(ConnectionError):
            status, body = caller.call(request)
        if status == 200:
            return body
        assert status in (503, "closed"), body
        counts[status] += 1
        time.sleep(0.1)
        if status == "closed":
            caller.close()
            caller.connect()
