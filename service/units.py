"""Sizes and durations, which always carry a unit."""

import re
from collections.abc import Mapping

_BYTES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "kB": 10**3, "MB": 10**6, "GB": 10**9}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}


def parse_size(text: object) -> int:
    return round(_parse(text, _BYTES, "64MiB"))


def parse_duration(text: object) -> float:
    """In seconds."""
    return _parse(text, _SECONDS, "2ms")


def format_size(nbytes: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if nbytes >= _BYTES[unit]:
            return f"{nbytes / _BYTES[unit]:.1f}".removesuffix(".0") + f" {unit}"
    return f"{nbytes} B"


def _parse(text: object, units: Mapping[str, float], example: str) -> float:
    factors = {unit.casefold(): factor for unit, factor in units.items()}
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(\S*)\s*", str(text))
    if match and not match[2] and float(match[1]) == 0:
        return 0
    if not match or match[2].casefold() not in factors:
        raise ValueError(f"give a number with a unit ({', '.join(units)}), such as {example}")
    return float(match[1]) * factors[match[2].casefold()]
