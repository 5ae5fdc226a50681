"""This checkout against another, such as the last release's, on ResNet-50 in fp16 with the default planner.

Usage: python -m scripts.bench_release FOLDER CHECKOUT. The two take turns on the GPU, and each figure is the
median of the rounds. It needs a GPU, PyTorch and torchvision.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

from scripts.bench_load import run_load, tensor_request
from scripts.bench_models import path_of, print_table
from scripts.bench_serving import CONFIG, FASTAPI, MODEL, TENSORS, is_healthy, jpegs, lone_us, peer
from tests.servers import raw_post, serving, wait_for

ROUNDS, SECONDS, CONNECTIONS = 3, 3, 128
ROWS = (
    "a warm start, ms",
    "FP32 tensors a second",
    "JPEGs a second",
    "a lone request, µs",
    "the same to a bare FastAPI route, µs",
)


def server_of(checkout, folder):
    """Each checkout has its own cache and plan store, whose formats may differ."""
    (config := folder / "serving.toml").write_text(CONFIG)
    own = folder / f"of-{checkout.name}"
    flags = ("--device", "cuda", "--precision", "fp16", "--cache-dir", own, "--plan-store", own / "plans")
    path = os.pathsep.join([str(checkout), *sys.path[1:]])
    return serving(path_of(folder, MODEL), *flags, "--config", config, cwd=checkout, PYTHONPATH=path)


def one_round(checkout, folder, bare_port):
    tensors = [tensor_request(MODEL, x) for x in TENSORS]
    images = [raw_post(f"/v2/models/{MODEL}/image", file) for file in jpegs()]
    started = time.perf_counter()
    with server_of(checkout, folder) as server:
        start_ms = 1e3 * (time.perf_counter() - started)
        rates = [run_load(server.port, own, CONNECTIONS, SECONDS).per_second for own in (tensors, images)]
        return start_ms, *rates, *lone_us((server.port, bare_port), tensors[0], 0)


def main(folder, other):
    checkouts = other, Path.cwd()
    with peer(FASTAPI) as (port, _):
        for checkout in checkouts:
            with server_of(checkout, folder):  # fills its cache
                wait_for(lambda: is_healthy(port))
        rounds = [[one_round(checkout, folder, port) for checkout in checkouts] for _ in range(ROUNDS)]
    rows = [
        (name, f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}")
        for name, before, after in zip(ROWS, *np.median(rounds, 0), strict=True)
    ]
    print_table(
        f"Over HTTP, with {CONNECTIONS} connections", ["", other.name, "this checkout", "ratio"], rows
    )


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
