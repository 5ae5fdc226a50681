"""Widening only the layers that make a model fail its check at load."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gpu.errors import InputError, ModelError
from gpu.kernels.precision import Precision
from gpu.plan.planner import ModelRequest
from gpu.plan.program import AccuracyCheck
from gpu.plan.store.keys import layer_precisions_key
from gpu.plan.store.records import PlanStore
from gpu.progress import Progress
from gpu.tuning.emulation import Emulator, layer_roundings, worst_first

log = logging.getLogger(__name__)

# Each attempt aims at this share of the tolerance.
_MARGINS = (0.7, 0.3)
# Rounding is not what is wrong if its emulation gives less than this share of the error.
_MIN_EXPLAINED = 0.25
_MAX_WIDENED_SHARE = 0.5


@dataclass(frozen=True)
class LayerWidener:
    """Finds the layers to widen, and stores those that passed. `asked` has the requests by name."""

    asked: Mapping[str, ModelRequest]
    store: PlanStore | None
    progress: Progress
    _searches: dict[str, list[dict[str, Precision]]] = field(default_factory=dict)

    def stored(self, name: str) -> ModelRequest:
        """A model's request, with the layers that an earlier load widened."""
        request = self.asked[name]
        key = layer_precisions_key(request)
        record = self.store and (self.store.peek(key) or (self.store.frozen and self.store.outdated(key)))
        return request.with_layers(record, "sensitive") if record else request

    def next_attempt(self, failed: ModelRequest, check: AccuracyCheck) -> ModelRequest | None:
        """The request with some layers wider. None if the whole model must be."""
        request = self.asked[failed.name]
        is_float = (
            request.precision not in (Precision.FP32, Precision.INT8)
            and not request.network.folded.is_quantized
        )
        # A frozen store has kernels only for the plans that were made when it was tuned.
        if not is_float or failed.precision is not request.precision or (self.store and self.store.frozen):
            return None
        if request.name not in self._searches:
            self._searches[request.name] = []
            with suppress(InputError, ModelError):
                self._searches[request.name] = _attempts(request, check, self.progress)
        if not (attempts := self._searches[request.name]):
            return None
        return replace(request, network=failed.network).with_layers(attempts.pop(0), "sensitive")

    def keep(self, passed: ModelRequest) -> None:
        request = self.asked[passed.name]
        widened = {
            name: each
            for name, each in passed.layer_precisions.items()
            if name not in request.layer_precisions
        }
        if widened and passed.name in self._searches:
            log.warning(
                "%s fails its check in %s, so %d of its layers run in %s: %s.",
                *(
                    passed.name,
                    passed.precision,
                    len(widened),
                    next(iter(widened.values())),
                    ", ".join(map(repr, widened)),
                ),
            )
            if self.store:
                self.store.save(layer_precisions_key(request), widened)


def _attempts(request: ModelRequest, check: AccuracyCheck, progress: Progress) -> list[dict[str, Precision]]:
    """Sets of layers to widen, the smallest first."""
    network, roundings = request.network, layer_roundings(request)
    emulator = Emulator(network.folded)
    reference = emulator.reference(
        {name: x[:1] if network.buckets else x for name, x in network.probe.inputs.items()}
    )
    total = emulator.error(reference, roundings.values())
    if total < _MIN_EXPLAINED * min(check.error, 1):
        return []
    errors: dict[str, float] = {}
    for name in (free := [name for name in roundings if name not in request.layer_precisions]):
        errors[name] = emulator.error(reference, [roundings[name]])
        progress("Finding the sensitive layers", len(errors), len(free))
    # The GPU's error and the emulation's are two draws of the same noise.
    ratio = min(1, total / check.error) if math.isfinite(check.error) else 1
    attempts = []
    for limit in (margin * check.tolerance * ratio for margin in _MARGINS):
        layers = worst_first(errors, limit)
        widened = dict.fromkeys(layers, Precision.TF32)
        if (
            emulator.error(reference, layer_roundings(request.with_layers(widened, "sensitive")).values())
            > limit
        ):
            widened = dict.fromkeys(layers, Precision.FP32)
        if 0 < len(layers) <= _MAX_WIDENED_SHARE * len(roundings) and widened not in attempts:
            attempts.append(widened)
    return attempts
