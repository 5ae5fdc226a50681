"""Small requests that ask for much time or memory, and what each costs a server with the default limits."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from scripts.bench_load import tensor_request
from scripts.bench_models import print_table
from tests.onnx_models import save
from tests.servers import infer_body, raw_post, read_answer, traffic
from tests.service import costly
from tests.service.conftest import echo

STALL_SECONDS = 5
_UNREAD_SECONDS = 3


class Case(NamedTuple):
    """A request and the status that it must get. If it is not `read`, the client takes only that status."""

    request: bytes
    status: int
    read: bool = True


def serve_arguments(folder):
    """The models that the cases need, and a stall timeout that is quick to reach."""
    models = {
        "any": echo("float32", "N", 3, "H", "W"),
        "upscaler": costly.upscaler(),
        "text": costly.text_reader(),
        "spinner": costly.spinner(),
    }
    paths = [save(model, Path(folder, "hostile", f"{name}.onnx")) for name, model in models.items()]
    return [*paths, "--stall-timeout", f"{STALL_SECONDS}s"]


def cases(classifier):
    """All but the request that stalls an engine, by name."""

    def infer(model, document):
        return raw_post(f"/v2/models/{model}/infer", orjson.dumps(document))

    def image(model, data):
        return raw_post(f"/v2/models/{model}/image", data)

    empty = {"name": "x", "shape": [274877906944, 3, 0, 1], "datatype": "FP32", "data": []}
    classes = [{"name": "y", "parameters": {"classification": 10_000_000}}]
    listing = infer_body({"x": np.zeros((1, 3, 512, 512), "float32")}, outputs=classes)
    return {
        "an empty tensor of 2^38 rows": Case(infer("any", {"inputs": [empty]}), 400),
        "1 MB of `{}` as inputs": Case(infer("any", {"inputs": [{}] * 350_000}), 413),
        "60 MB of `{}` as inputs": Case(infer("any", {"inputs": [{}] * 20_000_000}), 413),
        "ten million classes": Case(infer("upscaler", listing), 413),
        "a JPEG for 1 GB of JSON": Case(image("upscaler", costly.image_file((1920, 1080), "JPEG")), 413),
        "a PNG of 1×120,000,000": Case(image(classifier, costly.black_png(1, 120_000_000)), 413),
        "a GIF of 65535×65535": Case(image(classifier, costly.vast_gif()), 413),
        "60 MB of empty images": Case(
            raw_post("/v2/models/upscaler/predict", orjson.dumps({"images": [""] * 20_000_000})), 413
        ),
        "7000×1 for a text model": Case(image("text", costly.image_file((7000, 1))), 413),
        "a JPEG of 8000×6000": Case(image(classifier, costly.image_file((8000, 6000), "JPEG")), 200),
        "an RGBA PNG of 12000×10000": Case(image(classifier, costly.black_png(12_000, 10_000)), 200),
        "288 MiB that is never read": Case(
            tensor_request("upscaler", np.ones((1, 3, 1024, 1536), "float32")), 200, read=False
        ),
    }


def stalling_case():
    body = orjson.dumps(infer_body({"x": np.full((1, 1), 60_000, "float32")}))
    return Case(raw_post("/v2/models/spinner/infer", body), 500)


def send(server, case):
    """Returns the seconds until the answer, which must have the case's status."""
    started = time.monotonic()
    with server.connect() as connection:
        connection.settimeout(120)
        connection.sendall(case.request)
        if case.read:
            assert (answer := read_answer(connection)).status_code == case.status, answer.text
        else:
            assert connection.recv(12) == b"HTTP/1.1 %d" % case.status
        seconds = time.monotonic() - started
        time.sleep(0 if case.read else _UNREAD_SECONDS)
    return seconds


def print_costs(server, named_cases):
    """Sends each case to an idle server. Its memory is the most by which any one process grew. Meanwhile
    another client asks for liveness, of which the slowest answer is given."""

    def liveness_seconds():
        time.sleep(0.01)
        started = time.monotonic()
        assert server.status("/v2/health/live") == 200
        return time.monotonic() - started

    rows, pids = [], server.pids()
    for name, case in named_cases.items():
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before = list(map(_peak_mib, pids))
        with traffic(liveness_seconds, 2) as probes:
            seconds = send(server, case)
        growth = max(_peak_mib(pid) - peak for pid, peak in zip(pids, before, strict=True))
        rows.append((name, case.status, f"{seconds:.2f}", growth, f"{1e3 * max(probes, default=0):.0f}"))
    print_table(
        "One request on an idle server", ["request", "status", "seconds", "MiB", "liveness, ms"], rows
    )


def _peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
