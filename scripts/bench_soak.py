"""Distinct requests with checked answers, among hostile ones, while the engine and a worker are killed.

A request is one of a few images, with its own number written into the first pixels. The model hands those
pixels back beside its logits, which must be nearest to ONNX Runtime's for that image.

Usage: python -m scripts.bench_soak REQUESTS [DEVICE], for a small model. bench_serving runs it on ResNet-50.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import chain, cycle
from pathlib import Path

import httpx
import numpy as np
import onnx
from onnx import helper, numpy_helper

from scripts import bench_hostile
from scripts.bench_load import PROCESSES, TIMEOUT_SECONDS, Caller, in_processes, in_threads, tensor_request
from scripts.bench_memory import gpu_bytes, mebibytes
from scripts.bench_models import print_table
from tests.onnx_models import Builder, reference, save
from tests.servers import serving, wait_for

REQUESTS, CONNECTIONS, IMAGES = 500_000, 64, 32
TOLERANCE = 0.05
# In base 256 and below 1, so that fp16 holds each exactly and the logits hardly notice.
DIGITS = 4
# By share of the requests. Hostile requests come one after another between these.
EVENTS = {
    0.1: "memory", 0.15: "stall", 0.25: "memory", 0.3: "engine", 0.45: "memory", 0.6: "worker",
    0.75: "memory", 0.85: "stall", 0.98: "memory",
}  # fmt: skip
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


def soak(server, name, path, requests=REQUESTS, timeout_seconds=TIMEOUT_SECONDS):
    """The server needs the arguments from `bench_hostile.serve_arguments` too."""
    rng = np.random.default_rng(0)
    images = rng.standard_normal((IMAGES, 3, 7, 7), np.float32).repeat(32, 2).repeat(32, 3)
    images[:, 0, 0, :DIGITS] = 0.5
    expected, _ = reference(onnx.load(path), {"x": images}).values()
    bench_hostile.print_costs(server, cases := bench_hostile.cases(name))
    arguments = server.port, [tensor_request(name, x[None]) for x in images], expected, images[0].nbytes
    hostile, sent, outages, rows = cycle(cases.values()), 0, [], []
    with in_processes() as pool:
        jobs = [pool.submit(_keep_checking, *arguments, requests, timeout_seconds) for _ in range(PROCESSES)]
        for share, event in EVENTS.items():
            while _next_number.value < share * requests and not any(job.done() for job in jobs):
                bench_hostile.send(server, next(hostile))
                sent += 1
            if event == "memory":
                rows.append((f"{min(_next_number.value, requests):,}", *_memory_cells(server, name)))
            elif event == "stall":
                bench_hostile.send(server, bench_hostile.stalling_case())
                wait_for(lambda: _is_whole(server), 600)
                sent += 1
            else:
                outages.append(_kill(server, event))
        counts, times, retries, errors = zip(*(each for job in jobs for each in job.result()), strict=True)
    counts, times = sum(counts, Counter()), np.sort(np.concatenate(times))
    lost = sum(not any(a <= end and start <= b for a, b in outages) for start, end in chain(*retries))
    print(f"\nThe soak took {times[-1] - times[0]:.0f} s: {dict(counts)}")
    print(f"{sent} hostile requests; honest ones that failed other than during a kill: {lost}")
    print(f"Largest relative error {max(errors):.1e}; longest time with no 200, {np.diff(times).max():.1f} s")
    print(f"Restarts: engine {server.metric('engine_restarts_total')}, worker", end=" ")
    print(server.metric("worker_restarts_total"))
    print_table("MiB during the soak", ["requests", "host, all processes", "GPU"], rows)
    assert (counts["right"], lost) == (requests, 0)


def _kill(server, role):
    """Kills an engine or a worker. Returns when that was, and when its replacement served."""
    restarts, started = server.metric(f"{role}_restarts_total"), time.monotonic()
    os.kill(server.pids(role)[0], signal.SIGKILL)

    def has_recovered():
        with suppress(httpx.TransportError):
            return server.metric(f"{role}_restarts_total") > restarts and _is_whole(server)

    wait_for(has_recovered, 600)
    return started, time.monotonic()


def _is_whole(server):
    return server.metric("engine_up") and server.status("/v2/health/ready") == 200


def _memory_cells(server, name):
    host = sum(map(_proportional_bytes, [server.process.pid, *server.pids()]))
    is_on_gpu = server.samples("model_info", model=name, reason="gpu")
    return mebibytes(host), mebibytes(gpu_bytes(server.engine_pid)) if is_on_gpu else "none"


def _small_network():
    b = Builder()
    x = b.AveragePool(b.input("N", 3, 224, 224), kernel_shape=[32, 32], strides=[32, 32])
    return b.model(b.Flatten(b.conv(x, 3, 8), name="y"))


def _proportional_bytes(pid):
    """Shared pages count once in a sum of these."""
    lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def _numbers(count):
    while True:
        with _next_number.get_lock():
            number, _next_number.value = _next_number.value, _next_number.value + 1
        if number >= count:
            return
        yield number


def _keep_checking(port, requests, expected, tensor_bytes, count, timeout_seconds):
    lengths = np.square(expected).sum(1)

    def keep_checking(_):
        own, counts, times, retries, worst = list(map(bytearray, requests)), Counter(), [], [], 0
        caller = Caller(port, timeout_seconds)
        for number in _numbers(count):
            stamp = (np.frombuffer(number.to_bytes(DIGITS), np.uint8) / np.float32(256)).tobytes()
            request = own[image := number % IMAGES]
            request[-tensor_bytes : len(stamp) - tensor_bytes] = stamp
            body = _insist(caller, request, counts, retries)
            times.append(time.monotonic())
            logits = np.frombuffer(body[-len(stamp) - expected[0].nbytes : -len(stamp)], np.float32)
            error = np.sqrt(np.square(logits - expected[image]).sum() / lengths[image])
            is_nearest = (lengths - 2 * np.einsum("ij,j->i", expected, logits)).argmin() == image
            counts["right" if body.endswith(stamp) and is_nearest and error < TOLERANCE else "wrong"] += 1
            worst = max(worst, error)
        return counts, times, retries, worst

    return in_threads(keep_checking, CONNECTIONS // PROCESSES)


def _insist(caller, request, counts, retries):
    """Sends it again after a 503 or a closed connection, and adds when that attempt began and ended to
    `retries`. Silence and other statuses end the soak."""
    while True:
        status, body, started = "closed", b"", time.monotonic()
        with suppress(ConnectionError):
            status, body = caller.call(request)
        if status == 200:
            return body
        assert status in (503, "closed"), body
        counts[status] += 1
        retries.append((started, time.monotonic()))
        time.sleep(0.1)
        if status == "closed":
            caller.close()
            caller.connect()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        small = with_stamp(save(_small_network(), Path(folder, "net.onnx")))
        flags = ("--device", (*sys.argv, "cpu")[2], "--workers", 2)
        with serving(f"net={small}", *bench_hostile.serve_arguments(folder), *flags) as running:
            soak(running, "net", small, int(sys.argv[1]))
