"""Predicted memory against NVML's, what loading and unloading leave behind, and the time to start.

Usage: python -m scripts.bench_memory FOLDER [PART ...], where the parts are those of PARTS, and all by
default. It needs a GPU whose processes NVML can tell apart, PyTorch and torchvision.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import pynvml

from gpu.plan.budget import PAGE_BYTES
from scripts.bench_models import REAL, path_of, print_table
from tests.servers import convserve, resident_bytes, serving, traffic
from tests.service.worker.test_tritonclient import triton_infer

ROWS = 32
CYCLES = 50
# The driver's share was fitted without the last two.
ALONE = (*REAL, "resnext50", "mobilenet_v3_small", "resnet34", "mobilenet_v2")
IMAGE = {"x": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def mebibytes(nbytes):
    return f"{nbytes / (1 << 20):.1f}"


def gpu_bytes(pid):
    pynvml.nvmlInit()
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    processes = (process for gpu in gpus for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    return next(process.usedGpuMemory for process in processes if process.pid == pid)


@contextmanager
def empty_server(folder, names, *flags):
    """It has its context and its libraries, and a repository from which nothing is loaded yet."""
    flags = ("--model-control", "--device", "cuda", "--precision", "fp16", "--workers", 1, *flags)
    with tempfile.TemporaryDirectory() as repository, serving(repository, *flags) as server:
        for name in names:
            (version := Path(repository, name, "1")).mkdir(parents=True)
            (version / "model.onnx").symlink_to(path_of(folder, name).absolute())
        yield server


def change(server, action, name):
    server.change(action, name, timeout=600).raise_for_status()


def prediction_row(folder, names, max_rows):
    with empty_server(folder, names, "--max-batch-size", max_rows) as server:
        # The workspace's first page is there from the start.
        empty = gpu_bytes(server.engine_pid) - PAGE_BYTES
        for name in names:
            change(server, "load", name)
            triton_infer(server, name, {"x": np.repeat(IMAGE["x"], min(max_rows, ROWS), 0)})
        taken = gpu_bytes(server.engine_pid) - empty
        plans = [server.http.get(f"/v2/models/{name}/plan").json() for name in names]
    memory = plans[0]["memory"]
    waste = max(p["activation_bytes"] / p["peak_live_bytes"] for plan in plans for p in plan["programs"])
    sizes = [
        empty,
        *(memory[f"{part}_bytes"] for part in ("weight", "activation", "workspace", "total")),
        taken,
    ]
    error = f"{memory['total_bytes'] / taken - 1:+.1%}"
    return ", ".join(names), max_rows, *map(mebibytes, sizes), error, f"{waste:.3f}"


def part_prediction(folder):
    """Each case has a server of its own, and NVML tells them apart, so they run side by side."""
    cases = [((REAL[0],), 1), *(((name,), ROWS) for name in ALONE), ((REAL[1],), 128), (REAL, ROWS)]
    for name in ALONE:
        path_of(folder, name)
    with ThreadPoolExecutor(len(cases)) as pool:
        rows = list(pool.map(lambda case: prediction_row(folder, *case), cases))
    sizes = ["context", "weights", "activations", "workspace", "predicted", "NVML"]
    print_table("MiB", ["models", "batch", *sizes, "error", "arena/peak"], rows)


def torch_bytes(graphs):
    """The same four in fp16 and channels_last, in one process. Their graphs share one pool."""
    import torch

    from tests.torch_models import MODELS

    torch.nn.Conv2d(8, 8, 1).cuda().half()(torch.ones(1, 8, 4, 4).cuda().half())
    torch.nn.Linear(8, 8).cuda().half()(torch.ones(2, 8).cuda().half())
    torch.cuda.empty_cache()
    before, pool, captured = gpu_bytes(os.getpid()), torch.cuda.graph_pool_handle(), []
    models = [MODELS[name][0]().eval().half().to("cuda", memory_format=torch.channels_last) for name in REAL]
    x = torch.randn(ROWS, 3, 224, 224).half().to("cuda", memory_format=torch.channels_last)
    with torch.inference_mode():
        for model in models:
            model(x)
        for model in models if graphs else ():
            captured.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(captured[-1], pool):
                model(x)
    torch.cuda.synchronize()
    return gpu_bytes(os.getpid()) - before


def part_torch(folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        eager, graphs = map(mebibytes, pool.map(torch_bytes, (False, True)))
    print_table(f"PyTorch's MiB for the four at batch {ROWS}", ["eager", "CUDA graphs"], [(eager, graphs)])


def part_cycles(folder):
    steady, cycled = "resnet18", "mobilenet_v3_large"

    def call():
        started = time.perf_counter()
        triton_infer(server, steady, IMAGE)
        return time.perf_counter() - started

    with empty_server(folder, (steady, cycled), "--max-batch-size", 4) as server:
        change(server, "load", steady)
        rows, pids = [], (server.engine_pid, server.process.pid, *server.pids("worker"))
        with traffic(call) as seconds:
            for cycle in range(1, CYCLES + 1):
                change(server, "load", cycled)
                triton_infer(server, cycled, IMAGE)
                change(server, "unload", cycled)
                if cycle == 1 or cycle % 10 == 0:
                    rows.append((cycle, *map(mebibytes, [gpu_bytes(pids[0]), *map(resident_bytes, pids)])))
        failed = sum(s.value for s in server.samples("requests_total") if s.labels["outcome"] != "ok")
    title = f"MiB after each cycle; {len(seconds):,} requests, {failed:.0f} not answered, "
    title += f"median {1000 * median(seconds):.1f} ms, slowest {1000 * max(seconds):.0f} ms"
    print_table(title, ["cycle", "GPU", "engine", "supervisor", "worker"], rows)


def part_start(folder):
    flags, seconds = [path_of(folder, "resnet50"), "--precision", "fp16"], []
    convserve("tune", *flags).check_returncode()
    for _ in range(3):
        started = time.perf_counter()
        with serving(*flags, "--planner", "tuned", "--frozen-plans"):
            seconds.append(f"{time.perf_counter() - started:.1f}")
    print_table("Seconds until a tuned ResNet-50 is ready", ["first", "second", "third"], [seconds])


PARTS = {"prediction": part_prediction, "torch": part_torch, "cycles": part_cycles, "start": part_start}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        PARTS[part](sys.argv[1])
