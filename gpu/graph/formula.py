"""Elementwise arithmetic as data, which a kernel unrolls when it is compiled."""

import ast
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

# A function's name, and the indices of its arguments among the values.
Instruction = tuple[Any, ...]
_Input = TypeVar("_Input", bound=Hashable)

_SYMBOLS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.USub: "neg",
    ast.Lt: "less", ast.LtE: "at_most", ast.Eq: "equal",
    ast.BitAnd: "both", ast.BitOr: "either", ast.Invert: "opposite",
}  # fmt: skip


class Formula(NamedTuple):
    """A straight-line program over the elements of some tensors.

    Its values are its inputs, then its numbers, then the result of each step; the last is the answer.
    Kernels are compiled for the steps and take the numbers at launch, so layers share a compilation.
    `fetch(x, i, j, …)` and `take(x, i, j, …)` read input x at indices of their own, along its last axes.
    `fake_quantize(x, scale, zero_point)` rounds x as 8 bits would. The plan replaces it with other steps.
    """

    inputs: int
    numbers: tuple[float, ...] = ()
    steps: tuple[Instruction, ...] = ()

    @property
    def fetched(self) -> dict[int, int]:
        """The inputs that are read at indices, and how many indices each takes."""
        return {step[1]: len(step) - 2 for step in self.steps if step[0] in ("fetch", "take")}


COPY = Formula(1)


class Composer(Generic[_Input]):
    """Joins formulas into one, in which nothing is read or computed twice. A value is a handle."""

    def __init__(self, inputs: Sequence[_Input] = ()) -> None:
        self._inputs = {key: index for index, key in enumerate(inputs)}
        self._numbers: dict[str, int] = {}
        self._steps: dict[Instruction, int] = {}
        self._sigmoids: dict[Instruction, Instruction] = {}

    def input(self, key: _Input) -> Instruction:
        return 0, self._inputs.setdefault(key, len(self._inputs))

    def number(self, value: float) -> Instruction:
        return 1, self._numbers.setdefault(float(value).hex(), len(self._numbers))

    def step(self, function: str, *arguments: Instruction) -> Instruction:
        if function in ("add", "mul"):
            arguments = tuple(sorted(arguments))
        if function == "mul" and self._sigmoids.get(arguments[1]) == arguments[0]:
            function, arguments = "silu", arguments[:1]
        handle = 2, self._steps.setdefault((function, *arguments), len(self._steps))
        if function == "sigmoid":
            self._sigmoids[handle] = arguments[0]
        return handle

    def apply(self, formula: Formula, arguments: Sequence[Instruction]) -> Instruction:
        values = [*arguments, *map(self.number, formula.numbers)]
        for function, *indices in formula.steps:
            values.append(self.step(function, *[values[index] for index in indices]))
        return values[-1]

    def finish(self, answer: Instruction) -> tuple[Formula, list[_Input]]:
        """The formula for an answer, without the steps that it does not need, and its inputs in order."""
        needed, kept = {answer}, []
        for step, index in reversed(self._steps.items()):
            if (2, index) in needed:
                needed.update(step[1:])
                kept.append(((2, index), step))
        kept.reverse()
        handles = [(0, i) for i in self._inputs.values()] + [(1, i) for i in self._numbers.values()]
        place = {handle: index for index, handle in enumerate(handles + [handle for handle, _ in kept])}
        steps = [(step[0], *[place[argument] for argument in step[1:]]) for _, step in kept]
        if place[answer] != len(place) - 1:
            steps.append(("same", place[answer]))
        numbers = tuple(map(float.fromhex, self._numbers))
        return Formula(len(self._inputs), numbers, tuple(steps)), list(self._inputs)


@cache
def parse(text: str, names: tuple[str, ...]) -> Formula:
    """Parses a Python expression over `names`, whose functions are those of `gpu.kernels.jit.formula`."""
    composer = Composer(names)

    def visit(node: ast.expr) -> Instruction:
        match node:
            case ast.Name(name) if name in names:
                return composer.input(name)
            case ast.Constant(int() | float() as value):
                return composer.number(value)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                return composer.step(_SYMBOLS[type(symbol)], visit(left), visit(right))
            case ast.UnaryOp(sign, operand):
                return composer.step(_SYMBOLS[type(sign)], visit(operand))
            case ast.Call(ast.Name(function), arguments):
                return composer.step(function, *map(visit, arguments))
        raise ValueError(f"{ast.unparse(node)!r} cannot be part of a formula")

    return composer.finish(visit(ast.parse(text, mode="eval").body))[0]


@lru_cache(4096)
def bind(text: str, names: tuple[str, ...], arguments: tuple[int | str, ...]) -> Formula:
    """Parses an expression, with an input's index or a number from `float.hex` for each of its names."""
    composer = Composer[int]()
    handles = [
        composer.number(float.fromhex(a)) if isinstance(a, str) else composer.input(a) for a in arguments
    ]
    return composer.finish(composer.apply(parse(text, names), handles))[0]
