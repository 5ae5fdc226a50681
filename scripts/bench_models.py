"""The models of the L2, memory and INT8 benchmarks: random weights, exported into a folder once.

NAME-int8 is calibrated on random inputs, and NAME-qdq is from ONNX Runtime's quantizer with its defaults.
"""

from pathlib import Path

import numpy as np
import onnx

from gpu.graph.network import buckets
from service.config.settings import ModelSettings, Settings
from service.engine.opened import open_model
from service.models.source import resolve_one
from tests.onnx_models import perceptron, quantize, random_inputs, save

REAL = ("resnet18", "resnet50", "efficientnet_b0", "mobilenet_v3_large")


def precision_of(name):
    return "bf16" if name == "mlp" else "int8" if name.endswith(("-int8", "-qdq")) else "fp16"


def path_of(folder, name):
    if (path := Path(folder) / f"{name}.onnx").exists():
        return path
    if name == "mlp":
        return save(perceptron(), path)
    if name.endswith(("-int8", "-qdq")):
        model = onnx.load(path_of(folder, name.rpartition("-")[0]))
        samples = [random_inputs(model, 1, seed) for seed in range(8)]
        if name.endswith("-qdq"):
            return quantize(model, path, samples)
        path.with_suffix("").mkdir(exist_ok=True)
        for index, sample in enumerate(samples):
            np.savez(path.with_suffix("") / f"{index}.npz", **sample)
        return save(model, path)
    from tests.torch_models import export

    path.parent.mkdir(parents=True, exist_ok=True)
    return export(name, folder, dynamo=False)


def request_for(folder, name, max_rows=1, priority=0, batches=()):
    path = path_of(folder, name)
    own = ModelSettings(
        l2_priority=priority, calibration=path.with_suffix("") if name.endswith("-int8") else None
    )
    settings = Settings(precision=precision_of(name), plan_store=Path(folder, "plans"), models={name: own})
    return open_model(resolve_one(str(path), settings, "this")).request(
        batches or buckets(max_rows), settings
    )


def print_table(title, headings, rows):
    print(f"\n{title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
