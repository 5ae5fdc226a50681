"""Decides which device each model runs on, and loads it there."""

import logging
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpu.errors import (
    ModelError,
    NoDeviceError,
    RejectedModelError,
    UnsupportedModelError,
    UserError,
)
from gpu.graph.network import with_probed_outputs
from gpu.graph.onnx_file import ends_in_probabilities, file_precision, signature
from gpu.graph.tensors import Array
from gpu.kernels.resample import Preprocessing
from gpu.load.session import Session, open_empty_session
from gpu.plan.budget import describe_concessions
from gpu.plan.l2.policy import L2Policy, policy_without_gpu
from gpu.plan.planner import ModelRequest
from gpu.plan.program import ModelPlan
from gpu.plan.store.records import MissingRecordError
from gpu.progress import Progress
from gpu.runtime.executor import Executor
from gpu.runtime.model import ModelInstance
from gpu.runtime.preprocessor import kernels_for
from service.config.settings import Settings
from service.engine.devices import open_device, session_options
from service.engine.executors import may_decode_jpegs, open_executors
from service.engine.opened import OpenedModel, check_labels, open_model
from service.engine.runners import CpuRunner, GpuRunner, Runner
from service.engine.scheduler import DeviceSchedule
from service.ipc.engine_messages import DeviceReason, GpuState, ModelInfo
from service.ipc.view import ModelKey
from service.models.source import ModelSource
from service.tasks.preprocess import gpu_preprocessing

if TYPE_CHECKING:
    from gpu.device.cuda.device import CudaDevice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineModel:
    """A model that is ready to serve: its description and its runner."""

    info: ModelInfo
    runner: Runner


@dataclass(frozen=True)
class _GpuPlacement:
    """A model that is to go on the GPU, and is not loaded yet."""

    request: ModelRequest
    gives_probabilities: bool
    preprocessing: Preprocessing | None
    is_rewritten: bool


class EngineLoader:
    """Loads and unloads an engine's models, each on the GPU or on the CPU.

    Use it from one thread at a time. The GPU opens in the background while the first model's file is read,
    and its executors while that model is planned. `suffix` is appended to the device's name. A loader that is
    to serve gets `request_memory`, the shared memory that requests arrive in.
    """

    def __init__(self, settings: Settings, suffix: str = "", request_memory: Array | None = None) -> None:
        self._settings, self._suffix, self._request_memory = settings, suffix, request_memory
        self._stack = ExitStack()
        self._opening_executors: Future[list[Executor]] | None = None
        self._planner = ThreadPoolExecutor(1, "planner")
        self._session: Session | None = None
        self._opening = None if settings.devices[0] == "cpu" else self._planner.submit(self._open_gpu)
        self._is_first = True
        self._instances: dict[ModelKey, ModelInstance] = {}

    def close(self) -> None:
        self._planner.shutdown(cancel_futures=True)
        self._stack.close()

    @property
    def gpu(self) -> "CudaDevice | None":
        """The GPU, made current on this thread, or None if none is in use. It waits for the GPU to open."""
        if not self._opening or self._no_gpu():
            return None
        (gpu := self._opening.result()).make_current()
        return gpu

    @property
    def schedule(self) -> DeviceSchedule:
        """How the GPU's batches are to be scheduled."""
        pager = self._session.context.reservations.pager if self._session else None
        return DeviceSchedule(len(self._executors), pager, self._settings.idle_shape_timeout)

    def follow_sharing(self) -> L2Policy | None:
        """Unpins or pins again, as other processes come and go. Returns the policy if it has changed."""
        if not (self.gpu and (session := self._session) and session.l2.follow_sharing()):
            return None
        policy = session.l2.policy
        log.info("L2 pinning is %s: %s.", "on again" if policy.active else "off", policy.detail)
        return policy

    def gpu_state(self) -> GpuState | None:
        if not ((gpu := self.gpu) and (session := self._session)):
            return None
        return GpuState(
            gpu.name, gpu.description, gpu.uuid, session.l2.policy, session.memory, gpu.allocations
        )

    def load(
        self,
        sources: Mapping[ModelKey, ModelSource],
        progress: Progress,
        replacing: Collection[ModelKey] = (),
        skip_broken: bool = False,
    ) -> dict[ModelKey, EngineModel]:
        """Loads all of the models or none. With `skip_broken`, those whose files are broken are left out."""
        placed: dict[ModelKey, EngineModel | _GpuPlacement] = {}
        for key, source in sources.items():
            try:
                placed[key] = self._place(self._open(source), progress)
            except ModelError as error:
                if not skip_broken:
                    raise
                log.error("Going on without %s: %s", source.title, error)
        if self._settings.jpeg_decoder == "gpu" and not self._executors:
            raise UserError("--jpeg-decoder is gpu, but no GPU is in use; set it to auto")
        old = [self._instances[key] for key in replacing if key in self._instances]
        may_refuse = self._is_first and not skip_broken
        while rejected := self._add_as_stored(sources, placed, old, progress, may_refuse):
            key = next(key for key in placed if sources[key].title == rejected.model)
            if self._settings.device == "auto":
                placed[key] = self._on_cpu(self._open(sources[key]), rejected)
            elif skip_broken:
                log.error("Going on without %s: %s", rejected.model, rejected.detail)
                del placed[key]
            else:
                raise ModelError(f"{rejected}; --device auto would serve it on the CPU") from rejected
        if (
            self._is_first
            and not self._executors
            and (self._settings.streams > 1 or self._settings.page_weights)
        ):
            log.info("No GPU is in use, so --streams and --page-weights have no effect.")
        self._is_first = False
        return {
            key: self._on_gpu(key, sources[key], each) if isinstance(each, _GpuPlacement) else each
            for key, each in placed.items()
        }

    def unload(
        self, keys: Collection[ModelKey], progress: Progress, restoring: Collection[ModelKey] = ()
    ) -> None:
        """Unloads models. Those that they had replaced and that are `restoring` get their names and their
        shares of the L2 back."""
        if (gone := [self._instances.pop(key) for key in keys if key in self._instances]) and self._session:
            self._session.device.make_current()
            self._session.remove(gone, progress)
        if (back := [self._instances[key] for key in restoring if key in self._instances]) and self._session:
            self._session.device.make_current()
            self._session.instances = self._session.instances | {each.request.name: each for each in back}
            self._session.l2.divide(self._session.instances, progress)

    def _open(self, source: ModelSource, may_rewrite: bool = True) -> OpenedModel:
        return open_model(source, may_rewrite, self._settings.cache_dir)

    def _add_as_stored(
        self,
        sources: Mapping[ModelKey, ModelSource],
        placed: dict[ModelKey, EngineModel | _GpuPlacement],
        old: Collection[ModelInstance],
        progress: Progress,
        may_refuse: bool,
    ) -> RejectedModelError | None:
        """Loads as `_add_to_gpu` does. A frozen store may know a file for one row only as it was exported."""
        try:
            return self._add_to_gpu(placed.values(), old, progress, may_refuse)
        except MissingRecordError:
            rewritten = [
                key for key, each in placed.items() if isinstance(each, _GpuPlacement) and each.is_rewritten
            ]
            if not rewritten:
                raise
        placed |= {
            key: self._place(self._open(sources[key], may_rewrite=False), progress) for key in rewritten
        }
        rejected = self._add_to_gpu(placed.values(), old, progress, may_refuse)
        for key in rewritten:
            message = (
                "%s runs each request alone, since the frozen plans have no batches of it; tune it again."
            )
            log.warning(message, sources[key].title)
        return rejected

    def _add_to_gpu(
        self,
        placed: Iterable[EngineModel | _GpuPlacement],
        old: Collection[ModelInstance],
        progress: Progress,
        may_refuse: bool,
    ) -> RejectedModelError | None:
        """Loads the models that are for the GPU. If one is rejected, it loads none, and returns why."""
        wanted = [each for each in placed if isinstance(each, _GpuPlacement)]
        if self.gpu and self._session and (wanted or old or not self._instances):
            kernels = {k for each in wanted if each.preprocessing for k in kernels_for(each.preprocessing)}
            self.gpu.require(kernels, progress)
            try:
                self._session.add([each.request for each in wanted], progress, old, may_refuse)
            except RejectedModelError as error:
                return error
        return None

    def _open_gpu(self) -> "CudaDevice":
        gpu, options = self._stack.enter_context(open_device(self._settings)), session_options(self._settings)
        gpu.name += self._suffix
        streams, pages_weights = self._settings.streams, self._settings.page_weights
        self._session = self._stack.enter_context(open_empty_session(gpu, options, streams, pages_weights))
        self._stack.callback(gpu.make_current)
        self._opening_executors = self._planner.submit(self._open_executors, gpu, self._session)
        return gpu

    def _open_executors(self, gpu: "CudaDevice", session: Session) -> list[Executor]:
        opened = open_executors(gpu, session.contexts, self._settings, self._request_memory)
        executors = self._stack.enter_context(opened)
        self._stack.callback(gpu.make_current)
        return executors

    @property
    def _executors(self) -> list[Executor]:
        """One for each stream, or none without a GPU. It waits for them to open."""
        return self._opening_executors.result() if self.gpu and self._opening_executors else []

    def _no_gpu(self) -> NoDeviceError | None:
        """Why the GPU could not be opened, if it could not. It raises that unless --device is auto."""
        error = self._opening and self._opening.exception()
        if not isinstance(error, NoDeviceError):
            return None
        if self._settings.device != "auto":
            raise NoDeviceError(f"--device {self._settings.device} cannot be used: {error}") from error
        return error

    def _place(self, opened: OpenedModel, progress: Progress) -> EngineModel | _GpuPlacement:
        """Loads a model on the CPU, or prepares its request for the GPU."""
        source, cause = opened.source, self._no_gpu()
        if not self.gpu:
            return self._on_cpu(opened, cause)
        try:
            request = opened.request_to_serve(self._settings, progress)
        except UnsupportedModelError as error:
            if self._settings.device != "auto":
                advice = "--device auto would serve it on the CPU"
                raise ModelError(f"cannot load {source.title}: {error}; {advice}") from error
            return self._on_cpu(opened, error)
        check_labels(source, request.network.signature)
        may_decode = may_decode_jpegs(self._settings, self._request_memory)
        preprocessing = gpu_preprocessing(request.network.signature, source.image) if may_decode else None
        return _GpuPlacement(
            request, ends_in_probabilities(opened.model), preprocessing, bool(opened.rewritten_rows)
        )

    def _on_gpu(self, key: ModelKey, source: ModelSource, placed: _GpuPlacement) -> EngineModel:
        assert self._session
        instance = self._instances[key] = self._session.instances[source.title]
        network, plan = instance.request.network, self._session.plan(source.title)
        if given_up := describe_concessions(plan.concessions):
            log.warning("To fit --memory-limit, %s gives up %s.", source.title, given_up)
        preprocessing = placed.preprocessing if all(each.preprocessor for each in self._executors) else None
        info = replace(
            ModelInfo.on_gpu(network, placed.gives_probabilities, plan), decodes_jpeg=bool(preprocessing)
        )
        info = info.as_rewritten() if placed.is_rewritten else info
        return EngineModel(
            info, GpuRunner(instance, self._session.l2, self._executors, self._planner, preprocessing)
        )

    def _on_cpu(
        self, opened: OpenedModel, cause: NoDeviceError | UnsupportedModelError | RejectedModelError | None
    ) -> EngineModel:
        reason: DeviceReason = cause.reason if cause else "requested"
        source, model, detail = opened.source, opened.model, str(cause or "--device is cpu")
        detail = cause.detail if isinstance(cause, RejectedModelError) else detail
        check_labels(source, declared := with_probed_outputs(signature(model), opened.probe))
        plan = ModelPlan(
            source.title,
            "cpu" + self._suffix,
            file_precision(model),
            policy_without_gpu(self._settings.l2_pinning),
        )
        level = logging.INFO if reason in ("requested", "no_gpu") else logging.WARNING
        log.log(level, "%s runs on the CPU, in the file's own %s: %s", source.title, plan.precision, detail)
        mergeable = bool(opened.probe and opened.probe.mergeable)
        rows = opened.max_rows if mergeable else 1
        info = ModelInfo(declared, mergeable, rows, ends_in_probabilities(model), plan, reason, detail)
        info = info.as_rewritten() if opened.rewritten_rows else info
        return EngineModel(info.with_probe(opened.probe), CpuRunner(opened.on_host))
