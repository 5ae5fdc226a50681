"""`convserve plan` and `convserve tune`: a model's plan, and how it differs from another."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from gpu.errors import UserError
from gpu.plan.diff import Change, changes
from gpu.plan.report import SCHEMA_VERSION, plan_document
from service.console import progress_bars
from service.engine.loading import load_models
from service.engine.messages import ModelInfo
from service.models.source import ModelSource
from service.settings import Settings
from service.summary import describe
from service.text_files import read_json_object


def plan_models(sources: Sequence[ModelSource], settings: Settings) -> tuple[list[ModelInfo], str]:
    """As serving them would. Also returns the GPU's name."""
    with progress_bars() as progress, load_models(sources, settings, progress) as loaded:
        return list(loaded.models.values()), loaded.gpu.description if loaded.gpu else ""


def tune_models(sources: Sequence[ModelSource], settings: Settings) -> list[str]:
    """Returns a summary. With no GPU, or a model that cannot use one, there is nothing to tune."""
    if settings.device == "cpu":
        raise UserError("tune measures time on a GPU, so it cannot run with --device cpu")
    device = "cuda" if settings.device == "auto" else settings.device
    infos, gpu = plan_models(
        sources, settings.model_copy(update={"planner": "tuned", "frozen_plans": False, "device": device})
    )
    lines = [
        line for source, info in zip(sources, infos, strict=True) for line in describe(source.name, info, gpu)
    ]
    return [
        *lines,
        f"The measurements are in {settings.plan_folder}. Serve with --planner tuned to use them.",
    ]


def diff_plan(source: ModelSource, settings: Settings, saved: Path | None) -> list[Change]:
    """Against a saved plan; else against the same without --deny; else the tuned against the heuristic."""
    settings = settings.model_copy(update={"l2_pinning": "off"})

    def document(**changed: Any) -> dict[str, Any]:
        [info], _ = plan_models([source], settings.model_copy(update=changed))
        if not info.plan.programs:
            raise UserError(f"{source.name} runs on the CPU, so it has no kernels to compare: {info.detail}")
        return plan_document(info.plan)

    if saved:
        before = read_json_object(saved)
        if before.get("schema_version") != SCHEMA_VERSION:
            raise UserError(f"{saved} is not the output of `convserve plan --json`")
        after = document()
    elif settings.deny:
        before, after = document(deny=()), document()
    else:
        after, before = document(planner="tuned"), document(planner="heuristic")
    try:
        return changes(before, after)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"cannot compare with {saved}: {error}") from error


def diff_table(found: Sequence[Change]) -> Table | str:
    if not found:
        return "No layer changed."
    table = Table(
        "input", "layers", "before", "after", "before µs", "after µs", "change µs", box=box.SIMPLE_HEAD
    )
    for shape in dict.fromkeys(change.shape for change in found):
        total: float | None = 0
        for change in (change for change in found if change.shape == shape):
            before, after = change.before_us, change.after_us
            cost = None if before is None or after is None else after - before
            total = None if total is None or cost is None else total + cost
            names = ("\n".join(lines) for lines in (change.layers, change.before, change.after))
            table.add_row(shape, *names, _number(before), _number(after), _number(cost, "+"))
        table.add_row(shape, "in all", "", "", "", "", _number(total, "+"), end_section=True)
    return table


def _number(value: float | None, sign: str = "") -> str:
    return "not timed" if value is None else f"{value:{sign}.1f}"
