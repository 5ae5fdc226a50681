"""Formulas of real numbers, rewritten for operands that are stored as 8 bits.

Scales and zero points are carried along as factors and constants, and are applied only where a step needs a
real number. So `relu(sums + residual)` from and to 8 bits takes two multiply-adds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpu.graph.formula import Composer, Formula, Instruction
from gpu.graph.tensors import Quantization

# What a problem has in place of each factor and constant, so that layers of one shape stay one problem.
_FACTOR, _CONSTANT = 0.75, 0.25
_SUMS = 0, 0


class Requantized(NamedTuple):
    """A rewritten formula. Its `template` has placeholders for the numbers that come from scales. Its first
    input is to be multiplied by `factor`, and `constant` added, before it."""

    formula: Formula
    template: Formula
    factor: float = 1.0
    constant: float = 0.0


class _Linear(NamedTuple):
    """A sum of values times factors, and a constant. If it `is_rectified`, a ReLU is still to come.

    One that has a `quantization` is a single 8-bit term, which is the rounding of `unrounded`.
    """

    terms: tuple[tuple[Instruction, float], ...]
    constant: float = 0.0
    is_rectified: bool = False
    quantization: Quantization | None = None
    unrounded: Instruction | None = None


def requantize_map(
    formula: Formula, inputs: Sequence[Quantization | None], output: Quantization | None
) -> Formula:
    """The formula for an elementwise kernel. It divides where ONNX does, and rounds an 8-bit result."""
    return _Rewriter(formula, inputs, is_map=True).run(output).formula


def requantize_epilogue(
    formula: Formula, inputs: Sequence[Quantization | None], output: Quantization | None, has_scale: bool
) -> Requantized:
    """The formula for a kernel that rounds as it stores. One that `has_scale` for its sums takes their
    factor and constant into that and its bias."""
    return _Rewriter(formula, inputs, has_scale=has_scale).run(output)


class _Rewriter:
    def __init__(
        self,
        formula: Formula,
        inputs: Sequence[Quantization | None],
        is_map: bool = False,
        has_scale: bool = False,
    ) -> None:
        self._formula, self._is_map, self._has_scale = formula, is_map, has_scale
        self._inputs = [*inputs, *[None] * (formula.inputs - len(inputs))]
        # The new numbers are inputs until the end, since a composer would merge those that are equal.
        self._composer = Composer(range(formula.inputs))
        self._numbers: list[tuple[float, float]] = []
        self._folded: tuple[float, float] | None = None
        self._computed: dict[_Linear, Instruction] = {}

    def run(self, output: Quantization | None) -> Requantized:
        formula = self._formula
        if not (output or any(self._inputs) or any(step[0] == "fake_quantize" for step in formula.steps)):
            return Requantized(formula, formula)
        values: list[_Linear | float] = [
            _stored(self._composer.input(index), quantization)
            for index, quantization in enumerate(self._inputs)
        ]
        values += formula.numbers
        for function, *indices in formula.steps:
            values.append(self._step(function, [values[index] for index in indices]))
        if output:
            rounded = self._rounded(self._linear(values[-1]), output, divides=False)
            answer = (not self._is_map and rounded.unrounded) or rounded.terms[0][0]
        else:
            answer = self._real(values[-1])
        rewritten, _ = self._composer.finish(answer)
        real, template = (
            Formula(
                formula.inputs, (*(pair[side] for pair in self._numbers), *rewritten.numbers), rewritten.steps
            )
            for side in (0, 1)
        )
        return Requantized(real, template, *(self._folded or ()))

    def _step(self, function: str, arguments: Sequence[_Linear | float]) -> _Linear:
        match function, arguments:
            case "fake_quantize", [x, float(scale), float(zero)]:
                return self._rounded(self._linear(x), Quantization(scale, int(zero)), divides=self._is_map)
            case "same", [x]:
                return self._linear(x)
            case "relu", [_Linear(terms, constant)]:
                return _Linear(terms, constant, is_rectified=True)
            case "add", [_Linear() as a, _Linear() as b] if (a.quantization or b.quantization) and not (
                a.is_rectified or b.is_rectified
            ):
                return _Linear(a.terms + b.terms, a.constant + b.constant)
        return _stored(self._composer.step(function, *map(self._real, arguments)), None)

    def _rounded(self, x: _Linear, quantization: Quantization, divides: bool) -> _Linear:
        if x.quantization == quantization:
            return x
        step, (scale, zero) = self._composer.step, quantization
        if divides:
            whole = step("round", step("div_rn", self._real(x), self._number(scale, _FACTOR)))
            steps = step("add", whole, self._number(zero, _CONSTANT))
        else:
            terms = tuple((value, factor / scale) for value, factor in x.terms)
            steps = self._sum(_Linear(terms, x.constant / scale + zero))
            # Saturation alone is the ReLU of a tensor whose zero point is the lowest value.
            if x.is_rectified and zero > -128:
                steps = step("maximum", steps, self._number(zero, _CONSTANT)) if zero else step("relu", steps)
        return _stored(step("saturate", steps), quantization)._replace(unrounded=steps)

    def _real(self, x: _Linear | float) -> Instruction:
        if not isinstance(x, _Linear):
            return self._composer.number(x)
        if x not in self._computed:
            step = self._composer.step
            if x.quantization and self._is_map:
                centred = step("sub", x.terms[0][0], self._number(x.quantization.zero_point, _CONSTANT))
                total = step("mul", centred, self._number(x.quantization.scale, _FACTOR))
            else:
                total = self._sum(x)
            self._computed[x] = step("relu", total) if x.is_rectified else total
        return self._computed[x]

    def _sum(self, x: _Linear) -> Instruction:
        step, terms, constant = self._composer.step, list(x.terms), x.constant
        for index, (value, factor) in enumerate(terms):
            if self._has_scale and value == _SUMS:
                self._folded = scale, shift = self._folded or (factor, constant)
                terms[index], constant = (value, factor / scale), constant - shift * (factor / scale)
        total = self._number(constant, _CONSTANT) if constant else None
        for value, factor in terms:
            is_integer = value[0] == 0 and self._inputs[value[1]]
            term = (
                value if factor == 1 and not is_integer else step("mul", value, self._number(factor, _FACTOR))
            )
            total = step("add", term, total) if total else term
        assert total
        return total

    def _linear(self, x: _Linear | float) -> _Linear:
        return x if isinstance(x, _Linear) else _stored(self._real(x), None)

    def _number(self, value: float, placeholder: float) -> Instruction:
        self._numbers.append((float(value), placeholder))
        return self._composer.input(self._formula.inputs + len(self._numbers) - 1)


def _stored(value: Instruction, quantization: Quantization | None) -> _Linear:
    scale, zero = quantization or (1.0, 0)
    return _Linear(((value, scale),), -zero * scale, quantization=quantization)
