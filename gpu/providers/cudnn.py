"""The provider of cuDNN's engines, in cuDNN's own order. Its calls to the library go through the target."""

from collections.abc import Iterable
from dataclasses import replace

from gpu.errors import DeviceError
from gpu.kernels.launch import Chip
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Problem, Trait
from gpu.providers.interface import Candidate, Provider, Target

# cuDNN's numerical notes, and the reason for which an engine that has one is rejected.
_BANNED_NOTES = {
    "DOWN_CONVERT_INPUTS": "narrows_inputs",
    "REDUCED_PRECISION_REDUCTION": "narrow_accumulator",
    "NONDETERMINISTIC": "nondeterministic",
    "FFT": "fft",
}
# On float32 tensors, a tensor core means TF32.
_BANNED_IN_FP32 = {"TENSOR_CORE": "uses_tf32"} | _BANNED_NOTES
# cuDNN compiles each engine that has INT8, SiLU or LeakyReLU, for 0.35 s. Smaller layers would not repay it.
_MIN_COMPILED_OPERATIONS = 15e9
_COMPILED_ENGINE = "eng4_"
_FEATURES = {Trait.PITCHED, Trait.FORMULA, Trait.INT8}


class CudnnProvider(Provider):
    is_costly = True

    def priority(self, problem: Problem, chip: Chip) -> int:
        """First where it is the faster, or where nothing was measured; else last."""
        if not isinstance(problem, ConvProblem):
            return 0
        return 2 if is_faster(problem) or not has_rules(problem, chip) else -1

    def candidates(self, problem: Problem, target: Target) -> Iterable[Candidate]:
        if not isinstance(problem, ConvProblem) or problem.features - _FEATURES:
            return ()
        if problem.math is Math.INT8 and problem.residual:
            return ()
        # Some engines accept a residual with strides of its own, and read it with the output's.
        if problem.residual and problem.pitch.residual != problem.pitch.y:
            return ()
        if problem.has(Trait.FORMULA) and leaky_slope(problem) is None:
            return ()
        is_compiled = problem.math is Math.INT8 or problem.activation not in ("none", "relu")
        if is_compiled and problem.operations < _MIN_COMPILED_OPERATIONS and not _is_thin_slice(problem):
            return ()
        names = [engine.algorithm for engine in target.cudnn_engines(problem)]
        if _is_thin_slice(problem):
            compiled = [name for name in names if name.startswith(_COMPILED_ENGINE)]
            names = compiled if compiled or problem.math.itemsize == 2 else names
        return [Candidate("cudnn", name) for name in names]

    def examine(self, problem: Problem, candidate: Candidate, target: Target, probe_nan: bool) -> Candidate:
        assert isinstance(problem, ConvProblem)
        engine = next(each for each in target.cudnn_engines(problem) if each.algorithm == candidate.algorithm)
        banned = _BANNED_IN_FP32 if problem.math is Math.FP32 else _BANNED_NOTES
        try:
            if engine.has_any_note(banned):
                return candidate.rejecting(
                    next(banned[note] for note in banned if engine.has_any_note([note]))
                )
            built = target.screen(problem, replace(candidate, workspace_bytes=engine.workspace_bytes()))
            if built.rejected:
                return built
            has_nan = problem.activation != "none" and problem.math is not Math.INT8
            if probe_nan and has_nan and not engine.keeps_nan():
                return candidate.rejecting("drops_nan")
            is_exact = problem.math is Math.TF32 and not engine.has_any_note(["TENSOR_CORE"])
        except DeviceError as error:
            return candidate.rejecting("unsupported", str(error))
        return replace(built, math=(Math.FP32 if is_exact else problem.math).value)


def leaky_slope(problem: ConvProblem) -> float | None:
    """The negative slope, if the activation is a LeakyReLU of the sum and any residual."""
    steps = (("add", 0, 1), ("leaky", 3, 2)) if problem.residual else (("leaky", 0, 1),)
    if isinstance(problem.activation, str) or problem.vectors or problem.activation.steps != steps:
        return None
    return problem.activation.numbers[0]


def has_rules(problem: ConvProblem, chip: Chip) -> bool:
    """Whether the heuristic's rules were measured for such a problem: on Hopper, with tensor cores."""
    return chip.arch == 90 and problem.math is not Math.FP32


def is_faster(problem: ConvProblem) -> bool:
    """Whether cuDNN beats convserve's kernels on an H100. It has the higher peak, but starts more slowly
    and streams less well."""
    if problem.activation == "silu":
        return False
    c, k, work = problem.x.c, problem.out_channels, problem.operations * max(1, problem.math.itemsize // 2)
    if problem.math is Math.INT8:
        return c >= (256 if problem.window.taps > 1 else 1024) and k >= 256
    if c == 4 or _is_thin_slice(problem):
        return True
    is_16_bit = problem.math.itemsize == 2
    if problem.window.taps > 1:
        # Its precompiled engines are slow if few output channels do not fill a tile, or are a slice.
        if k < 16 or (k <= 96 and c > 64 and (problem.pitches or k % 64)):
            return False
        return work >= (10e9 if c <= 64 else 1.5e9) and not (
            is_16_bit and c < 64 and problem.has(Trait.FORMULA)
        )
    if not is_16_bit and not problem.pitches and work >= 4e9 and c >= 256 and k >= 128:
        return True
    return work >= 6e9 and (min(c, k) >= 256 or (c >= 512 and k > 128 and not problem.pitches))


def _is_thin_slice(problem: ConvProblem) -> bool:
    """Whether a large image gets a few more channels, as in a dense block, where compiled engines win."""
    is_thin = problem.window.taps > 1 and 32 <= problem.out_channels <= 64 <= problem.x.c
    is_float = problem.math not in (Math.INT8, Math.FP32) and problem.activation != "silu"
    return is_thin and is_float and bool(problem.pitches) and problem.y.pixels >= 1 << 17


PROVIDER = CudnnProvider()
