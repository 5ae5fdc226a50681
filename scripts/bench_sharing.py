"""Many models and callers on one GPU: paging, streams, files for one row, and pinning among neighbours.

Usage: python -m scripts.bench_sharing FOLDER [PART ...], where the parts are those of PARTS, and all by
default. It needs a GPU whose processes NVML can tell apart, PyTorch, torchvision, and 10 GB of disk.
"""

import itertools
import random
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import numpy_helper

from scripts.bench_hostile import serve_arguments
from scripts.bench_load import Caller, in_threads, run_load, tensor_request
from scripts.bench_memory import IMAGE, empty_server, gpu_bytes, mebibytes
from scripts.bench_models import path_of, precision_of, print_table
from scripts.bench_soak import soak, with_stamp
from tests.onnx_models import random_inputs, reference, relative_error, save
from tests.servers import serving, traffic, wait_for

MODEL, COPIES, SECONDS = "resnet50", 100, 4
# How long the soak's requests wait for an engine, whose restart loads every model again.
RESTART_SECONDS = 300
FLAGS = ("--device", "cuda", "--precision", "fp16")
# It sweeps the L2 for as long as it lives.
NEIGHBOUR = """
import time, torch
x = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
print(flush=True)
while True:
    x.fill_(1); torch.cuda.synchronize(); time.sleep(0.001)
"""


def copies(folder, count):
    """Copies of ResNet-50. The nth has the channels of every layer, and so its classes, rotated by n. One
    reference then checks them all, and a layer with another copy's weights gives a wrong answer."""
    model, paths = onnx.load(path_of(folder, MODEL)), []
    weights = [each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT]
    for index in range(count):
        path = Path(folder, "copies", f"copy{index}.onnx")
        paths.append(path if path.exists() else save(model, path))
        for tensor in weights:
            # The first layer's three input channels are the image's.
            axes = [axis for axis, size in enumerate(tensor.dims[:2]) if size > 3]
            tensor.raw_data = np.roll(numpy_helper.to_array(tensor), 1, axes).tobytes()
    return paths


def request_for(folder, name, served_as=None):
    [x] = random_inputs(onnx.load(path_of(folder, name)), 1).values()
    return tensor_request(served_as or name, x)


def latencies_ms(port, request, count):
    with closing(Caller(port)) as caller:
        return [timed_ms(caller, request)[0] for _ in range(count)]


def timed_ms(caller, request):
    started = time.perf_counter()
    status, body = caller.call(request)
    assert status == 200, body
    return 1e3 * (time.perf_counter() - started), body


def part_paging(folder):
    [expected] = reference(onnx.load(path_of(folder, MODEL)), IMAGE).values()
    requests = [tensor_request(f"copy{index}", IMAGE["x"]) for index in range(COPIES)]
    flags = ("--max-batch-size", 8, "--memory-limit", "1GiB", "--page-weights")
    with empty_server(folder, (), *flags) as server:
        empty_bytes = gpu_bytes(server.engine_pid)

    def ask(caller, index):
        ms, body = timed_ms(caller, requests[index])
        assert relative_error(np.frombuffer(body[-4000:], np.float32), np.roll(expected[0], index)) < 0.02
        return ms

    def skewed(seed, count):
        return random.Random(seed).choices(
            range(COPIES), [1 / rank for rank in range(1, COPIES + 1)], k=count
        )

    def keep_asking(seed):
        with closing(Caller(server.port)) as caller:
            return [ask(caller, index) for index in skewed(seed, 200)]

    started = time.perf_counter()
    with serving(*copies(folder, COPIES), *FLAGS, *flags) as server, closing(Caller(server.port)) as caller:
        load_seconds, times, most_bytes = time.perf_counter() - started, {True: [], False: []}, 0
        for index in skewed(0, 500):
            totals = server.http.get("/status/traffic").json()["models"]
            is_resident = next(each["resident"] for each in totals if each["name"] == f"copy{index}")
            times[is_resident].append(ask(caller, index))
            most_bytes = max(most_bytes, gpu_bytes(server.engine_pid))
        started = time.perf_counter()
        crowded = np.concatenate(in_threads(keep_asking, 32))
        rate, most_bytes = (
            len(crowded) / (time.perf_counter() - started),
            max(most_bytes, gpu_bytes(server.engine_pid)),
        )
        seconds, count = (
            sum(s.value for s in server.samples(f"weight_page_in_seconds_{n}")) for n in ("sum", "count")
        )
        resident = sum(sample.value for sample in server.samples("weights_resident"))
    rows = [
        ("load, s", f"{load_seconds:.0f}"),
        ("models resident", f"{resident:.0f}"),
        ("NVML beyond an empty server, MiB", mebibytes(most_bytes - empty_bytes)),
        ("a lone request to a resident model, median ms", f"{median(times[True]):.2f}"),
        ("to an evicted model", f"{median(times[False]):.2f}"),
        ("a page-in, mean ms", f"{1e3 * seconds / count:.2f}"),
        ("32 callers: requests/s, p99 ms", f"{rate:,.0f}, {np.percentile(crowded, 99):.1f}"),
    ]
    print_table(f"{COPIES} copies of ResNet-50 within 1 GiB; every answer was right", ["", ""], rows)


def part_one_row(folder):
    model = onnx.load(path_of(folder, MODEL))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    paths = {"dynamic": path_of(folder, MODEL), "fixed": save(model, Path(folder, "one-row.onnx"))}
    with serving(*(f"{name}={path}" for name, path in paths.items()), *FLAGS) as server:
        rows = [
            (name, *run_load(server.port, [request_for(folder, MODEL, name)], 128, SECONDS).cells)
            for name in [*paths] * 2
        ]
    print_table("The file's batch axis, with 128 connections", ["", "images/s", "p50 ms", "p99 ms"], rows)


def part_streams(folder):
    """To make the GPU the limit, ResNet-50 is not batched, and the long batches are in fp32."""
    config = f'[models.{MODEL}]\nmax_batch_size = 1\n[models.long]\nprecision = "fp32"\n'
    (path := Path(folder, "streams.toml")).write_text(config)
    models = (path_of(folder, "resnet18"), path_of(folder, MODEL), f"long={path_of(folder, MODEL)}")
    small, long, rows = (
        request_for(folder, "resnet18"),
        tensor_request("long", np.repeat(IMAGE["x"], 32, 0)),
        [],
    )
    for streams in (1, 2, 4):
        with serving(
            *models, *FLAGS, "--config", path, "--streams", streams, "--l2-pinning", "off"
        ) as server:
            rate = run_load(server.port, [request_for(folder, MODEL)], 32, SECONDS).cells[0]
            alone = median(latencies_ms(server.port, small, 200))
            with traffic(lambda server=server: latencies_ms(server.port, long, 5), 4):
                beside = median(latencies_ms(server.port, small, 200))
            rows.append((streams, rate, f"{alone:.2f}", f"{beside:.2f}"))
    headings = ["streams", "ResNet-50 at batch 1, images/s", "ResNet-18 alone, ms", "beside long batches"]
    print_table("Streams", headings, rows)


@contextmanager
def neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def compute_us(server, name, request, count=2000):
    """The median of what Server-Timing gives as `compute`."""
    head, _, body = request.partition(b"\r\n\r\n")
    headers = dict(line.split(": ") for line in head.decode().splitlines()[1:])
    answers = (
        server.http.post(f"/v2/models/{name}/infer", content=body, headers=headers) for _ in range(count)
    )
    return median(
        1e3 * float(re.search(r"compute;dur=([\d.]+)", each.headers["server-timing"])[1]) for each in answers
    )


def pinning_server(folder, names, mode, streams=1):
    """Each must have the GPU to itself, since an idle one would count as another process."""
    config = "".join(f'[models.{name}]\nprecision = "{precision_of(name)}"\n' for name in names)
    (path := Path(folder, "pinning.toml")).write_text(config)
    flags = ("--config", path, "--max-batch-size", 1, "--l2-pinning", mode, "--streams", streams)
    return serving(*(path_of(folder, name) for name in names), "--device", "cuda", *flags)


def reason_of(server):
    return server.samples("l2_info")[0].labels["reason"]


def part_neighbour(folder):
    rows = []
    for mode in ("off", "auto"):
        with pinning_server(folder, ["mlp"], mode) as server:
            alone = reason_of(server)
            with neighbour():
                wait_for(lambda server=server: reason_of(server) != "measured_gain")
                shared = reason_of(server), f"{compute_us(server, 'mlp', request_for(folder, 'mlp')):.0f}"
            wait_for(lambda server=server, alone=alone: reason_of(server) == alone)
            rows.append((mode, alone, *shared))
    headings = ["mode", "reason, before and after", "beside it", "compute µs"]
    print_table("The MLP beside another process", headings, rows)


def part_pinning(folder):
    names, rows = ("mlp", "resnet18", "efficientnet_b0", "mobilenet_v3_large"), []
    requests = [request_for(folder, name) for name in names]
    for streams, mode in itertools.product((1, 4), ("off", "auto")):
        with pinning_server(folder, names, mode, streams) as server:
            rows.append(
                (streams, mode, reason_of(server), *run_load(server.port, requests, 16, SECONDS).cells)
            )
    print_table("Four models in turn", ["streams", "mode", "reason", "requests/s", "p50 ms", "p99 ms"], rows)


def part_soak(folder):
    """The soak, while other callers keep its model's weights going to the host and back."""
    path, others = with_stamp(path_of(folder, MODEL)), copies(folder, 24)
    flags = ("--precision", "fp16", "--max-batch-size", 8, "--streams", 2, "--page-weights")
    flags += ("--memory-limit", "1280MiB", "--client-timeout", f"{RESTART_SECONDS}s")
    requests = [tensor_request(each.stem, IMAGE["x"]) for each in others]

    def call_another():
        with suppress(ConnectionError), closing(Caller(server.port, RESTART_SECONDS)) as caller:
            caller.call(random.choice(requests))

    arguments = (f"{MODEL}={path}", *others, *serve_arguments(folder), *flags)
    with serving(*arguments) as server, traffic(call_another, 24):
        soak(server, MODEL, path, 100_000, RESTART_SECONDS)
        print(f"Page-ins: {sum(sample.value for sample in server.samples('weight_page_ins_total')):,.0f}")


PARTS = {
    "paging": part_paging,
    "one_row": part_one_row,
    "streams": part_streams,
    "neighbour": part_neighbour,
    "pinning": part_pinning,
    "soak": part_soak,
}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        PARTS[part](sys.argv[1])
