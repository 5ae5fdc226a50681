"""The execution context: the streams, and all the device memory that a run writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from gpu.device.interface import Device, GrowableArena
from gpu.device.streams import Stream
from gpu.errors import DeviceError, OutOfMemoryError
from gpu.plan.budget import COUNTER_BYTES, Footprint, MemoryRequirement, footprint, mebibytes

# The workspace always has room for the flag that a scan of the outputs sets.
_FLAG_BYTES = 4


@dataclass(frozen=True)
class ExecutionContext:
    """Streams and scratch memory that any number of models share, one batch at a time.

    Kernels and graphs run on `stream`. The other two streams copy to and from the staging buffers. The
    `activation_arena` starts with the split-K counters, which are zero between steps; they cannot lie in the
    workspace, which any step may overwrite. Each arena is as large as the largest of the `reservations`.
    A program is bound to the addresses that its reservation has `held`, of the activations and the workspace.
    A subgraph's activations start at an `activation_offset`, above those of the program that runs it.
    """

    device: Device
    stream: Stream
    upload_stream: Stream
    download_stream: Stream
    activation_arena: GrowableArena
    workspace: GrowableArena
    input_staging: GrowableArena
    output_staging: GrowableArena
    limit_bytes: int | None
    reservations: list[MemoryRequirement] = field(default_factory=list)
    held: tuple[int, int] | None = None
    activation_offset: int = 0

    @property
    def counters(self) -> int:
        """The address of the split-K counters."""
        return self.held[0] if self.held else self.activation_arena.address

    @property
    def activations(self) -> int:
        """The address of the activations."""
        return self.counters + COUNTER_BYTES + self.activation_offset

    @property
    def workspace_address(self) -> int:
        return self.held[1] if self.held else self.workspace.address

    def footprint(self) -> Footprint:
        memory = footprint(tuple(self.reservations), self.limit_bytes)
        retained = self.activation_arena.retained_bytes + self.workspace.retained_bytes
        return replace(memory, total_bytes=memory.total_bytes + retained)

    @contextmanager
    def reserve(self, required: MemoryRequirement, mid_run: bool = False) -> Iterator["ExecutionContext"]:
        """Grows the arenas to meet a requirement until exit, and gives the context to bind its programs to.

        Raises OutOfMemoryError beyond the limit. If it may end `mid_run`, the arenas keep their contents.
        """
        holds = ExitStack()
        try:
            with self.device.lock:
                self.reservations.append(required)
                for arena, nbytes in self._sizes(self._within_limit()):
                    arena.grow(nbytes)
                self._within_limit()
                counters = holds.enter_context(self.activation_arena.hold())
                bound = replace(self, held=(counters, holds.enter_context(self.workspace.hold())))
                bound.clear_counters()
            yield bound
        finally:
            with self.device.lock:
                holds.close()
                self.reservations.remove(required)
                for arena, nbytes in self._sizes(self.footprint()):
                    (arena.trim if mid_run else arena.shrink)(nbytes)
                # After a fault this fails too, and must not hide the first error.
                with suppress(DeviceError):
                    self.stream.fill(self.activation_arena.address, 0, COUNTER_BYTES)

    def _within_limit(self) -> Footprint:
        if not (memory := self.footprint()).fits:
            raise OutOfMemoryError(f"it takes {mebibytes(memory.total_bytes)}, over --memory-limit")
        return memory

    def clear_counters(self) -> None:
        self.stream.fill(self.counters, 0, COUNTER_BYTES)

    def _sizes(self, memory: Footprint) -> list[tuple[GrowableArena, int]]:
        return [
            (self.activation_arena, COUNTER_BYTES + memory.activation_bytes),
            (self.workspace, max(_FLAG_BYTES, memory.workspace_bytes)),
            (self.input_staging, memory.inbound_bytes),
            (self.output_staging, memory.outbound_bytes),
        ]


@contextmanager
def open_context(device: Device, limit_bytes: int | None = None) -> Iterator[ExecutionContext]:
    """Creates a context, whose reservations may not take more than `limit_bytes` in all."""
    with (
        device.growable(COUNTER_BYTES) as activations,
        device.growable(_FLAG_BYTES) as workspace,
        device.growable(0) as inputs,
        device.growable(0) as outputs,
        device.stream() as stream,
        device.stream() as upload,
        device.stream() as download,
    ):
        context = ExecutionContext(
            device, stream, upload, download, activations, workspace, inputs, outputs, limit_bytes
        )
        context.clear_counters()
        yield context
