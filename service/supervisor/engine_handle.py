"""The supervisor's handle on one engine, across restarts of its process."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gpu.errors import ModelError, UserError
from service.config.settings import Settings
from service.ipc.channel import Channel
from service.ipc.children import ChildProcess, SocketPasser
from service.ipc.engine_messages import (
    ChangeApplied,
    ChangeFailed,
    EngineCommand,
    GpuReadings,
    PinningChanged,
    ShapePlanned,
    ShapesReleased,
    StartEngine,
    UnloadModels,
    WorkerDetached,
)
from service.ipc.snapshot import EngineSnapshot
from service.protocol.errors import unavailable
from service.supervisor.watchdog import end_process


class EngineHandle:
    """Sends an engine its commands, and tracks its state. `snapshot` outlives a process. `attached` has the
    workers whose memory the engine may touch."""

    def __init__(self, index: int, settings: Settings) -> None:
        devices = settings.devices
        device, duplicates = devices[index], devices[:index].count(devices[index])
        self.index, self.suffix = index, f".{duplicates}" if duplicates else ""
        self.title = f"the engine on {device}{self.suffix}" if devices[1:] else "the engine"
        # Engines that share a GPU do not pin under auto: each would measure as if the L2 were its own, and
        # pinning loses where it is shared.
        shares_l2 = device != "cpu" and devices.count(device) > 1 and settings.l2_pinning == "auto"
        mode = "off" if shares_l2 else settings.l2_pinning
        self.settings = settings.model_copy(update={"device": device, "l2_pinning": mode})
        self.snapshot, self.has_loaded, self.is_running = EngineSnapshot(), False, False
        self.restarts = self.l2_switches = 0
        self.attached: set[int] = set()
        self._child: ChildProcess | None = None
        self._channel: Channel | None = None
        self._links: dict[int, socket.socket] = {}
        self._change: asyncio.Future[Exception | None] | None = None

    @property
    def devices(self) -> set[str]:
        """The engine's devices, as the metrics name them."""
        named = {model.plan.device for model in self.snapshot.models.values()}
        named |= {self.snapshot.gpu.name} if self.snapshot.gpu else set()
        return named or ({f"cpu{self.suffix}"} if self.has_loaded else set())

    async def start(self, child: ChildProcess, start: StartEngine) -> None:
        """Has a new process load its models, and waits for that. Raises UserError if it fails."""
        self._child, self._channel = child, await Channel.open(child.sockets.control.dup())
        self._channel.send(start)
        if not isinstance(loaded := await self._channel.receive(), ChangeApplied):
            raise UserError(loaded.message if loaded else "the engine ended while it was loading")
        before = self.snapshot.models
        if any(before.get(key, info).plan.device != info.plan.device for key, info in loaded.added.items()):
            raise UserError("a model could not be loaded on the device that it had")
        self.snapshot, self.has_loaded, self.is_running = EngineSnapshot().after(loaded), True, True

    async def listen(self, on_shape: Callable[[ShapePlanned], None]) -> None:
        """Applies the engine's reports until its process ends."""
        while self._channel and (report := await self._channel.receive()):
            match report:
                case ChangeApplied():
                    self._update(self.snapshot.after(report))
                    self._finish_change(None)
                case ChangeFailed():
                    self._finish_change(ModelError(report.message))
                case ShapePlanned():
                    self._update(self.snapshot.with_shape(report))
                    on_shape(report)
                case ShapesReleased():
                    self._update(self.snapshot.without_shapes(report))
                case PinningChanged() if gpu := self.snapshot.gpu:
                    self._update(self.snapshot.with_gpu(replace(gpu, l2=report.l2)))
                case GpuReadings() if gpu := self.snapshot.gpu:
                    l2 = replace(gpu.l2, set_aside_bytes=report.set_aside_bytes)
                    self._update(self.snapshot.with_gpu(replace(gpu, l2=l2, allocations=report.allocations)))
                case WorkerDetached():
                    self._links.pop(report.worker).close()
                    self.attached.remove(report.worker)

    async def execute(self, command: EngineCommand) -> None:
        """Sends a command and waits for its result. Call it for one at a time. Raises ModelError if the
        command fails, or RequestError if the engine is gone."""
        if not (self._channel and self.is_running):
            if isinstance(command, UnloadModels):
                self.snapshot = self.snapshot.after(ChangeApplied({}, command.keys, self.snapshot.gpu))
            raise unavailable("the engine is restarting")
        self._change = asyncio.Future()
        self._channel.send(command)
        if error := await asyncio.shield(self._change):
            raise error

    def link(self, worker: int, passer: SocketPasser) -> None:
        """Gives this engine and that worker a socket to each other, unless they have one."""
        if self._child and self.is_running and worker not in self.attached:
            own, theirs = socket.socketpair()
            with theirs:
                self._links[worker] = own
                self.attached.add(worker)
                self._child.sockets.links.send(own, worker)
                passer.send(theirs, self.index)

    async def stop(self, grace_seconds: float = 0) -> None:
        """Ends the process. Its links are shut down first, so the workers know at once, even if it hangs in
        the driver and is slow to end."""
        self.is_running = False
        while self._links:
            with suppress(OSError), self._links.popitem()[1] as link:
                link.shutdown(socket.SHUT_RDWR)
        self._finish_change(unavailable("the engine ended during the change", "failed"))
        if self._channel:
            self._channel.close()
        if self._child:
            await end_process(self._child, grace_seconds)
        self.attached.clear()

    def _update(self, snapshot: EngineSnapshot) -> None:
        if (old := self.snapshot.gpu) and (new := snapshot.gpu):
            self.l2_switches += old.l2.set_aside_bytes != new.l2.set_aside_bytes
        self.snapshot = snapshot

    def _finish_change(self, error: Exception | None) -> None:
        if self._change:
            self._change.set_result(error)
        self._change = None
