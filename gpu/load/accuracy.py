"""The check at load: the planned programs against ONNX Runtime's answers to the probes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpu.errors import InputError, KernelError, ModelError, OutOfMemoryError
from gpu.graph.probe import Probe, Tensors
from gpu.graph.trace import output_errors
from gpu.kernels.precision import Precision
from gpu.load.diagnosis import Diagnosis
from gpu.plan.planner import ModelRequest
from gpu.plan.program import AccuracyCheck
from gpu.runtime.loaded_program import LoadedProgram
from gpu.runtime.model import ModelInstance

# On the relative L2 error of an output.
TOLERANCE = {
    Precision.FP32: 1e-5,
    Precision.TF32: 5e-3,
    Precision.FP16: 1e-2,
    Precision.BF16: 5e-2,
    Precision.INT8: 5e-2,
}
WIDER = {
    Precision.INT8: Precision.FP16,
    Precision.BF16: Precision.TF32,
    Precision.FP16: Precision.TF32,
    Precision.TF32: Precision.FP32,
}
# In fp32, the error may be this many times what ONNX Runtime's own rounding does to an output.
_ROUNDING_MARGIN = 8
# With 8-bit rounding, it may be this many times what that rounding explains.
_QUANTIZATION_MARGIN = 2
# A diagnosis that fails so leaves the check as it was.
_DIAGNOSIS_ERRORS = (InputError, KernelError, ModelError, OutOfMemoryError)


def check_model(instance: ModelInstance, is_fallback: bool = False) -> AccuracyCheck:
    """Compares every program with its probe, since each has kernels of its own.

    A check that fails in fp32, the last resort, names the first layer that is off.
    """
    request, diagnosis = instance.request, Diagnosis(instance)
    check = judge(request, *max(_errors(instance), default=(0.0, "")), is_fallback)
    with suppress(*_DIAGNOSIS_ERRORS):
        if not check.passed and (found := diagnosis.error_apart_from_decisions()):
            check = replace(check, error=found[0], detail=found[1])
        if not check.passed and _rounds_to_integers(request) and (request.scales or not request.tolerance):
            allowed = _QUANTIZATION_MARGIN * diagnosis.quantization_error()
            check = replace(check, tolerance=max(check.tolerance, allowed if math.isfinite(allowed) else 0))
        if not check.passed and request.precision is Precision.FP32:
            if not request.tolerance:
                allowed = min(_ROUNDING_MARGIN * diagnosis.rounding_error(), TOLERANCE[Precision.FP16])
                check = replace(check, tolerance=max(check.tolerance, allowed))
            if not check.passed:
                check = replace(
                    check, detail=f"{check.detail}, {diagnosis.first_wrong_layer(check.tolerance)}"
                )
    return check


def judge(request: ModelRequest, error: float, detail: str, is_fallback: bool = False) -> AccuracyCheck:
    """The check for an error. A file with float16 inputs or outputs is held to fp16's tolerance at best,
    a quantised one to INT8's, and a fallback to tf32's."""
    probe, precision = request.network.probe, request.precision
    halves = any(array.dtype == "float16" for array in (*probe.inputs.values(), *probe.outputs.values()))
    least = max(TOLERANCE[Precision.FP16] * halves, TOLERANCE[Precision.TF32] * is_fallback)
    least = max(least, TOLERANCE[Precision.INT8] * _rounds_to_integers(request))
    return AccuracyCheck(
        precision.value, error, request.tolerance or max(TOLERANCE[precision], least), probe.is_users, detail
    )


def describe_failure(check: AccuracyCheck) -> str:
    advice = "" if check.on_sample else "; give --sample-input to check on real data in place of noise"
    limit = f"the tolerance is {check.tolerance:g}"
    return f"it fails its check in {check.precision}: {check.detail}, and {limit}{advice}"


def _rounds_to_integers(request: ModelRequest) -> bool:
    is_calibrated = request.precision is Precision.INT8 and bool(request.scales)
    return is_calibrated or request.network.folded.is_quantized


def _errors(instance: ModelInstance) -> Iterator[tuple[float, str]]:
    network = instance.request.network
    first = int(bool(network.buckets))
    for probe in (network.probe, *network.other_probes):
        for shapes, loaded in instance.programs.items():
            if all(a[first:] == b[first:] for a, b in zip(shapes, probe.shapes, strict=True)):
                for where, actual, expected in _runs(loaded, probe, network.buckets):
                    for name, error in output_errors(network.folded, actual, expected).items():
                        yield (
                            error,
                            f"the output {name!r} is off by {error:.2g} {where} {loaded.program.shape}",
                        )


def _runs(
    loaded: LoadedProgram, probe: Probe, buckets: tuple[int, ...]
) -> Iterator[tuple[str, Tensors, Tensors]]:
    """The outputs and their references, for the probe's rows and for the largest bucket's last row."""
    if not buckets:
        yield "at", loaded.infer(probe.inputs), probe.outputs
        return
    batch = loaded.program.batch
    rows = min(batch, probe.shapes[0][0])
    yield "at", loaded.infer(_rows(probe.inputs, slice(rows)), rows), _rows(probe.outputs, slice(rows))
    if batch == buckets[-1] > 1:
        # The rows before it are shifted copies, so that reading a wrong row shows.
        full = {
            name: np.stack([np.roll(x[0], shift) for shift in reversed(range(batch))])
            for name, x in probe.inputs.items()
        }
        with suppress(InputError):
            yield (
                "in the last row of",
                _rows(loaded.infer(full, batch), slice(-1, None)),
                _rows(probe.outputs, slice(1)),
            )


def _rows(tensors: Tensors, taken: slice) -> Tensors:
    return {name: x[taken] for name, x in tensors.items()}
