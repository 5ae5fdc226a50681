"""The gauges that are read from the plans at each scrape."""

from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import GaugeMetricFamily

from gpu.plan.budget import Footprint
from gpu.plan.l2 import L2Policy
from gpu.plan.tuned import FAILURES
from service.engine.messages import ModelInfo
from service.supervisor.planned import Snapshot

PREFIX = "convserve"
MODEL = ("model", "version")
_LAYER = (*MODEL, "shape", "layer")
# A gauge's name and label values, and its value.
Sample = tuple[tuple[str, ...], float]

# What the plans say: each gauge's name, meaning and labels.
PLAN_GAUGES = {
    "model_info": ("Where a model runs, and why there", (*MODEL, "device", "precision", "reason")),
    "conv_plan_info": ("The kernel chosen for a convolution", (*_LAYER, "provider", "algorithm", "math")),
    "conv_workspace_bytes": ("Workspace that a convolution needs", _LAYER),
    "host_node_info": ("A node that ONNX Runtime runs, in a model on the GPU", (*MODEL, "node", "op")),
    "precision_error": ("The error against ONNX Runtime, in the check at load", (*MODEL, "precision")),
    "precision_fallback": ("1 if the precision that was asked for failed that check, and gave way", MODEL),
    "cached_shapes": ("Shapes that came after load, and are planned now", MODEL),
    "rejected_kernels": ("Candidates that failed the tuner's checks", (*MODEL, "reason")),
    "workspace_bytes": ("The workspace that all layers and models share", ("device",)),
    "activation_bytes": ("The activation arena that all models share", ("device",)),
    "weight_bytes": ("A model's weight arena", (*MODEL, "device")),
    "memory_predicted_bytes": ("What the models take, beyond the context and the libraries", ("device",)),
    "memory_limit_bytes": ("--memory-limit, if it is set", ("device",)),
    "max_batch_size": ("The most rows in one run, after what the memory limit took", MODEL),
    "memory_given_up": ("1 if the model gave this up to fit the memory limit", (*MODEL, "what")),
    "l2_info": ("The L2 pinning mode, and the reason for the decision", ("device", "mode", "reason")),
    "l2_pinning_active": ("1 if the decision is to pin", ("device",)),
    "l2_requested_bytes": ("The set-aside that was asked of the driver", ("device",)),
    "l2_set_aside_bytes": ("The set-aside, read back from the driver", ("device",)),
    "l2_max_set_aside_bytes": ("The largest set-aside that the device grants", ("device",)),
    "l2_window_bytes": ("The access-policy window on a model's kernels", (*MODEL, "device")),
    "l2_window_persisting_ratio": ("The share of the window that persists (hitRatio)", (*MODEL, "device")),
    "l2_pinned_bytes": ("A model's share of the set-aside", (*MODEL, "device", "what")),
    "l2_largest_pinned_batch": ("Pinning is let go for larger batches", (*MODEL, "device")),
    "l2_measured_gain_ratio": (
        "The share of the time that pinning saves; negative for a loss",
        (*MODEL, "device", "batch", "cache"),
    ),
}


def families(snapshots: Iterable[Snapshot]) -> Iterable[GaugeMetricFamily]:
    found = {
        name: GaugeMetricFamily(f"{PREFIX}_{name}", meaning, labels=labels)
        for name, (meaning, labels) in PLAN_GAUGES.items()
    }
    for (name, *labels), value in dict(s for snapshot in snapshots for s in _samples(snapshot)).items():
        found[name].add_metric(labels, value)
    return found.values()


def _samples(snapshot: Snapshot) -> Iterator[Sample]:
    """Models on one device repeat that device's."""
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
    yield ("max_batch_size", *model), info.max_rows
    yield ("memory_given_up", *model, "workspace"), plan.concessions.workspace_bytes is not None
    yield ("memory_given_up", *model, "buckets"), bool(plan.concessions.buckets)
    for reason in FAILURES:
        yield ("rejected_kernels", *model, reason), plan.failed_kernels.get(reason, 0)
    yield ("cached_shapes", *model), len(plan.later_programs)
    yield ("precision_fallback", *model), len(plan.checks) > 1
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
        for step in program.steps:
            if step.runs_on_host:
                yield ("host_node_info", *model, step.name, step.op_type), 1
            for convolution in step.convolutions:
                layer, choice = (*model, program.shape, convolution), step.choice
                yield ("conv_plan_info", *layer, choice.provider, choice.algorithm, choice.math), 1
                yield ("conv_workspace_bytes", *layer), choice.workspace_bytes
