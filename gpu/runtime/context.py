"""The execution context: the streams, and all the device memory that a run writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from gpu.device.interface import Device, GrowableArena
from gpu.device.streams import Stream
from gpu.errors import DeviceError
from gpu.plan.budget import COUNTER_BYTES, MemoryRequirement, arena_sizes
from gpu.runtime.reservations import Reservations

# The workspace always has room for the flag that a scan of the outputs sets.
_FLAG_BYTES = 4


@dataclass(frozen=True)
class ExecutionContext:
    """Streams and scratch memory that any number of models share, one batch at a time.

    Kernels and graphs run on `stream`. The other two streams copy to and from the staging buffers. The
    `activation_arena` starts with the split-K counters, which are zero between steps; they cannot lie in the
    workspace, which any step may overwrite. Each arena is as large as the largest of the `reservations`
    that name this context's `index`.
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
    reservations: Reservations
    index: int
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

    @contextmanager
    def reserve(self, required: MemoryRequirement, mid_run: bool = False) -> Iterator["ExecutionContext"]:
        """Grows the arenas to meet a requirement until exit, and gives the context to bind its programs to.

        Raises OutOfMemoryError beyond the limit. If it may end `mid_run`, the arenas keep their contents.
        """
        holds, reservations, lock = ExitStack(), self.reservations, self.device.lock
        required = replace(required, context=self.index)
        try:
            with lock:
                reservations.requirements.append(required)
                reservations.require_limit()
                reservations.update_pager()
            if reservations.pager:
                # Models that are in use need the lock to finish.
                reservations.pager.require_room(may_wait=not lock.is_held)
            with lock:
                for arena, nbytes in self._sizes():
                    arena.grow(nbytes)
                reservations.require_limit()
                counters = holds.enter_context(self.activation_arena.hold())
                bound = replace(self, held=(counters, holds.enter_context(self.workspace.hold())))
                bound.clear_counters()
            yield bound
        finally:
            with lock:
                holds.close()
                reservations.requirements.remove(required)
                for arena, nbytes in self._sizes():
                    (arena.trim if mid_run else arena.shrink)(min(nbytes, arena.nbytes))
                reservations.update_pager()
                # After a fault this fails too, and must not hide the first error.
                with suppress(DeviceError):
                    self.stream.fill(self.activation_arena.address, 0, COUNTER_BYTES)

    def clear_counters(self) -> None:
        self.stream.fill(self.counters, 0, COUNTER_BYTES)

    def _sizes(self) -> list[tuple[GrowableArena, int]]:
        sizes = arena_sizes(self.reservations.requirements, self.index)
        return [
            (self.activation_arena, COUNTER_BYTES + sizes.activation_bytes),
            (self.workspace, max(_FLAG_BYTES, sizes.workspace_bytes)),
            (self.input_staging, sizes.inbound_bytes),
            (self.output_staging, sizes.outbound_bytes),
        ]


@contextmanager
def open_context(
    device: Device, reservations: Reservations | None = None, index: int = 0
) -> Iterator[ExecutionContext]:
    """Creates a context. Those of one device share their `reservations`, and each has its own `index`."""
    reservations = reservations or Reservations()
    with (
        device.growable(COUNTER_BYTES) as activations,
        device.growable(_FLAG_BYTES) as workspace,
        device.growable(0) as inputs,
        device.growable(0) as outputs,
        device.stream() as stream,
        device.stream() as upload,
        device.stream() as download,
    ):
        reservations.arenas.extend((activations, workspace))
        context = ExecutionContext(
            device, stream, upload, download, activations, workspace, inputs, outputs, reservations, index
        )
        context.clear_counters()
        yield context
