"""Checks the files that `scripts.families` exported: that each is planned, compiles, and is right on a GPU.

Usage: python -m scripts.check_families {plan,compile,run} FILE ... [--precision fp16] [--batch 2] [--jobs N]

`plan` and `compile` need no GPU, and are for an H100. `run` loads each model on the GPU, which checks it
against ONNX Runtime. The exit status is 1 if a model fails, has a convolution on the host, or makes a trip
to the host without being a detector.
"""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import onnx

from gpu.device.compiler import compile_for
from gpu.device.discovery import open_gpu
from gpu.graph.host import HostModel
from gpu.graph.network import build_network
from gpu.graph.onnx_file import signature
from gpu.graph.probe import probe_model
from gpu.kernels.launch import H100
from gpu.kernels.precision import Precision
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.planner import ModelRequest, plan_model
from gpu.progress import silent
from gpu.providers.interface import Target
from gpu.runtime.finite import kernels_of
from service.config.settings import Settings


def examine(options, path):
    """The model's program at its largest batch, and what there is to say of its check."""
    model, cache_dir = onnx.load(path), options.cache_dir
    network = build_network(model, probe_model(HostModel(model, 1), signature(model)), [options.batch])
    request = ModelRequest(path.stem, network, options.precision)
    if options.stage == "run":
        with open_gpu(0, cache_dir) as gpu, open_session(gpu, [request], Options(l2_mode="off")) as session:
            plan = session.plan(request.name)
        errors = ", ".join(f"{check.precision} off by {check.error:.1e}" for check in plan.checks)
        return plan.programs[-1], errors + "".join(f", {n} {why}" for why, n in plan.failed_kernels.items())
    program = plan_model(request, Target(H100)).programs[-1]
    if options.stage == "compile":
        for kernel, (_, detail) in compile_for(H100, kernels_of(program), cache_dir, silent)[1].items():
            raise RuntimeError(f"{kernel.function} does not compile: {detail}")
    return program, f"{len(kernels_of(program))} kernels"


def check(options, path):
    """Whether a model passes, and its line of the report."""
    start = time.monotonic()
    try:
        program, said = examine(options, path)
    except Exception as error:  # one model's failure is a result, and must not end the sweep
        return False, f"{path.stem}: {type(error).__name__}: {str(error)[:400]}"
    hosted = Counter(f"{step.op_type} ({step.problem.reason})" for step in program.steps if step.runs_on_host)
    passed = not any("Conv" in each for each in hosted) and (
        "detection" in path.stem or not program.host_trips
    )
    counts = (
        f"{len(program.steps)} steps, {program.host_trips} trips, {said}, {time.monotonic() - start:.0f} s"
    )
    return passed, f"{path.stem}: {counts}" + "".join(f"; {n} {each}" for each, n in hosted.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["plan", "compile", "run"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--precision", type=Precision, default=Precision.TF32)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cache-dir", type=Path, default=Settings().cache_dir)
    options, count = parser.parse_args(), 0
    with ProcessPoolExecutor(
        options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for job in as_completed([pool.submit(check, options, path) for path in options.files]):
            passed, line = job.result()
            print("ok    " if passed else "FAILED", line, flush=True)
            count += passed
    print(f"{count} of {len(options.files)} pass")
    return count < len(options.files)


if __name__ == "__main__":
    sys.exit(main())
