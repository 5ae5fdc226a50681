"""`convserve check`: a precision's error on real inputs, against ONNX Runtime on the CPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.table import Table

from gpu.errors import NoDeviceError
from gpu.graph.probe import Tensors
from gpu.graph.trace import output_errors
from gpu.load.session import open_session
from gpu.plan.planner import ModelRequest
from gpu.progress import Progress
from gpu.runtime.model import ModelInstance
from gpu.tuning.calibration import MAX_COMPARED_SAMPLES, layer_errors
from gpu.tuning.emulation import Emulator, layer_roundings, root_mean_square
from service.config.settings import Settings
from service.engine.datasets import Dataset
from service.engine.devices import open_device, session_options
from service.engine.opened import open_model
from service.models.source import ModelSource

EMULATED = "emulated on the CPU"
_LISTED_LAYERS = 10


class _Subject(NamedTuple):
    """What is checked: the request as it was loaded, where it runs, and the function that runs it."""

    request: ModelRequest
    device: str
    run: Callable[[Tensors], Tensors]


def run_check(source: ModelSource, settings: Settings, folder: Path, progress: Progress) -> dict[str, Any]:
    """Compares the model in its precision with the file's own arithmetic. An infinite error is None."""
    opened = open_model(source)
    request = opened.request([1], settings, progress)
    dataset = Dataset(folder, "--data", request.network.signature, source.image)
    emulator, errors = Emulator(request.network.folded), defaultdict(list)
    agreements: list[bool] = []
    first: list[Tensors] = []
    with _subject(request, emulator, settings, progress) as subject:
        for inputs in dataset.inputs("Comparing", progress):
            actual, expected = subject.run(inputs), opened.on_host.run(inputs)
            for name, error in output_errors(request.network.folded, actual, expected).items():
                errors[name].append(error)
            agreements += _top1_agreements(actual, expected)
            first += [inputs][: MAX_COMPARED_SAMPLES - len(first)]
    roundings = layer_roundings(subject.request)
    layers = sorted(layer_errors(emulator, roundings, first, progress).items(), key=lambda pair: -pair[1])
    return {
        "model": source.name,
        "precision": subject.request.precision.value,
        "device": subject.device,
        "samples": len(next(iter(errors.values()))),
        "outputs": {
            name: {"error": _finite(root_mean_square(each)), "max_error": _finite(max(each))}
            for name, each in errors.items()
        },
        "top1_agreement": float(np.mean(agreements)) if agreements else None,
        "layers": [
            {"name": name, "math": roundings[name].math.value, "error": _finite(error)}
            for name, error in layers
        ],
    }


def check_report(found: dict[str, Any]) -> list[Table | str]:
    outputs = Table("output", "relative error", "largest", box=box.SIMPLE_HEAD)
    for name, errors in found["outputs"].items():
        outputs.add_row(name, _number(errors["error"]), _number(errors["max_error"]))
    parts: list[Table | str] = [
        "{model} in {precision} ({device}), on {samples:,} inputs".format(**found),
        outputs,
    ]
    if found["top1_agreement"] is not None:
        parts.append(f"The top class is the same for {found['top1_agreement']:.1%} of them.")
    layers = Table("the layers that contribute most", "math", "error alone", box=box.SIMPLE_HEAD)
    for layer in found["layers"][:_LISTED_LAYERS]:
        layers.add_row(layer["name"], layer["math"], _number(layer["error"]))
    return [*parts, layers] if found["layers"] else parts


@contextmanager
def _subject(
    request: ModelRequest, emulator: Emulator, settings: Settings, progress: Progress
) -> Iterator[_Subject]:
    with ExitStack() as stack:
        try:
            gpu = None if settings.devices[0] == "cpu" else stack.enter_context(open_device(settings))
        except NoDeviceError:
            if settings.device != "auto":
                raise
            gpu = None
        if gpu:
            options = replace(session_options(settings), l2_mode="off", check=False, profile=False)
            instance = stack.enter_context(open_session(gpu, [request], options, progress)).instances[
                request.name
            ]
            yield _Subject(instance.request, gpu.description, lambda inputs: _infer(instance, inputs))
            return
        roundings = layer_roundings(request).values()

        def emulate(inputs: Tensors) -> Tensors:
            values = emulator.run(emulator.reference(inputs), roundings)
            return {name: values[name] for name in request.network.folded.outputs}

        yield _Subject(request, EMULATED, emulate)


def _infer(instance: ModelInstance, inputs: Tensors) -> Tensors:
    shapes = tuple(inputs[spec.name].shape for spec in instance.request.network.signature.inputs)
    if not (program := instance.find(shapes)):
        instance.keep(later := instance.plan_shape(shapes))
        program = later.loaded
    return program.infer(inputs)


def _top1_agreements(actual: Tensors, expected: Tensors) -> list[bool]:
    """For each row, whether the top class is the same. Empty unless the one output has scores for classes."""
    [(name, scores), *others] = expected.items()
    if others or scores.dtype.kind != "f" or scores.ndim < 2 or not 1 < scores.shape[1] == scores[0].size:
        return []
    return list(actual[name].argmax(1).ravel() == scores.argmax(1).ravel())


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _number(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"
