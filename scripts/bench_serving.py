"""ResNet-50 in fp16 as its callers see it, on one machine with the load.

Usage: python -m scripts.bench_serving FOLDER [PART ...], where the parts are those of PARTS, and all by
default. It needs a GPU, PyTorch, torchvision, litserve and perf_analyzer.
"""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from PIL import Image

from scripts.bench_hostile import serve_arguments
from scripts.bench_load import Caller, run_load, tensor_request
from scripts.bench_models import path_of, print_table
from scripts.bench_soak import soak, with_stamp
from tests import photos
from tests.onnx_models import relative_error
from tests.servers import convserve, free_port, raw_post, serving, wait_for

MODEL = "resnet50"
FLAGS = ("--device", "cuda", "--precision", "fp16", "--planner", "tuned")
CONFIG = f"""[models.{MODEL}.image]
keep_aspect = true
crop_fraction = 0.875
mean = [0.485, 0.456, 0.406]
std = [0.229, 0.224, 0.225]
"""
SECONDS, TRIAL_SECONDS, CONNECTIONS = 6, 2, (32, 128)
# Inference workers, API servers, the batch timeout in ms, the queue for answers, and the JPEG decoder.
LITSERVE_TRIALS = (
    (2, 4, 5, "mp", "nvjpeg"),
    (2, 8, 5, "zmq", "nvjpeg"),
    (4, 8, 5, "zmq", "nvjpeg"),
    (8, 4, 20, "zmq", "pillow"),
)
LITSERVE = [sys.executable, "-m", "scripts.bench_litserve"]
FASTAPI = [sys.executable, "-m", "scripts.bench_fastapi"]
TENSORS = list(np.random.default_rng(0).standard_normal((16, 1, 3, 224, 224), np.float32))


@cache
def jpegs():
    """500×375, as ImageNet's commonly are."""
    files = [io.BytesIO() for _ in photos.NAMES]
    for name, file in zip(photos.NAMES, files, strict=True):
        Image.open(photos.FOLDER / name).convert("RGB").resize((500, 375)).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


@cache
def device_us(folder):
    (result := convserve("bench", path_of(folder, MODEL), *FLAGS, "--json")).check_returncode()
    return {row["batch"]: row["device_us"] for row in json.loads(result.stdout)}


@contextmanager
def ours(folder, *flags, path=None):
    (config := Path(folder, "serving.toml")).write_text(CONFIG)
    with serving(f"{MODEL}={path or path_of(folder, MODEL)}", *FLAGS, "--config", config, *flags) as server:
        yield server


@contextmanager
def peer(command, *arguments):
    """Its port, and its group of processes."""
    port = free_port()
    process = subprocess.Popen([*command, *map(str, (port, *arguments))], start_new_session=True)
    try:
        yield port, process.pid
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_healthy(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success


def answer(port, request):
    with closing(Caller(port)) as caller:
        return caller.call(request)[1]


@contextmanager
def running(group):
    """LitServe's idle workers poll their queue, so all but the server that is measured are paused."""
    os.killpg(group, signal.SIGCONT)
    yield
    os.killpg(group, signal.SIGSTOP)


def measure_litserve(folder):
    """For each kind of body: the best trial's loads, and one answer."""
    import torch

    from tests.torch_models import build

    torch.save(build(MODEL), module_file := Path(folder, f"{MODEL}.pt"))
    subprocess.run([*LITSERVE, "compile", module_file], check=True)
    bodies = {"FP32": [x.tobytes() for x in TENSORS], "JPEG": jpegs()}
    raw = "Content-Type: application/octet-stream"
    requests = {kind: [raw_post("/predict", body, raw) for body in own] for kind, own in bodies.items()}
    with ExitStack() as stack:
        servers = {
            each: stack.enter_context(peer([*LITSERVE, "serve"], module_file, *each))
            for each in LITSERVE_TRIALS
        }
        for port, group in servers.values():
            with running(group):
                wait_for(lambda port=port: is_healthy(port), 300)
        rates, results = {kind: {} for kind in requests}, {}
        for trial, (port, group) in servers.items():
            with running(group):
                for kind, own in requests.items():
                    rates[kind][trial] = run_load(port, own, CONNECTIONS[-1], TRIAL_SECONDS).per_second
        rows = [(*trial, *(f"{own[trial]:,.0f}" for own in rates.values())) for trial in servers]
        headings = ["workers", "API servers", "batch timeout ms", "queue", "decoder", *rates]
        print_table("LitServe's trials, images a second", headings, rows)
        for kind, own in requests.items():
            port, group = servers[max(servers, key=rates[kind].get)]
            with running(group):
                results[kind] = [run_load(port, own, n, SECONDS) for n in CONNECTIONS], answer(port, own[0])
    return results


def measure_ours(folder):
    requests = {
        "FP32": [tensor_request(MODEL, x) for x in TENSORS],
        "JPEG": [raw_post(f"/v2/models/{MODEL}/image", file) for file in jpegs()],
    }
    with ours(folder) as server:
        print(
            f"{server.metric('workers'):.0f} workers; JPEGs of {np.mean(list(map(len, jpegs()))):,.0f} bytes"
        )
        return {
            kind: ([run_load(server.port, own, n, SECONDS) for n in CONNECTIONS], answer(server.port, own[0]))
            for kind, own in requests.items()
        }


def part_throughput(folder):
    results = {"convserve": measure_ours(folder), "LitServe": measure_litserve(folder)}
    rows = [
        (kind, name, connections, *load.cells)
        for kind in ("FP32", "JPEG")
        for name, own in results.items()
        for connections, load in zip(CONNECTIONS, own[kind][0], strict=True)
    ]
    print_table("Over HTTP", ["body", "server", "connections", "images/s", "p50 ms", "p99 ms"], rows)
    logits = [np.frombuffer(own["FP32"][1][-4000:], np.float32) for own in results.values()]
    print(f"The two servers' logits differ by {relative_error(*logits):.1e}. Their best classes for a JPEG:")
    print(*(json.loads(own["JPEG"][1])["predictions"][0] for own in results.values()))


def part_perf_analyzer(folder):
    engine_rate, rows = 32e6 / device_us(folder)[32], []
    cases = [("http", "system", 32, 4), ("grpc", "system", 32, 4), ("http", "system", 1, 128)]
    # It keeps and copies every body that it has sent, so with more callers it mostly measures itself.
    cases += [("http", "none", 1, 1), ("grpc", "none", 1, 1)]
    with ours(folder, "--grpc-port", 0, "--client-shared-memory") as server:
        for protocol, memory, batch, concurrency in cases:
            address = server.grpc_address if protocol == "grpc" else f"127.0.0.1:{server.port}"
            command = (
                f"perf_analyzer -m {MODEL} -u {address} -i {protocol} -b {batch} --shared-memory {memory}"
            )
            command += f" --output-shared-memory-size {4000 * batch} --concurrency-range {concurrency}"
            command += " --measurement-interval 1000 --stability-percentage 50 -f"
            with tempfile.NamedTemporaryFile("r") as report:
                subprocess.run([*command.split(), report.name], check=True, stdout=subprocess.DEVNULL)
                [found] = csv.DictReader(report)
            rate = float(found["Inferences/Second"])
            latencies = (f"{int(found[f'{p} latency']) / 1e3:.1f}" for p in ("p50", "p99"))
            rates = f"{rate:,.0f}", f"{rate / engine_rate:.0%}"
            rows.append((protocol, memory, batch, concurrency, *rates, *latencies))
    headings = ["protocol", "shared memory", "batch", "concurrency", "images/s", "share", "p50 ms", "p99 ms"]
    print_table(f"perf_analyzer, against the engine's {engine_rate:,.0f} images a second", headings, rows)


def lone_us(ports, request, pause_ms):
    """In alternating rounds, of which the first is dropped."""
    seconds = {port: [] for port in ports}
    for port in ports * 6:
        with closing(Caller(port)) as caller:
            for _ in range(100):
                started = time.perf_counter()
                assert caller.call(request)[0] == 200
                seconds[port].append(time.perf_counter() - started)
                if pause_ms:
                    time.sleep(pause_ms / 1e3)
    return [1e6 * median(own[100:]) for own in seconds.values()]


def part_lone(folder):
    request, on_device, rows = tensor_request(MODEL, TENSORS[0]), device_us(folder)[1], []
    with peer(FASTAPI) as (port, _), ours(folder) as server:
        wait_for(lambda: is_healthy(port))
        for pause_ms in (0, 5):
            whole, bare = lone_us((server.port, port), request, pause_ms)
            rows.append(
                (pause_ms, *(f"{us:,.0f}" for us in (whole, bare, on_device, whole - bare - on_device)))
            )
    headings = ["ms between requests", "convserve", "bare FastAPI", "device", "beyond both"]
    print_table("A lone request, median µs", headings, rows)


def part_soak(folder):
    path = with_stamp(path_of(folder, MODEL))
    # Some of the hostile requests' models have nothing for a GPU to do.
    with ours(folder, *serve_arguments(folder), "--device", "auto", path=path) as server:
        soak(server, MODEL, path)


PARTS = {
    "throughput": part_throughput,
    "perf_analyzer": part_perf_analyzer,
    "lone": part_lone,
    "soak": part_soak,
}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        PARTS[part](sys.argv[1])
