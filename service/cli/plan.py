"""`convserve plan`: shows the models' plans, or how one differs from another."""

import importlib.util
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from gpu.device.compiler import compile_for
from gpu.device.discovery import INSTALL_HINT
from gpu.errors import UserError
from gpu.kernels.launch import H100
from gpu.load.memory_limit import fit_memory_limit, requirements_of
from gpu.plan.budget import footprint
from gpu.plan.diff import Change, changes
from gpu.plan.l2.policy import L2Policy
from gpu.plan.planner import ModelRequest, PlannedModel, plan_model
from gpu.plan.program import ModelPlan
from gpu.plan.report import SCHEMA_VERSION, plan_document
from gpu.providers.interface import Target
from gpu.providers.limits import Limits
from gpu.runtime.finite import kernels_of
from service.cli.output import report
from service.cli.summary import describe, describe_memory, steps_table
from service.config.logs import progress_bars
from service.config.settings import Settings
from service.config.text_files import read_json_object
from service.engine.devices import session_options
from service.engine.loading import EngineLoader
from service.engine.opened import open_model
from service.ipc.engine_messages import ModelInfo
from service.ipc.view import ModelKey
from service.models.source import ModelSource, resolve_models, resolve_one
from service.page import write_report


@dataclass(frozen=True)
class PlannedModels:
    """Models with their plans. `gpu` describes the GPU, and is empty if there is none."""

    models: Sequence[tuple[ModelSource, ModelInfo]]
    gpu: str

    def summary(self) -> list[str]:
        lines = [line for source, info in self.models for line in describe(source, info, self.gpu)]
        if on_gpu := [info.plan for _, info in self.models if info.plan.programs]:
            lines.append(describe_memory(on_gpu[0].memory))
        elif any(info.reason in ("no_gpu", "missing_libraries") for _, info in self.models):
            lines.append("--for-h100 shows the plan and the memory that it would have on that GPU.")
        return lines


def run_plan(
    settings: Settings,
    models: Sequence[str],
    diff: bool,
    against: Path | None,
    for_h100: bool,
    compiles: bool,
    html: Path | None,
    as_json: bool,
) -> None:
    """Prints the models' plans, or one model's difference from another plan."""
    if compiles and not for_h100:
        raise UserError("--compile goes with --for-h100; on a GPU, a plan's kernels are always compiled")
    if diff or against:
        if models[1:] or for_h100 or html:
            raise UserError("--diff takes one model, and neither --for-h100 nor --html")
        found = diff_plan(resolve_one(models[0], settings, "--diff"), settings, against)
        report(as_json, found, diff_table(found))
        return
    planned = (plan_for_h100 if for_h100 else plan_models)(resolve_models(models, settings), settings)
    if compiles:
        compile_for_h100([info.plan for _, info in planned.models], settings.cache_dir)
    if html:
        write_report(html, planned.models, planned.gpu)
    documents = [
        {"model": source.name, "version": source.version} | plan_document(info.plan)
        for source, info in planned.models
    ]
    tables = (steps_table(info.plan, program) for _, info in planned.models for program in info.plan.programs)
    report(as_json, documents[0] if len(documents) == 1 else documents, *tables, *planned.summary())


def plan_models(sources: Sequence[ModelSource], settings: Settings) -> PlannedModels:
    """Plans and loads the models as serving them would."""
    keyed = {ModelKey(source.name, source.version): source for source in sources}
    with progress_bars() as progress, closing(EngineLoader(settings)) as loader:
        loaded, gpu = loader.load(keyed, progress), loader.gpu
        return PlannedModels(
            [(keyed[key], model.info) for key, model in loaded.items()], gpu.description if gpu else ""
        )


def plan_for_h100(sources: Sequence[ModelSource], settings: Settings) -> PlannedModels:
    """Plans the models for an H100 without using a GPU, and so with no cuDNN, check or measurement."""
    options, opened = session_options(settings), [open_model(source) for source in sources]
    with progress_bars() as progress:
        requests = [each.request_to_serve(settings, progress) for each in opened]

    def plan(request: ModelRequest, limits: Limits) -> PlannedModel:
        return plan_model(request, Target(H100, limits))

    fitted = fit_memory_limit([plan], requests, options.limits, [], options.memory_limit)
    memory = footprint(requirements_of(fitted), options.memory_limit)
    l2 = L2Policy(options.l2_mode, "no_gpu", "only the GPU itself can measure that")
    models = []
    for each, model in zip(opened, fitted, strict=True):
        info = ModelInfo.on_gpu(model.request.network, False, model.describe("assumed", l2, memory))
        models.append((each.source, info.as_rewritten() if each.rewritten_rows else info))
    return PlannedModels(models, "an H100, with convserve's own kernels alone")


def compile_for_h100(plans: Sequence[ModelPlan], cache_dir: Path) -> None:
    """Compiles the plans' kernels into the cache. Raises UserError, naming the steps, if any fail."""
    if not importlib.util.find_spec("triton"):
        raise UserError(f"--compile needs Triton; {INSTALL_HINT}")
    programs = [(plan.name, program) for plan in plans for program in plan.programs]
    with progress_bars() as progress:
        _, failures = compile_for(
            H100, set().union(*(kernels_of(p) for _, p in programs)), cache_dir, progress
        )
    lines = {
        f"{name} at {step.name!r}: {failures[step.choice.launch.kernel][1]}": None
        for name, program in programs
        for step in program.steps
        if step.choice.launch and step.choice.launch.kernel in failures
    }
    if failures:
        raise UserError("\n".join([f"{len(failures)} kernels do not compile for an H100:", *lines]))


def diff_plan(source: ModelSource, settings: Settings, saved: Path | None) -> list[Change]:
    """Lists the layers whose kernels differ between two plans. It compares with the `saved` plan if there is
    one, else with the plan without --deny, else the tuned plan with the heuristic one."""
    settings = settings.model_copy(update={"l2_pinning": "off"})

    def document(**changed: Any) -> dict[str, Any]:
        [(_, info)] = plan_models([source], settings.model_copy(update=changed)).models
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
