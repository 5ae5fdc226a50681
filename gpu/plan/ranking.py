"""Choosing a convolution's kernel from cuDNN's own ranking, with no timing."""

from collections.abc import Collection, Sequence
from typing import Protocol

from gpu.errors import DeviceError
from gpu.kernels import implicit_gemm
from gpu.kernels.precision import Precision
from gpu.kernels.problems import ConvProblem
from gpu.plan.program import Choice, Ranked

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


def choose_convolution(problem: ConvProblem, engines: Sequence[Engine], workspace_limit: int) -> Choice:
    """The first acceptable engine, or else the plain Triton kernel."""
    plain = implicit_gemm.plain(problem)
    ranking = [Ranked("cudnn", engine.algorithm) for engine in engines] + [Ranked("triton", plain.algorithm)]
    for index, engine in enumerate(engines):
        if rejection := _rejection(engine, problem, workspace_limit):
            ranking[index] = Ranked("cudnn", engine.algorithm, *rejection)
            continue
        exact = problem.precision is Precision.TF32 and not engine.has_any_note(["TENSOR_CORE"])
        math = Precision.FP32 if exact else problem.precision
        return Choice("cudnn", engine.algorithm, math.value, engine.workspace_bytes(), None, tuple(ranking))
    return Choice("triton", plain.algorithm, problem.precision.value, 0, plain, tuple(ranking))


def _rejection(engine: Engine, problem: ConvProblem, workspace_limit: int) -> tuple[str, str | None] | None:
    banned = _BANNED_IN_FP32 if problem.precision is Precision.FP32 else _BANNED_NOTES
    if engine.has_any_note(banned):
        return next(reason for note, reason in banned.items() if engine.has_any_note([note])), None
    try:
        if (needed := engine.workspace_bytes()) > workspace_limit:
            return "workspace", f"needs {needed} bytes, and the limit is {workspace_limit}"
        if problem.activation != "none" and not engine.keeps_nan():
            return "drops_nan", None
    except DeviceError as error:
        return "unsupported", str(error)
    return None
