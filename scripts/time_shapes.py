"""Times a server's first request of each new shape, while another caller keeps sending a planned one.

Usage: time_shapes.py MODEL PLANNED NEW [NEW ...], with shapes such as 1x3x48x320, for a model with one
float32 input. It serves twice: with nothing compiled, and then with the kernels that are in the cache.
"""

import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from statistics import median

import numpy as np
import orjson


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", path)
    return connection.getresponse().read()


def request_ms(connection, name, shape):
    dims = [int(length) for length in shape.split("x")]
    data = np.random.default_rng(0).random(dims, np.float32).tobytes()
    tensor = {"name": name, "shape": dims, "datatype": "FP32", "parameters": {"binary_data_size": len(data)}}
    header = orjson.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    started = time.perf_counter()
    connection.request(
        "POST", "/v2/models/m/infer", header + data, {"Inference-Header-Content-Length": len(header)}
    )
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        sys.exit(f"{shape}: {body.decode()}")
    return 1000 * (time.perf_counter() - started)


def planning_ms(port):
    return 1000 * float(re.search(rb"shape_plan_seconds_sum\S* (\S+)", get(port, "/metrics"))[1])


def measure(port, planned, shapes):
    name = orjson.loads(get(port, "/v2/models/m"))["inputs"][0]["name"]
    steady, fresh = (HTTPConnection("127.0.0.1", port) for _ in range(2))
    alone, beside = [request_ms(steady, name, planned) for _ in range(200)][10:], []
    with ThreadPoolExecutor(1) as pool:
        firsts = pool.submit(lambda: [(request_ms(fresh, name, s), planning_ms(port)) for s in shapes])
        while not firsts.done():
            beside.append(request_ms(steady, name, planned))
    requests, totals = zip(*firsts.result(), strict=True)
    rows = {"planning": np.diff([0, *totals]), "first request": requests}
    for what, times in (rows | {"other caller, alone": alone, "other caller, beside": beside}).items():
        print(f"  {what:<21}median {median(times):7.1f} ms, largest {max(times):7.1f} ms, of {len(times)}")


def main(model, planned, *shapes):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "service", "serve", f"m={model}", "--shape", planned, "--port", "0"]
        command += ["--device", "cuda", "--precision", "fp16", "--max-batch-size", "1", "--cache-dir", cache]
        for title in ("nothing compiled", "kernels compiled"):
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
                try:
                    lines = []
                    while "ready at" not in (line := server.stderr.readline()):
                        lines.append(line or sys.exit("".join(lines)))
                    print(title)
                    measure(int(line.rpartition(":")[2]), planned, shapes)
                finally:
                    server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
