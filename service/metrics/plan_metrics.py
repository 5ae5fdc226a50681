"""The gauges that are read from the plans at each scrape."""

from collections.abc import Iterator

from gpu.plan.budget import Footprint
from gpu.plan.kernel_selection.tuned import FAILURES
from gpu.plan.l2.policy import L2Policy
from service.ipc.engine_messages import ModelInfo
from service.ipc.snapshot import EngineSnapshot
from service.metrics.series import Sample


def samples(snapshot: EngineSnapshot) -> Iterator[Sample]:
    """Yields the samples of one engine's plans. A device's are repeated for each model on it."""
    if gpu := snapshot.gpu:
        yield from _of_device(gpu.name, gpu.l2, gpu.memory)
    for key, info in snapshot.newest.items():
        yield from _of_device(info.plan.device, info.plan.l2, info.plan.memory)
        yield from _of_model(key.labels, info)
        yield from _of_pinning((*key.labels, info.plan.device), info)
        yield from _of_layers(key.labels, info)


def _of_device(device: str, l2: L2Policy, memory: Footprint) -> Iterator[Sample]:
    yield ("workspace_bytes", device), memory.workspace_bytes
    yield ("activation_bytes", device), memory.activation_bytes
    yield ("memory_predicted_bytes", device), memory.total_bytes
    if memory.limit_bytes is not None:
        yield ("memory_limit_bytes", device), memory.limit_bytes
    yield ("l2_info", device, l2.mode, l2.reason), 1
    yield ("l2_pinning_active", device), l2.active
    yield ("l2_requested_bytes", device), l2.requested_bytes
    yield ("l2_set_aside_bytes", device), l2.set_aside_bytes
    yield ("l2_max_set_aside_bytes", device), l2.max_set_aside_bytes


def _of_model(model: tuple[str, str], info: ModelInfo) -> Iterator[Sample]:
    plan = info.plan
    yield ("model_info", *model, plan.device, plan.precision, info.reason), 1
    yield ("weight_bytes", *model, plan.device), plan.weight_bytes
    yield ("tuning_outdated", *model, plan.device), plan.tuning_outdated
    yield ("max_batch_size", *model), info.max_rows
    yield ("memory_given_up", *model, "workspace"), plan.concessions.workspace_bytes is not None
    yield ("memory_given_up", *model, "buckets"), bool(plan.concessions.buckets)
    for reason in FAILURES:
        yield ("rejected_kernels", *model, reason), plan.failed_kernels.get(reason, 0)
    yield ("cached_shapes", *model), len(plan.later_programs)
    yield ("precision_fallback", *model), any(check.precision != plan.precision for check in plan.checks)
    for layer, (precision, reason) in plan.layer_precisions.items():
        yield ("layer_precision_info", *model, layer, precision, reason), 1
    for check in plan.checks:
        yield ("precision_error", *model, check.precision), check.error


def _of_pinning(labels: tuple[str, ...], info: ModelInfo) -> Iterator[Sample]:
    plan, share = info.plan, info.plan.l2.share(info.plan.name)
    yield ("l2_window_bytes", *labels), plan.l2_window.nbytes
    yield ("l2_window_persisting_ratio", *labels), plan.l2_window.ratio
    yield ("l2_pinned_bytes", *labels, "weights"), share.weight_bytes
    yield ("l2_pinned_bytes", *labels, "activations"), share.activation_bytes
    yield ("l2_largest_pinned_batch", *labels), plan.l2.largest_batches.get(plan.name, 0)
    for trial in (trial for trial in plan.l2.trials if trial.model == plan.name):
        yield ("l2_measured_gain_ratio", *labels, str(trial.batch), trial.cache), trial.gain


def _of_layers(model: tuple[str, str], info: ModelInfo) -> Iterator[Sample]:
    for program in info.plan.programs:
        yield ("host_trips", *model, program.shape), program.host_trips
        yield ("host_trip_bytes", *model, program.shape), program.host_trip_bytes
        for step in program.steps:
            if step.runs_on_host:
                yield ("host_node_info", *model, step.name, step.op_type), 1
            for convolution in step.convolutions:
                layer, choice = (*model, program.shape, convolution), step.choice
                yield ("conv_plan_info", *layer, choice.provider, choice.algorithm, choice.math), 1
                yield ("conv_workspace_bytes", *layer), choice.workspace_bytes
