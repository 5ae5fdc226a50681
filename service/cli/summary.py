"""Describes loaded models and their plans in text and tables for the terminal."""

import shlex
from collections import Counter
from collections.abc import Mapping
from urllib.parse import quote

from rich import box
from rich.table import Table

from gpu.errors import InputError
from gpu.graph.ir import format_shapes
from gpu.graph.onnx_file import DYNAMIC
from gpu.plan.budget import Footprint, describe_concessions
from gpu.plan.program import AccuracyCheck, ModelPlan, Program
from service.config.units import format_size
from service.ipc.engine_messages import ModelInfo
from service.ipc.snapshot import EngineSnapshot
from service.ipc.view import ModelKey
from service.models.description import ModelDescription
from service.models.source import ModelSource
from service.tasks.answers import task_of
from service.tasks.preprocess import takes_images


def start_up_summary(
    snapshot: EngineSnapshot, sources: Mapping[ModelKey, ModelSource], url: str, processes: str
) -> str:
    """The text that a server prints once it is ready, with a command to try for each model."""
    lines = ["", f"convserve is ready at {url}", processes]
    for key, source in sources.items():
        info = snapshot.models[key]
        route = f"{url}/v2/models/{quote(source.name)}" + f"/versions/{source.version}" * source.versioned
        gpu = snapshot.gpu.description if snapshot.gpu else ""
        lines += ["", *describe(source, info, gpu), *_usage(info.description(source), route)]
    if not sources:
        lines += ["", "No model is loaded.", f"  try      curl -X POST {url}/v2/repository/index"]
        lines += [f"  or       curl {url}/v2/models/NAME, under --load-on-demand"]
    if snapshot.gpu:
        lines += ["", describe_memory(snapshot.gpu.memory)]
    return "\n".join([*lines, ""])


def _usage(model: ModelDescription, route: str) -> list[str]:
    """The lines on a model's task, and a command that the model answers."""
    if not takes_images(model.signature):
        return [f"  try      curl {shlex.quote(route)}"]
    try:
        task = task_of(model)
    except InputError as error:
        words = ["--data-binary", "@photo.jpg", f"{route}/image?binary_data_output=true", "-o", "tensors.bin"]
        return [
            f"  task     none: {error}",
            f"  try      curl {shlex.join([route] if model.image_problem else words)}",
        ]
    saving = ["-H", "Accept: image/png", "-o", f"{task.png_key}.png"] if task.png_key else []
    words = ["--data-binary", "@photo.jpg", f"{route}/predict", *saving]
    return [f"  task     {task.name}", f"  try      curl {shlex.join(words)}"]


def describe_memory(memory: Footprint) -> str:
    """One line on the GPU memory that all models take together."""
    parts = {
        "weights": memory.device_weight_bytes,
        "shared activations": memory.activation_bytes,
        "shared workspace": memory.workspace_bytes,
        "staging": memory.inbound_bytes + memory.outbound_bytes,
        "graphs": memory.graph_bytes,
    }
    listed = ", ".join(f"{format_size(nbytes)} of {name}" for name, nbytes in parts.items())
    if memory.streams > 1:
        listed += f", {format_size(memory.other_streams_bytes)} for the rest of {memory.streams} streams"
    if memory.paged_bytes:
        listed += f"; all {format_size(memory.paged_bytes)} of weights are also page-locked on the host"
    limit = "" if memory.limit_bytes is None else f" of the {format_size(memory.limit_bytes)} allowed"
    return (
        f"GPU memory: {format_size(memory.total_bytes)}{limit}, beyond the context and libraries ({listed})"
    )


def describe(source: ModelSource, info: ModelInfo, gpu: str) -> list[str]:
    """The lines on one model: its device, memory, batching, kernels, error and L2 decision."""
    plan = info.plan
    if plan.programs:
        device = f"{plan.device} ({gpu}) in {plan.precision}"
        memory = (
            f"{format_size(plan.weight_bytes)} of weights, "
            f"{format_size(max(program.activation_bytes for program in plan.programs))} of activations, "
            f"{format_size(max(program.workspace_bytes for program in plan.programs))} of workspace"
        )
    else:
        device = f"cpu (ONNX Runtime) in the file's own {plan.precision}: {info.detail}"
        memory = "none on a GPU"
    given_up, ignored = describe_concessions(plan.concessions), ", ".join(source.ignored_fields)
    batching = "requests are merged" if info.mergeable else "each request runs alone"
    if plan.programs and info.mergeable:
        batching += ", at batch " + ", ".join(dict.fromkeys(str(program.batch) for program in plan.programs))
    if info.is_rewritten:
        batching += "; each has the file's one row"
    return [
        source.title,
        f"  device   {device}",
        f"  memory   {memory}",
        *([f"  gave up  {given_up}, to fit --memory-limit"] if given_up else []),
        f"  batches  {batching}",
        *_shapes(info),
        *_kernels(plan),
        *_layers(plan),
        *_host_nodes(plan),
        *map(_check, plan.checks),
        f"  L2       {_l2(plan)}",
        *([f"  ignored  in config.pbtxt: {ignored}"] if ignored else []),
    ]


def steps_table(plan: ModelPlan, program: Program) -> Table:
    """A table of one program's steps, with the kernel chosen for each."""
    profile = plan.profiles.get(program.shape)
    table = Table(
        "step",
        "op",
        "output",
        "provider",
        "algorithm",
        "math",
        "µs",
        "workspace",
        "rejected",
        box=box.SIMPLE_HEAD,
    )
    table.title, table.title_justify = f"{plan.name}, input {program.shape}", "left"
    for column in table.columns:
        column.overflow = "fold"
    for index, step in enumerate(program.steps):
        choice, time_us = step.choice, profile[index] if profile else step.choice.time_us
        rejected = Counter(each.rejected for each in step.ranking if each.rejected)
        table.add_row(
            step.name + (f" (+{len(step.nodes) - 1} fused)" if len(step.nodes) > 1 else ""),
            step.op_type,
            "x".join(map(str, y.dims)) if (y := step.problem.operands().get("y")) else "",
            choice.provider,
            choice.algorithm,
            choice.math,
            f"{time_us:.1f}" if time_us else "",
            format_size(choice.workspace_bytes) if choice.workspace_bytes else "",
            ", ".join(f"{count} {reason}" for reason, count in rejected.items()),
        )
    return table


def _shapes(info: ModelInfo) -> list[str]:
    first = int(info.mergeable)
    if not info.plan.programs or not any(
        DYNAMIC in (spec.dims or (DYNAMIC,))[first:] for spec in info.signature.inputs
    ):
        return []
    planned = dict.fromkeys(format_shapes(dims[first:] for dims in p.shapes) for p in info.plan.programs)
    return [f"  shapes   {' and '.join(planned)} now; others as they come (--shape names them ahead)"]


def _layers(plan: ModelPlan) -> list[str]:
    counts = Counter(plan.layer_precisions.values())
    listed = [f"{count} in {precision} ({reason})" for (precision, reason), count in counts.items()]
    return [f"  layers   {', '.join(listed)}"] if listed else []


def _host_nodes(plan: ModelPlan) -> list[str]:
    nodes = {s.name: s.op_type for p in plan.programs for s in p.steps if s.runs_on_host}
    counts = ", ".join(f"{count} {op_type}" for op_type, count in Counter(nodes.values()).most_common())
    lines = [f"  host     ONNX Runtime runs {counts}"] if nodes else []
    if program := next((program for program in plan.programs if program.host_trips), None):
        trips = f"{program.host_trips} to the host in a run at {program.shape}"
        lines.append(f"  trips    {trips}, copying {format_size(program.host_trip_bytes)} of fixed size")
    return lines


def _check(check: AccuracyCheck) -> str:
    verdict = "within" if check.passed else "over"
    data = "the sample" if check.on_sample else "noise"
    found = f"{check.error:.2g} in {check.precision} on {data}"
    return f"  error    {found}, {verdict} the tolerance of {check.tolerance:g}"


def _kernels(plan: ModelPlan) -> list[str]:
    steps = Counter(step.choice.provider for program in plan.programs for step in program.steps)
    counts = [f"{count} {provider} steps" for provider, count in steps.most_common()]
    counts += [f"{count} candidates rejected as {reason}" for reason, count in plan.failed_kernels.items()]
    return [f"  kernels  {plan.planner}: {', '.join(counts)}"] if steps else []


def _l2(plan: ModelPlan) -> str:
    l2, share = plan.l2, plan.l2.share(plan.name)
    if not l2.active:
        return f"not pinned ({l2.reason}): {l2.detail}"
    parts = {"weights": share.weight_bytes, "activations": share.activation_bytes}
    pinned = " and ".join(f"{format_size(n)} of {name}" for name, n in parts.items() if n) or "nothing of it"
    return f"{pinned} pinned in a set-aside of {format_size(l2.set_aside_bytes)} ({l2.reason}): {l2.detail}"
