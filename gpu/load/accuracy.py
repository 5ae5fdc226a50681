"""The check at load: the planned programs against ONNX Runtime's answers to the probe."""

import logging
from collections.abc import Sequence

from gpu.graph.probe import distance
from gpu.kernels.precision import Precision
from gpu.plan.planner import ModelRequest
from gpu.plan.program import AccuracyCheck
from gpu.runtime.model import ModelInstance

log = logging.getLogger(__name__)

# On the relative L2 error of an output.
TOLERANCE = {Precision.FP32: 1e-5, Precision.TF32: 5e-3, Precision.FP16: 1e-2, Precision.BF16: 5e-2}
# A detector finds nothing in noise. Its scores are then all but 0, and their relative error means nothing.
_MIN_SIGMOID = 0.05


def check_model(instance: ModelInstance) -> AccuracyCheck:
    """Compares every bucket with the probe, since each has kernels of its own."""
    network, worst = instance.request.network, (0.0, "")
    probe = network.probe
    sigmoids = {node.outputs[0] for node in network.folded.nodes if node.op_type == "Sigmoid"}
    for shapes, loaded in instance.programs.items():
        rows = min(loaded.program.batch, probe.shapes[0][0]) if network.buckets else None
        if any(a[bool(rows) :] != b[bool(rows) :] for a, b in zip(shapes, probe.shapes, strict=True)):
            continue
        taken = slice(rows) if rows else ...
        outputs = loaded.infer({name: array[taken] for name, array in probe.inputs.items()}, rows)
        for name, actual in outputs.items():
            error = distance(actual, probe.outputs[name][taken], _MIN_SIGMOID * (name in sigmoids))
            worst = max(
                worst, (error, f"the output {name!r} is off by {error:.2g} at {loaded.program.shape}")
            )
    return judge(instance.request, *worst)


def judge(request: ModelRequest, error: float, detail: str) -> AccuracyCheck:
    """The check for an error. A file with float16 inputs or outputs is held to fp16's tolerance at best."""
    probe, precision = request.network.probe, request.precision
    halves = any(array.dtype == "float16" for array in (*probe.inputs.values(), *probe.outputs.values()))
    tolerance = request.tolerance or max(TOLERANCE[precision], TOLERANCE[Precision.FP16] * halves)
    return AccuracyCheck(precision.value, error, tolerance, probe.is_users, detail)


def must_widen(request: ModelRequest, checks: Sequence[AccuracyCheck]) -> bool:
    """Whether a model failed its check in a 16-bit precision, and moves to tf32. Any failure is logged."""
    for check in checks:
        if not check.passed:
            narrow = request.precision.math.itemsize == 2
            outcome = "It runs in tf32 instead" if narrow else "It is served all the same"
            advice = (
                "" if check.on_sample else "; give --sample-input to check on real data in place of noise"
            )
            log.warning(
                "%s fails its check in %s: %s, and the tolerance is %g. %s%s.",
                *(request.name, check.precision, check.detail, check.tolerance, outcome, advice),
            )
            return narrow
    return False
