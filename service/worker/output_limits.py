"""What a request's outputs cost, and the limits on that."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpu.graph.tensors import Dims
from service.config.settings import Settings
from service.config.units import format_size
from service.ipc.view import ServedModel
from service.protocol.errors import RequestError, check_classes, over_limit
from service.protocol.requests import ParsedRequest
from service.protocol.tensors import DATATYPES
from service.worker.placement import require_room

_ITEM_BYTES = {name: np.dtype(name).itemsize for name in DATATYPES}
# The usual length of an element in JSON, with its comma.
_JSON_BYTES = dict.fromkeys(DATATYPES, 6) | {
    "uint8": 4,
    "int8": 4,
    "float16": 12,
    "float32": 12,
    "float64": 20,
}
_CLASS_BYTES = 128


class OutputCost(NamedTuple):
    """The size of a request's outputs: as tensors, as JSON, and as the number of classes listed."""

    tensor_bytes: int
    json_bytes: int
    classes: int

    @property
    def nbytes(self) -> int:
        return self.tensor_bytes + self.json_bytes + _CLASS_BYTES * self.classes


def checked_cost(
    model: ServedModel, parsed: ParsedRequest, shapes: Mapping[str, Dims], settings: Settings, has_json: bool
) -> OutputCost:
    """Adds up the outputs that have these shapes, and raises a 413 if they are over a limit. One that goes to
    a client's shared memory need only fit there."""
    tensor_bytes = json_bytes = classes = 0
    for spec in model.interface.signature.outputs:
        if not (options := parsed.outputs.get(spec.name)) or (shape := shapes.get(spec.name)) is None:
            continue
        count = math.prod(shape)
        if options.buffer is not None:
            require_room(
                spec.name, options.buffer, count * _ITEM_BYTES[spec.dtype] * (spec.dtype != "object")
            )
            continue
        tensor_bytes += count * _ITEM_BYTES[spec.dtype]
        if options.classes:
            rows = shape[0] if shape and classifies_rows(model, parsed) else 1
            classes += max(rows, min(count, rows * options.classes))
        elif has_json and not options.binary:
            json_bytes += count * _JSON_BYTES[spec.dtype]
    if json_bytes > settings.max_output_size >= tensor_bytes:
        advice = (
            'ask for binary tensors, with "parameters": {"binary_data_output": true} on /infer or '
            "?binary_data_output=true on /image, or use /predict"
        )
        what = f"the outputs would take about {format_size(json_bytes)} as JSON"
        raise over_limit(what, format_size(settings.max_output_size), "--max-output-size", advice)
    if tensor_bytes > settings.max_output_size:
        raise outputs_too_large(format_size(tensor_bytes), settings)
    check_classes(classes, settings.max_classes)
    return OutputCost(tensor_bytes, json_bytes, classes)


def classifies_rows(model: ServedModel, parsed: ParsedRequest) -> bool:
    """Whether classification lists the best values of each row, and not those of the whole output."""
    return model.interface.has_batch_axis if parsed.as_configured else model.takes_rows


def outputs_too_large(size: str, settings: Settings) -> RequestError:
    advice = "send fewer rows or a smaller input, or ask for fewer outputs"
    what = f"the outputs take {size} even as binary tensors"
    return over_limit(what, format_size(settings.max_output_size), "--max-output-size", advice)
