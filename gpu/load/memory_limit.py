"""Planning within the memory limit. Workspace is given up first, and then the largest buckets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gpu.errors import ModelError
from gpu.plan.budget import Concessions, Footprint, MemoryRequirement, footprint, mebibytes, workspace_room
from gpu.plan.planner import ModelRequest, PlannedModel
from gpu.providers.limits import Limits

Planner = Callable[[ModelRequest, Limits], PlannedModel]


def requirements_of(models: Iterable[PlannedModel]) -> list[MemoryRequirement]:
    return [each for model in models for each in model.requirements]


def fit_memory_limit(
    passes: Sequence[Planner],
    requests: Sequence[ModelRequest],
    limits: Limits,
    others: Sequence[MemoryRequirement],
    limit_bytes: int | None,
) -> list[PlannedModel]:
    """Plans models within the memory that `others`, the models already loaded, leave free.

    Each of the `passes` starts from the buckets that the one before has left.
    """

    def memory(models: Sequence[PlannedModel]) -> Footprint:
        return footprint([*others, *requirements_of(models)], limit_bytes)

    kept, fitted, wished = requests, [], []
    for plan in passes:
        fitted = wished = [plan(request, limits) for request in kept]
        if not memory(wished).fits:
            fitted = _economise(plan, wished, memory)
        kept = [model.request for model in fitted]
    return [
        replace(model, concessions=_given_up(request, wish, model))
        for request, wish, model in zip(requests, wished, fitted, strict=True)
    ]


def _economise(
    plan: Planner, wished: Sequence[PlannedModel], memory: Callable[[Sequence[PlannedModel]], Footprint]
) -> list[PlannedModel]:
    def within(model: PlannedModel, request: ModelRequest, room_bytes: int) -> PlannedModel:
        model = model.keeping(request)
        limits = replace(model.limits, workspace_bytes=min(model.limits.workspace_bytes, room_bytes))
        return (
            plan(request, limits)
            if model.memory.workspace_bytes > room_bytes
            else replace(model, limits=limits)
        )

    min_bytes = max(workspace_room(Footprint()), memory([]).workspace_bytes)
    lean = [within(model, model.request, min_bytes) for model in wished]
    while not memory(lean).fits:
        if not (reducible := [i for i, model in enumerate(lean) if model.request.network.buckets[1:]]):
            raise _too_small(lean, memory(lean))
        index = max(reducible, key=lambda i: lean[i].memory.activation_bytes)
        request = lean[index].request
        lean[index] = lean[index].keeping(replace(request, network=request.network.without_largest_bucket()))
    # What the buckets have left over goes back to the workspace.
    room_bytes = max(min_bytes, workspace_room(memory(lean)))
    roomy = [within(full, model.request, room_bytes) for full, model in zip(wished, lean, strict=True)]
    return roomy if memory(roomy).fits else lean


def _given_up(request: ModelRequest, wished: PlannedModel, fitted: PlannedModel) -> Concessions:
    kept, room_bytes = fitted.request, fitted.limits.workspace_bytes
    return Concessions(
        room_bytes if wished.keeping(kept).memory.workspace_bytes > room_bytes else None,
        request.network.buckets[len(kept.network.buckets) :],
    )


def _too_small(models: Sequence[PlannedModel], least: Footprint) -> ModelError:
    names = " and ".join(model.request.name for model in models)
    weights = mebibytes(least.device_weight_bytes)
    streams = f" for each of {least.streams} streams" * (least.streams > 1)
    return ModelError(
        f"--memory-limit is too low for {names}: the models on the device need at least "
        f"{mebibytes(least.total_bytes)} at their smallest batch, with {weights} of "
        f"weights and {mebibytes(least.activation_bytes)} of activations{streams}"
    )
