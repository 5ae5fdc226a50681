"""The kernel harness: one problem's operands on a device, for checking and timing its candidates."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from statistics import median

import numpy as np

from gpu.device.interface import NAN_BYTE, Device
from gpu.graph.tensors import Array
from gpu.kernels.launch import Launch, ceil_div, describe
from gpu.kernels.precision import Math
from gpu.kernels.problems import ConvProblem, Operand
from gpu.kernels.reference import BATCHED_INPUTS, expected_outputs, is_quantized, random_operands
from gpu.plan.memory import align
from gpu.providers.interface import Candidate

# The most that any one element may be off, as a share of its own size plus the output's typical size.
_TOLERANCE = {Math.FP32: 2e-5, Math.TF32: 4e-3, Math.TF32X3: 4e-3, Math.FP16: 4e-3, Math.BF16: 3e-2}
_TOLERANCE[Math.INT8] = _TOLERANCE[Math.FP32]
# An 8-bit output counts as having this size, and may be off by one, since its scale is applied in float32.
_INT8_SIZE = 256
# The batch repeats this many different images, so that the reference is quick and still covers every
# element. No tile size is a multiple of it.
_PERIOD = 3
_GUARD_BYTES = 4096
_COMPARED_BLOCK = 4096
_CHAIN = 16
_LARGE_OUTPUT_BYTES = 10_000_000
_REPEATS = 5


@dataclass(frozen=True)
class ReferenceData:
    """Operands and results for `period` images, and after them for the first image with one NaN in it.
    A quantised problem has no NaN."""

    problem: ConvProblem
    period: int
    operands: Mapping[str, Array]
    expected: Mapping[str, Array]

    @classmethod
    def of(cls, problem: ConvProblem) -> "ReferenceData":
        period = min(_PERIOD, problem.x.n)
        operands = random_operands(problem, period + 1)
        for role in operands.keys() & BATCHED_INPUTS:
            operands[role][period] = operands[role][0]
        if not is_quantized(problem):
            # In the middle, and on an even row and column so that a stride of 2 meets it.
            operands["x"][(period, *(length // 4 * 2 for length in operands["x"].shape[1:]))] = np.nan
        expected = {
            role: array.astype(np.float32) for role, array in expected_outputs(problem, operands).items()
        }
        return cls(problem, period, operands, expected)


def tolerance(problem: ConvProblem) -> float:
    if problem.types.y == "int8":
        return 1.01 / _INT8_SIZE
    narrowed = problem.operands()["y"].dtype == "float16"
    return max(_TOLERANCE[problem.math], _TOLERANCE[Math.FP16] if narrowed else 0)


def comparison(output: Operand, period: int = 1, first: int = 0) -> Launch:
    length, scalar = output.size // output.dims[0], Operand((1,), "float32")
    return describe(
        "compare",
        ".compare.compare",
        (ceil_div(length, _COMPARED_BLOCK), output.dims[0]),
        {"actual": output, "expected": scalar, "floor": scalar, "worst": scalar},
        {"length": length, "period": period, "first": first},
        {"BLOCK": _COMPARED_BLOCK},
    )


def bit_comparison(nbytes: int) -> Launch:
    data, grid = Operand((nbytes,), "uint8"), (ceil_div(nbytes, _COMPARED_BLOCK),)
    operands = {"actual": data, "expected": data, "differs": Operand((1,), "int32")}
    sizes, constants = {"length": nbytes}, {"BLOCK": _COMPARED_BLOCK}
    return describe(
        "compare_bits", ".compare.compare_bits", grid, operands, sizes, constants, unaligned=("actual",)
    )


class KernelHarness:
    """Runs candidates on reference data. Its device memory lasts until `stack` closes."""

    def __init__(self, device: Device, reference: ReferenceData, stack: ExitStack) -> None:
        self._device, self._reference, self._problem = device, reference, reference.problem
        self._operands = {role: operand.with_gaps for role, operand in reference.problem.operands().items()}
        self._stack, self._stream = stack, stack.enter_context(device.stream())
        self._addresses: dict[str, int] = {}
        self._inputs = {role: self._with_gaps(role, array) for role, array in reference.operands.items()}
        for role, array in self._inputs.items():
            if role in BATCHED_INPUTS:
                self._addresses[role] = self._upload(array[: reference.period], self._operands[role].nbytes)
            else:
                self._addresses[role] = self._upload(array)
        self._expected: dict[str, dict[str, int]] = {}
        for role, array in reference.expected.items():
            self._addresses[role] = stack.enter_context(
                device.memory(self._operands[role].nbytes + _GUARD_BYTES)
            )
            is_int8 = self._operands[role].dtype == "int8"
            size = _INT8_SIZE if is_int8 else np.sqrt(np.mean(np.square(array[0])))
            floor = np.array([size or 1], np.float32)
            self._expected[role] = {
                "expected": self._upload(self._with_gaps(role, array)),
                "floor": self._upload(floor),
            }
        self._worst = stack.enter_context(device.memory(4))

    @contextmanager
    def scratch(self, candidate: Candidate) -> Iterator[dict[str, int]]:
        """Gives the addresses to run a candidate on, with a poisoned workspace of its own."""
        counter_bytes = align(4 * candidate.launch.counters) if candidate.launch else 0
        with self._device.memory(counter_bytes + candidate.workspace_bytes + 1) as base:
            self._stream.fill(base, NAN_BYTE, counter_bytes + candidate.workspace_bytes + 1)
            self._stream.fill(base, 0, max(1, counter_bytes))
            yield self._addresses | {"ahead": base, "arrivals": base, "workspace": base + counter_bytes}

    def errors(self, candidate: Candidate, addresses: Mapping[str, int]) -> tuple[float, float]:
        """The worst error on finite data, and with one NaN in the input. Infinity if NaN is where it should
        not be, is missing where it should be, or if the kernel wrote past an output's end."""
        call, x = self._stream.bind(self._problem, candidate, addresses), self._inputs["x"]
        results = []
        for first in (self._reference.period, 0):
            self._stream.write(addresses["x"], x[first])
            for role, expected in self._reference.expected.items():
                # Not NaN when NaN is expected, so that writing nothing cannot pass for keeping it.
                has_gaps = self._operands[role].dims[-1] > expected.shape[-1]
                self._stream.fill(
                    addresses[role], 0x55 if first and not has_gaps else NAN_BYTE, self._operands[role].nbytes
                )
                self._stream.fill(addresses[role] + self._operands[role].nbytes, NAN_BYTE, _GUARD_BYTES)
            call()
            results.append(self._compare(first))
        return results[1], results[0]

    def time_us(self, candidate: Candidate, addresses: Mapping[str, int]) -> float:
        """A candidate's time as in a network: in a graph, after another kernel, with its weights cached."""
        length = _CHAIN // 4 if self._operands["y"].nbytes > _LARGE_OUTPUT_BYTES else _CHAIN
        with closing(
            self._stream.capture([self._stream.bind(self._problem, candidate, addresses)] * length)
        ) as chain:
            return median(self._stream.time(chain.replay, _REPEATS)) / length

    def _compare(self, first: int) -> float:
        stream, worst = self._stream, np.zeros(1, np.float32)
        guards = np.zeros((len(self._expected), _GUARD_BYTES), np.uint8)
        stream.fill(self._worst, 0, 4)
        for guard, (role, addresses) in zip(guards, self._expected.items(), strict=True):
            launch = comparison(self._operands[role], self._reference.period, first)
            pointers = addresses | {"actual": self._addresses[role], "worst": self._worst}
            stream.bind_launch(launch, pointers)()
            stream.read(self._addresses[role] + self._operands[role].nbytes, guard)
        stream.read(self._worst, worst)
        stream.synchronize()
        return float(worst[0]) if (guards == NAN_BYTE).all() else np.inf

    def _with_gaps(self, role: str, array: Array) -> Array:
        """An array with NaN in the channels of other tensors, which must be neither read nor written."""
        gap = self._operands[role].dims[-1] - array.shape[-1]
        fill = np.uint8(NAN_BYTE).view(np.int8) if self._operands[role].dtype == "int8" else np.nan
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, gap)], constant_values=fill) if gap else array

    def _upload(self, array: Array, nbytes: int = 0) -> int:
        """Uploads an array, repeated on the device until it fills `nbytes`."""
        array, total = np.ascontiguousarray(array), nbytes or array.nbytes
        address = self._stack.enter_context(self._device.memory(total))
        self._stream.write(address, array)
        filled = array.nbytes
        while filled < total:
            self._stream.copy([(address + filled, address, min(filled, total - filled))])
            filled *= 2
        return address
