"""Calibration: each tensor's range on real inputs, and what each layer loses in INT8. It needs no GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpu.graph.probe import Tensors
from gpu.graph.trace import floats
from gpu.kernels.precision import Math
from gpu.plan.calibration import Calibration, Method, calibrated_tensors, with_ranges
from gpu.plan.planner import ModelRequest
from gpu.progress import Progress
from gpu.tuning.emulation import Emulator, Rounding, layer_roundings, root_mean_square
from gpu.tuning.ranges import Histogram

# Each of these inputs costs about half a run of the model for every layer.
MAX_COMPARED_SAMPLES = 4


def calibrate(
    request: ModelRequest, samples: Iterable[Tensors], method: Method, data: str, progress: Progress
) -> Calibration:
    """Calibrates a model on the samples, of which there must be one at least. `data` identifies them."""
    emulator, names = Emulator(request.network.folded), sorted(calibrated_tensors(request.network))
    histograms: dict[str, Histogram] = defaultdict(Histogram)
    compared, count = [], 0
    for count, inputs in enumerate(samples, 1):
        values = emulator.reference(inputs)
        for name, x in floats({name: values.get(name) for name in names}).items():
            histograms[name].add(x)
        compared += [inputs] if count <= MAX_COMPARED_SAMPLES else []
    ranges = {name: histogram.range(method) for name, histogram in histograms.items() if histogram.is_finite}
    everything = with_ranges(replace(request, layer_precisions={}), ranges)
    roundings = {name: each for name, each in layer_roundings(everything).items() if each.math is Math.INT8}
    errors = layer_errors(emulator, roundings, compared, progress)
    return Calibration(method, data, count, ranges, {n: e for n, e in errors.items() if math.isfinite(e)})


def layer_errors(
    emulator: Emulator, roundings: Mapping[str, Rounding], samples: Sequence[Tensors], progress: Progress
) -> dict[str, float]:
    """The error in the outputs from each layer's rounding alone. A tensor counts for its first reader."""
    alone, seen = {}, set[str]()
    for name, rounding in roundings.items():
        alone[name] = rounding._replace(stored=tuple(pair for pair in rounding.stored if pair[0] not in seen))
        seen.update(tensor for tensor, _ in rounding.stored)
    errors: dict[str, list[float]] = defaultdict(list)
    for index, inputs in enumerate(samples):
        reference = emulator.reference(inputs)
        for done, (name, rounding) in enumerate(alone.items(), index * len(alone) + 1):
            errors[name].append(emulator.error(reference, [rounding]))
            progress("Measuring each layer's error", done, len(samples) * len(alone))
    return {name: float(f"{root_mean_square(each):.3g}") for name, each in errors.items()}
