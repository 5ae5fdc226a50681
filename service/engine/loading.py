"""Deciding where each model runs, and loading it there."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpu.errors import ModelError, NoDeviceError, UnsupportedModelError, UserError
from gpu.graph.network import buckets, with_probed_outputs
from gpu.graph.onnx_file import ends_in_probabilities, file_precision, signature
from gpu.plan.l2 import policy_without_gpu
from gpu.plan.program import ModelPlan
from gpu.progress import Progress
from gpu.runtime.discovery import open_gpu
from gpu.runtime.planning import ModelRequest
from gpu.runtime.session import Options, open_session
from service.engine.messages import DeviceReason, ModelInfo
from service.engine.opened import OpenedModel, open_model
from service.engine.runners import CpuRunner, GpuRunner, Runner
from service.models.source import ModelSource
from service.settings import Settings

if TYPE_CHECKING:
    from gpu.runtime.cuda_device import CudaDevice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    models: Mapping[str, ModelInfo]
    runners: Mapping[str, Runner]
    gpu: "CudaDevice | None"


@contextmanager
def load_models(sources: Sequence[ModelSource], settings: Settings, progress: Progress) -> Iterator[Loaded]:
    with ExitStack() as stack:
        gpu, no_gpu = None, None
        if settings.device != "cpu":
            try:
                gpu = stack.enter_context(open_device(settings))
            except NoDeviceError as error:
                if settings.device != "auto":
                    raise NoDeviceError(f"--device {settings.device} cannot be used: {error}") from error
                no_gpu = error
        models: dict[str, ModelInfo] = {}
        runners: dict[str, Runner] = {}
        requests: list[tuple[ModelRequest, bool]] = []
        for source in sources:
            opened = open_model(source)
            cause: NoDeviceError | UnsupportedModelError | None = no_gpu
            if gpu:
                try:
                    request = opened.request(buckets(source.settings.max_batch_size))
                    requests.append((request, ends_in_probabilities(opened.model)))
                    continue
                except UnsupportedModelError as error:
                    if settings.device != "auto":
                        advice = "--device auto would serve it on the CPU"
                        raise ModelError(f"cannot load {source.name}: {error}; {advice}") from error
                    cause = error
            runners[source.name], models[source.name] = (
                CpuRunner(opened.on_host),
                _on_cpu(opened, settings, cause),
            )
        del opened
        if gpu and requests:
            wanted = [request for request, _ in requests]
            session = stack.enter_context(open_session(gpu, wanted, session_options(settings), progress))
            planner = ThreadPoolExecutor(1, "planner")
            stack.callback(planner.shutdown, cancel_futures=True)
            for request, probabilities in requests:
                name, network = request.name, request.network
                runners[name] = GpuRunner(session.caches[name], planner)
                plan = session.plans[name]
                models[name] = ModelInfo(
                    network.signature, bool(network.buckets), probabilities, plan, "gpu", ""
                )
        yield Loaded({source.name: models[source.name] for source in sources}, runners, gpu)


def open_device(settings: Settings) -> "CudaDevice":
    return open_gpu(int(settings.device.partition(":")[2] or 0), settings.cache_dir)


def require_device(settings: Settings, command: str) -> "CudaDevice":
    if settings.device == "cpu":
        raise UserError(f"{command} measures time on a GPU, so it cannot run with --device cpu")
    try:
        return open_device(settings)
    except NoDeviceError as error:
        raise UserError(f"{command} measures time on a GPU, but {error}") from error


def session_options(settings: Settings) -> Options:
    return Options(
        planner=settings.planner,
        workspace_limit=settings.workspace_limit,
        deny=settings.deny,
        l2_mode=settings.l2_pinning,
        l2_budget=settings.l2_budget,
        store=settings.plan_folder,
        frozen=settings.frozen_plans,
        tune_seconds=settings.tune_budget,
    )


def _on_cpu(
    opened: OpenedModel, settings: Settings, cause: NoDeviceError | UnsupportedModelError | None
) -> ModelInfo:
    reason: DeviceReason = cause.reason if cause else "requested"
    model, detail, precision = opened.model, str(cause or "--device is cpu"), file_precision(opened.model)
    level = logging.INFO if reason in ("requested", "no_gpu") else logging.WARNING
    log.log(level, "%s runs on the CPU, in the file's own %s: %s", opened.source.name, precision, detail)
    plan = ModelPlan("cpu", precision, policy_without_gpu(settings.l2_pinning))
    declared, mergeable = (
        with_probed_outputs(signature(model), opened.probe),
        bool(opened.probe and opened.probe.mergeable),
    )
    return ModelInfo(declared, mergeable, ends_in_probabilities(model), plan, reason, detail)
