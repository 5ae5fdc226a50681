"""A loaded model and its plan, in words and tables for the terminal."""

import shlex
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

from rich import box
from rich.table import Table

from gpu.errors import InputError
from gpu.graph.ir import format_shapes
from gpu.graph.onnx_file import DYNAMIC
from gpu.plan.program import Check, ModelPlan, Program
from service.api.preprocess import image_input
from service.engine.messages import ModelInfo, Ready
from service.models.source import ModelSource
from service.units import format_size


def start_up_summary(ready: Ready, sources: Sequence[ModelSource], url: str) -> str:
    lines = ["", f"convserve is ready at {url}"]
    for source in sources:
        info = ready.models[source.name]
        route = f"{url}/v2/models/{quote(source.name)}"
        try:
            image_input(info.signature)
            command = f"curl --data-binary @photo.jpg {shlex.quote(route + '/image')}"
        except InputError:
            command = f"curl {shlex.quote(route)}"
        lines += [
            "",
            *describe(source.name, info, ready.gpu.description if ready.gpu else ""),
            f"  try      {command}",
        ]
    return "\n".join([*lines, ""])


def describe(name: str, info: ModelInfo, gpu: str) -> list[str]:
    plan = info.plan
    if plan.programs:
        device = f"{plan.device} ({gpu}) in {plan.precision}"
        memory = (
            f"{format_size(plan.weight_bytes)} of weights, "
            f"{format_size(plan.activation_bytes)} of activations, "
            f"{format_size(plan.workspace_bytes)} of workspace"
        )
    else:
        device = f"cpu (ONNX Runtime) in the file's own {plan.precision}: {info.detail}"
        memory = "none on a GPU"
    batching = "requests are merged" if info.mergeable else "each request runs alone"
    if plan.programs and info.mergeable:
        batching += ", at batch " + ", ".join(dict.fromkeys(str(program.batch) for program in plan.programs))
    return [
        name,
        f"  device   {device}",
        f"  memory   {memory}",
        f"  batches  {batching}",
        *_shapes(info),
        *_kernels(plan),
        *_host_nodes(plan),
        *map(_check, plan.checks),
        f"  L2       {_l2(plan)}",
    ]


def steps_table(program: Program) -> Table:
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
    table.title, table.title_justify = f"input {program.shape}", "left"
    for column in table.columns:
        column.overflow = "fold"
    for step in program.steps:
        choice = step.choice
        rejected = Counter(ranked.rejected for ranked in choice.ranking if ranked.rejected)
        table.add_row(
            step.name + (f" (+{len(step.nodes) - 1} fused)" if len(step.nodes) > 1 else ""),
            step.op_type,
            "x".join(map(str, y.dims)) if (y := step.problem.operands().get("y")) else "",
            choice.provider,
            choice.algorithm,
            choice.math,
            f"{choice.time_us:.1f}" if choice.time_us else "",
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


def _host_nodes(plan: ModelPlan) -> list[str]:
    nodes = {s.name: s.op_type for p in plan.programs for s in p.steps if s.choice.algorithm == "onnxruntime"}
    counts = ", ".join(f"{count} {op_type}" for op_type, count in Counter(nodes.values()).most_common())
    return [f"  host     ONNX Runtime runs {counts}"] if nodes else []


def _check(check: Check) -> str:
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
    l2, window = plan.l2, plan.l2_window
    if not l2.active:
        return f"not pinned ({l2.reason}): {l2.detail}"
    pinned = format_size(round(window.nbytes * window.ratio))
    return f"{pinned} pinned in a set-aside of {format_size(l2.set_aside_bytes)} ({l2.reason}): {l2.detail}"
