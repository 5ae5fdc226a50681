"""Which of cuDNN's engines may be used, in cuDNN's own order."""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from gpu.errors import DeviceError
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan.limits import Limits
from gpu.plan.program import Ranked

# cuDNN's numerical notes, and the reason for which an engine that has one is rejected.
_BANNED_NOTES = {
    "DOWN_CONVERT_INPUTS": "narrows_inputs",
    "REDUCED_PRECISION_REDUCTION": "narrow_accumulator",
    "NONDETERMINISTIC": "nondeterministic",
    "FFT": "fft",
}
# On float32 tensors, a tensor core means TF32.
_BANNED_IN_FP32 = {"TENSOR_CORE": "uses_tf32"} | _BANNED_NOTES


class Engine(Protocol):
    """What cuDNN can tell of one engine for one problem. Each answer costs more than the one before."""

    @property
    def algorithm(self) -> str: ...

    def has_any_note(self, notes: Collection[str]) -> bool: ...

    def workspace_bytes(self) -> int:
        """Raises DeviceError if the engine cannot run the problem."""

    def keeps_nan(self) -> bool: ...


def examine(
    problem: ConvProblem, engines: Sequence[Engine], limits: Limits, probe_nan: bool
) -> Iterator[Ranked]:
    """Each engine in turn, with its needs or the reason against it. Only the NaN probe runs anything."""
    for engine in engines:
        try:
            yield _examine(problem, engine, limits, probe_nan)
        except DeviceError as error:
            yield Ranked("cudnn", engine.algorithm, "unsupported", str(error))


def _examine(problem: ConvProblem, engine: Engine, limits: Limits, probe_nan: bool) -> Ranked:
    name, precision = engine.algorithm, problem.precision
    banned = _BANNED_IN_FP32 if precision is Precision.FP32 else _BANNED_NOTES
    if engine.has_any_note(banned):
        return Ranked(
            "cudnn", name, next(reason for note, reason in banned.items() if engine.has_any_note([note]))
        )
    needed = engine.workspace_bytes()
    if rejection := limits.rejection(name, needed):
        return Ranked("cudnn", name, *rejection, workspace_bytes=needed)
    if probe_nan and problem.activation != "none" and not engine.keeps_nan():
        return Ranked("cudnn", name, "drops_nan")
    exact = precision is Precision.TF32 and not engine.has_any_note(["TENSOR_CORE"])
    return Ranked("cudnn", name, math=(Precision.FP32 if exact else precision).value, workspace_bytes=needed)
