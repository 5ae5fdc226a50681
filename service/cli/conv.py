"""`convserve conv`: every candidate for one convolution, checked and timed."""

import re
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from gpu.errors import UserError
from gpu.graph.ir import Activation, Shape, Window
from gpu.graph.tensors import MAX_ELEMENTS
from gpu.kernels.precision import Math, Precision
from gpu.kernels.problems import ConvProblem, ConvTypes
from gpu.plan.report import candidate_document
from gpu.progress import Progress
from gpu.tuning.tuner import Tuner
from service.config.settings import Settings
from service.engine.devices import require_device, session_options


def describe_problem(
    settings: Settings,
    batch: int,
    channels: tuple[int, int],
    pairs: dict[str, str],
    residual: bool,
    activation: Activation,
    groups: int = 1,
) -> ConvProblem:
    """Builds the convolution that the flags describe. `pairs` has the text of --size, --kernel, --stride,
    --dilation and --pad. With no --pad, the padding keeps the size."""
    size, kernel, stride, dilation = (
        _pair(name, pairs[name], 1) for name in ("size", "kernel", "stride", "dilation")
    )
    same = (kernel[0] - 1) * dilation[0] // 2, (kernel[1] - 1) * dilation[1] // 2
    pad = _pair("pad", pairs["pad"], 0) if pairs["pad"] else same
    precision = Precision("tf32" if settings.precision == "auto" else settings.precision)
    window = Window(kernel, stride, pad, pad, dilation)
    if channels[0] % groups or channels[1] % groups:
        raise UserError("--groups must divide --channels and --out-channels")
    x = Shape(batch, channels[0], *size)
    types = ConvTypes.uniform(Math(precision.value))
    if types.math is Math.INT8 and 1 < groups == channels[0] == channels[1]:
        types = types._replace(w="float16")
    problem = ConvProblem(types, x, channels[1], window, residual, activation, groups=groups)
    if min(problem.y) < 1:
        raise UserError("the filter is larger than the padded input; raise --size or --pad")
    if any(operand.size > MAX_ELEMENTS for operand in problem.operands().values()):
        raise UserError("a tensor would have over 2³¹ elements; lower --batch")
    return problem


def try_candidates(problem: ConvProblem, settings: Settings, progress: Progress) -> list[dict[str, Any]]:
    """Checks and times every candidate, fastest first. The plan store is neither read nor written."""
    with require_device(settings, "conv") as gpu:
        tuner = Tuner(gpu, None, session_options(settings).limits)
        tuner.measure([problem], progress)
    nbytes = sum(operand.nbytes for operand in problem.operands().values())
    return [
        candidate_document(candidate)
        | {"tflops": candidate.time_us and round(problem.operations / candidate.time_us / 1e6, 1)}
        | {"gigabytes_per_second": candidate.time_us and round(nbytes / candidate.time_us / 1e3)}
        for candidate in tuner.measured[problem]
    ]


def candidates_table(rows: Sequence[dict[str, Any]]) -> Table:
    headings = {"provider": "provider", "algorithm": "algorithm", "time_us": "µs", "tflops": "TFLOP/s"}
    headings |= {
        "gigabytes_per_second": "GB/s",
        "error": "error",
        "workspace_bytes": "workspace B",
        "rejected": "rejected",
    }
    table = Table(*headings.values(), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*("" if row[key] is None else str(row[key]) for key in headings))
    return table


def _pair(flag: str, text: str, minimum: int) -> tuple[int, int]:
    """Parses "N" or "HEIGHTxWIDTH"."""
    match = re.fullmatch(r"(\d{1,6})(?:[x×,](\d{1,6}))?", text.strip().lower())
    pair = (int(match[1]), int(match[2] or match[1])) if match else (-1, -1)
    if min(pair) < minimum:
        raise UserError(f"--{flag} cannot be {text!r}: give a number from {minimum} up, or HEIGHTxWIDTH")
    return pair
