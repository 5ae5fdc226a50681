"""INT8's speed and accuracy. It needs PyTorch and torchvision.

Usage: python -m scripts.bench_int8 speed FOLDER [--tuned BATCH ...]
       python -m scripts.bench_int8 accuracy CALIBRATION DATA MODEL ... [--device cpu]

`speed` times ResNet-50 in fp16, calibrated, and as ONNX Runtime's quantizer writes it, in alternating rounds.
`accuracy` compares each way of taking ranges with that quantizer, on the same model and images. With
--device cpu, convserve's own rounding is emulated.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median
from typing import get_args

import numpy as np
import onnxruntime

from gpu.bench.measure import REPEATS, ROUNDS
from gpu.graph.host import HostModel
from gpu.graph.onnx_file import read_model, signature
from gpu.graph.probe import distance
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.calibration import Method
from gpu.progress import silent
from gpu.tuning.emulation import root_mean_square
from scripts.bench_models import print_table, request_for
from service.cli.check import run_check
from service.config.settings import load_settings
from service.engine.datasets import Dataset
from service.engine.devices import open_device
from service.engine.opened import open_model
from service.models.source import resolve_one
from tests.onnx_models import quantize

FORMS = {"fp16": "resnet50", "calibrated": "resnet50-int8", "QDQ file": "resnet50-qdq"}


def times_us(session):
    """Each model's times by batch."""
    programs = {
        (name, loaded.program.batch): loaded
        for name, model in session.instances.items()
        for loaded in model.programs.values()
    }
    times = {key: [] for key in programs}
    for _ in range(ROUNDS):
        for key, loaded in programs.items():
            loaded.write_random_inputs()
            times[key] += session.context.stream.time(loaded.graph.replay, REPEATS)
    return {key: median(each) for key, each in times.items()}


def speed(arguments):
    settings, batches = load_settings({}, os.environ, None), [1, 32, 128]
    requests = [request_for(arguments.folder, name, batches=batches) for name in FORMS.values()]
    with open_device(settings) as gpu:
        with open_session(gpu, requests, Options(l2_mode="off", keep_inputs=True)) as session:
            times, rows = times_us(session), []
            for batch in batches:
                for form, name in FORMS.items():
                    plan, own = session.plan(name), times[name, batch]
                    check = f"{plan.precision} {plan.checks[-1].error:.1e}"
                    figures = (
                        f"{own:,.0f}",
                        f"{1e6 * batch / own:,.0f}",
                        f"{times['resnet50', batch] / own:.2f}×",
                    )
                    rows.append(
                        (batch, form, *figures, max(each.host_trips for each in plan.programs), check)
                    )
        print_table(
            gpu.description, ["batch", "form", "µs", "images/s", "speed-up", "host trips", "check"], rows
        )
        if arguments.tuned:
            request = request_for(arguments.folder, FORMS["calibrated"], batches=arguments.tuned)
            with open_session(gpu, [request], Options("tuned", l2_mode="off", keep_inputs=True)) as session:
                rows = [(n, f"{us:,.0f}", f"{1e6 * n / us:,.0f}") for (_, n), us in times_us(session).items()]
                print_table(
                    f"Tuned; rejected: {dict(session.plan(request.name).failed_kernels)}",
                    ["batch", "µs", "images/s"],
                    rows,
                )


def accuracy(arguments):
    rows = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            flags = {
                "precision": "int8",
                "calibration": arguments.calibration,
                "device": arguments.device,
                "plan_store": scratch,
            }
            for method in arguments.methods:
                settings = load_settings(flags | {"calibration_method": method}, os.environ, None)
                found = run_check(
                    source := resolve_one(model, settings, "this"), settings, arguments.data, silent
                )
                [errors] = found["outputs"].values()
                layers = sum(layer["math"] == "int8" for layer in found["layers"])
                figures = f"{found['top1_agreement']:.1%}", f"{errors['error']:.3f}"
                rows.append((source.name, f"{method}, {layers} layers, {found['device']}", *figures))
            for per_channel in (False, True):
                figures = peer_accuracy(source, arguments, Path(scratch, "int8.onnx"), per_channel)
                rows.append(
                    (source.name, f"ONNX Runtime, per {'channel' if per_channel else 'tensor'}", *figures)
                )
    print_table(f"On {found['samples']} images", ["model", "ranges", "top-1 agreement", "error"], rows)


def peer_accuracy(source, arguments, path, per_channel):
    opened = open_model(source)
    calibration, data = (
        Dataset(folder, "the folder", signature(opened.model), source.image).inputs("", silent)
        for folder in (arguments.calibration, arguments.data)
    )
    # This folds BatchNorm, which would otherwise be quantised apart and cost the peer accuracy.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(opened.model.SerializeToString(), options)
    quantize(read_model(path), path, calibration, per_channel=per_channel)
    models = HostModel(read_model(path)), opened.on_host
    pairs = [[next(iter(model.run(inputs).values())) for model in models] for inputs in data]
    agreement = np.mean([actual.argmax() == expected.argmax() for actual, expected in pairs])
    return f"{agreement:.1%}", f"{root_mean_square([distance(*pair) for pair in pairs]):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    timing, comparing = parts.add_parser("speed"), parts.add_parser("accuracy")
    timing.add_argument("folder", type=Path)
    timing.add_argument("--tuned", type=int, nargs="*", default=[128, 256])
    timing.set_defaults(run=speed)
    comparing.add_argument("calibration", type=Path)
    comparing.add_argument("data", type=Path)
    comparing.add_argument("models", nargs="+")
    comparing.add_argument("--device", default="cuda")
    comparing.add_argument("--methods", nargs="+", default=get_args(Method))
    comparing.set_defaults(run=accuracy)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
