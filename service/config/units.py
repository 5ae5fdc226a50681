"""Parses sizes and durations, which always carry a unit, and shapes."""

import re
from collections.abc import Mapping

_BYTES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "kB": 10**3, "MB": 10**6, "GB": 10**9}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
# Thirty years. A much longer wait overflows the system's timers.
MAX_SECONDS = 1e9


def parse_size(text: object) -> int:
    """Parses a size such as "64MiB" into bytes."""
    return round(_parse(text, _BYTES, "64MiB"))


def parse_duration(text: object) -> float:
    """Parses a duration such as "2ms" into seconds."""
    return min(_parse(text, _SECONDS, "2ms"), MAX_SECONDS)


def parse_shapes(value: object) -> list[list[list[int]]]:
    """Parses shapes such as "3x48x320". Spaces or semicolons separate the shapes, and commas the inputs of
    one shape. A scalar input is empty text."""
    advice = "give lengths from 1 up as text, such as 3x48x320, with a comma between a model's inputs"
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise ValueError(advice)
    joined = re.sub(r" ?([,x]) ?", r"\1", " ".join(";".join(texts).split()).lower().replace("×", "x"))
    shapes = [shape.split(",") for shape in re.findall(r"[^;\s]+", joined)]
    if not all(re.fullmatch(r"([1-9]\d{0,8}(x[1-9]\d{0,8})*)?", dims) for shape in shapes for dims in shape):
        raise ValueError(advice)
    return [[[int(length) for length in dims.split("x") if length] for dims in shape] for shape in shapes]


def format_size(nbytes: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if nbytes >= _BYTES[unit]:
            return f"{nbytes / _BYTES[unit]:.1f}".removesuffix(".0") + f" {unit}"
    return f"{nbytes} B"


def _parse(text: object, units: Mapping[str, float], example: str) -> float:
    factors = {unit.casefold(): factor for unit, factor in units.items()}
    match = re.fullmatch(r"(\d{1,15}+(?:\.\d++)?+)\s*+(\S*)", str(text).strip())
    if match and not match[2] and float(match[1]) == 0:
        return 0
    if not match or match[2].casefold() not in factors:
        raise ValueError(f"give a number with a unit ({', '.join(units)}), such as {example}")
    return float(match[1]) * factors[match[2].casefold()]
