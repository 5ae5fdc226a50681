"""Exports a network, and checks the file against it at a shape that the export did not see."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from gpu.errors import ModelError
from gpu.graph.probe import distance
from service.export.networks import ExportedModule

_EXAMPLE_SIZE, _CHECKED_SIZE = (256, 320), (384, 288)
_TOLERANCE = 1e-2


class _WithTupleOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: ExportedModule) -> None:
        super().__init__()
        self.module, self._run = network.module, network.run

    def forward(self, pixel_values: Any, pixel_mask: Any = None) -> tuple[Any, ...]:
        inputs = (pixel_values,) if pixel_mask is None else (pixel_values, pixel_mask)
        return tuple(self._run(self.module, *inputs).values())


def export(network: ExportedModule, size: tuple[int, int] | None, target: Path) -> None:
    """Writes the file, with a dynamic batch. With no `size`, its height and width are dynamic too."""
    torch.manual_seed(0)
    _keep_lengths_symbolic(network.module)
    example, others = _inputs(network, 2, size or _EXAMPLE_SIZE), _inputs(network, 3, size or _CHECKED_SIZE)
    with torch.no_grad():
        expected = network.run(network.module, *others.values())
        dynamic = torch.export.Dim.DYNAMIC
        axes = {name: dict.fromkeys((0,) if size else (0, 2, 3), dynamic) for name in example}
        torch.onnx.export(
            _WithTupleOutput(network).eval(), tuple(example.values()), target, input_names=list(example),
            output_names=list(expected), dynamic_shapes=axes, external_data=False, verbose=False,
        )  # fmt: skip
    session = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    actual = session.run(None, {name: x.numpy() for name, x in others.items()})
    for (name, wanted), found in zip(expected.items(), actual, strict=True):
        pair = found, wanted.numpy()
        # A detector may rank its queries, and rounding then swaps those that nearly tie.
        first, second = (np.sort(each, 1) if "pred_boxes" in expected else each for each in pair)
        if not (error := distance(first, second)) <= _TOLERANCE:
            raise ModelError(f"the exported {name} is off PyTorch's by {error:.2g}")


def _keep_lengths_symbolic(module: Any) -> None:
    """Gives the network's Python modules a `len` that returns a tensor's first axis as it is. The built-in
    makes an int of it, which would fix the batch size of RT-DETR and its successors."""
    for name in {type(each).__module__ for each in module.modules()}:
        if name.startswith(("timm.", "transformers.")):
            vars(sys.modules[name])["len"] = lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x)


def _inputs(network: ExportedModule, rows: int, size: tuple[int, int]) -> dict[str, Any]:
    """Patches of colour, since the features of noise are the same everywhere."""
    inputs = {
        "pixel_values": torch.nn.functional.interpolate(torch.randn(rows, network.channels, 7, 9), size)
    }
    return inputs | ({"pixel_mask": torch.ones(rows, *size, dtype=torch.int64)} if network.takes_mask else {})
