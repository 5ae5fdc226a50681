"""Exports a network, and checks the file against it at a shape that the export did not see."""

from pathlib import Path
from typing import Any

import onnxruntime
import torch

from gpu.errors import ModelError
from gpu.graph.probe import distance
from service.export.networks import Network

_EXAMPLE_SIZE, _CHECKED_SIZE = (256, 320), (384, 288)
_TOLERANCE = 1e-2


class _WithTupleOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module, self._run = network.module, network.run

    def forward(self, pixel_values: Any, pixel_mask: Any = None) -> tuple[Any, ...]:
        inputs = (pixel_values,) if pixel_mask is None else (pixel_values, pixel_mask)
        return tuple(self._run(self.module, *inputs).values())


def export(network: Network, size: tuple[int, int] | None, target: Path) -> None:
    """Writes the file, with a dynamic batch. With no `size`, its height and width are dynamic too."""
    torch.manual_seed(0)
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
        if not (error := distance(found, wanted.numpy())) <= _TOLERANCE:
            raise ModelError(f"the exported {name} is off PyTorch's by {error:.2g}")


def _inputs(network: Network, rows: int, size: tuple[int, int]) -> dict[str, Any]:
    inputs = {"pixel_values": torch.rand(rows, network.channels, *size)}
    return inputs | ({"pixel_mask": torch.ones(rows, *size, dtype=torch.int64)} if network.takes_mask else {})
