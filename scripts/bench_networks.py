"""Device time of ten kinds of network, against `torch.compile` on each one's original module.

Usage: python -m scripts.bench_networks FOLDER [NAME ...] [--precision fp16] [--no-peer] [--profile]

Every network loads and compiles in a process of its own. Once all have, each is timed with the GPU to itself.
--profile writes each step's time to FOLDER/NAME.txt.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from gpu.bench.measure import measure_program
from gpu.bench.peer import Peer, PeerCase
from gpu.device.discovery import open_gpu
from gpu.kernels.precision import Precision
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.runtime.loaded_program import noise
from gpu.tuning.profile import profile
from scripts.bench_models import print_table
from scripts.networks import NETWORKS, export, restore
from service.config.settings import Settings
from service.engine.opened import open_model
from service.models.source import resolve_one


def run(options, everyone, gpu_lock, name):
    """The precision that a network passed its check in, and its measurements."""
    (_, row, large), path = NETWORKS[name], options.folder / f"{name}.onnx"
    inputs = [noise((batch, *row), "float32") for batch in (1, large)]
    with ExitStack() as stack:
        try:
            if not path.exists():
                with warnings.catch_warnings(action="ignore"):
                    export(name, options.folder)
            cases = (
                PeerCase(partial(restore, name, options.folder), [x], options.precision, "cuda:0")
                for x in inputs
            )
            peers = [None if options.no_peer else stack.enter_context(closing(Peer(case))) for case in cases]
            settings = Settings(precision=options.precision.value)
            request = open_model(resolve_one(str(path), settings, "this")).request([1, large])
            gpu = stack.enter_context(open_gpu(0, options.cache_dir))
            session = stack.enter_context(
                open_session(gpu, [request], Options(l2_mode="off", keep_inputs=True))
            )
            for peer in filter(None, peers):
                peer.wait_until_compiled()
        finally:
            everyone.wait()
        [instance] = session.instances.values()
        programs = list(instance.programs.values())
        with gpu_lock:
            results = [
                measure_program(p, {"x": x}, peer) for p, x, peer in zip(programs, inputs, peers, strict=True)
            ]
            if options.profile:
                path.with_suffix(".txt").write_text(
                    "".join(map(partial(steps, instance.request.precision), programs))
                )
            stack.close()  # unloading would disturb the next one's timing
        return instance.model.checks[-1], results


def steps(precision, loaded):
    lines = [f"# {loaded.program.shape}\n"]
    for step, time_us in zip(loaded.program.steps, profile(loaded, precision, None), strict=True):
        operands = step.problem.operands()
        shapes = " ".join(
            "x".join(map(str, operands[role].dims))
            for role in ("x", "x.0", "q", "w", "y")
            if role in operands
        )
        lines.append(f"{time_us:8.1f}  {step.op_type}  {step.choice.algorithm}  {shapes}\n")
    return "".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--precision", type=Precision, default=Precision.FP16)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--cache-dir", type=Path, default=Settings().cache_dir)
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    options.folder.mkdir(parents=True, exist_ok=True)
    rows, ratios, count = [], [], len(options.names)
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        shared = manager.Barrier(count), manager.Lock()
        for name, job in {name: pool.submit(run, options, *shared, name) for name in options.names}.items():
            if error := job.exception():
                print(f"{name} failed: {error!r}")
                continue
            check, results = job.result()
            for each in results:
                ratios += [each.peer_us / each.device_us] if each.peer_us else []
                peer = (
                    (f"{each.peer_us:,.0f}", f"{ratios[-1]:.2f}×", f"{each.peer_difference:.0e}")
                    if each.peer_us
                    else [""] * 3
                )
                floor = f"{each.floor_us:,.0f}", f"{each.device_us / each.floor_us:.1f}×"
                rows.append(
                    (
                        name,
                        each.batch,
                        f"{each.device_us:,.0f}",
                        *peer,
                        *floor,
                        f"{check.precision} {check.error:.0e}",
                    )
                )
    headings = (
        "network",
        "batch",
        "µs",
        "PyTorch µs",
        "speed-up",
        "difference",
        "floor µs",
        "over the floor",
        "check",
    )
    print_table(options.precision.value, headings, rows)
    if ratios:
        print(f"\nThe geometric mean is {geometric_mean(ratios):.2f}×, and the least is {min(ratios):.2f}×.")


if __name__ == "__main__":
    main()
