"""The models of the L2 and memory benchmarks: random weights, exported into a folder once."""

from pathlib import Path

from gpu.graph.network import buckets
from service.config.settings import ModelSettings, Settings
from service.engine.opened import open_model
from service.models.source import resolve_one
from tests.onnx_models import perceptron, save

REAL = ("resnet18", "resnet50", "efficientnet_b0", "mobilenet_v3_large")


def precision_of(name):
    return "bf16" if name == "mlp" else "fp16"


def path_of(folder, name):
    if (path := Path(folder) / f"{name}.onnx").exists():
        return path
    if name == "mlp":
        return save(perceptron(), path)
    from tests.torch_models import export

    path.parent.mkdir(parents=True, exist_ok=True)
    return export(name, folder, dynamo=False)


def request_for(folder, name, max_rows=1, priority=0):
    settings = Settings(precision=precision_of(name), models={name: ModelSettings(l2_priority=priority)})
    return open_model(resolve_one(str(path_of(folder, name)), settings, "this")).request(buckets(max_rows))


def print_table(title, headings, rows):
    print(f"\n{title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
