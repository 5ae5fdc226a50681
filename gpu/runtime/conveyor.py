"""Running batches without waiting for them, so that one's copies overlap another's kernels.

    inbound    upload 1    upload 2          upload 3
    main               in, graph 1, out  in, graph 2, out
    outbound                             download 1        download 2

A graph overwrites the activation arena, which holds its inputs and outputs. So what travels meanwhile lies in
a staging buffer, and "in" and "out" are copies on the device.
"""

import itertools
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gpu.graph.tensors import Array
from gpu.kernels.resample import Picture, Recipe
from gpu.plan.program import staging_bytes
from gpu.runtime.arenas import SharedArenas
from gpu.runtime.finite import scan_outputs
from gpu.runtime.loaded import LoadedProgram, Transfer, Work, inward, outward, with_starts
from gpu.runtime.pictures import Darkroom
from gpu.runtime.queues import Mark

MOST_IN_FLIGHT = 2


@dataclass(frozen=True)
class Flight:
    """A batch under way. Its inputs and outputs must stay where they are until it has landed."""

    end: Mark
    non_finite: Array | None = None

    def land(self) -> bool:
        """Waits for the outputs, and returns whether they are known to be finite."""
        self.end.wait()
        return self.non_finite is not None and not self.non_finite[0]


class Conveyor:
    def __init__(self, shared: SharedArenas, flags: Array, darkroom: Darkroom | None) -> None:
        self._shared, self.darkroom = shared, darkroom
        self._flags = itertools.cycle([flags[index : index + 1] for index in range(MOST_IN_FLIGHT)])
        self._inbound_vacant = self._outbound_vacant = Mark()

    def launch(
        self, loaded: LoadedProgram, batch: Sequence[Work], recipe: Recipe | None, is_behind: bool
    ) -> Flight:
        """Call it in a turn. A batch that `is_behind` no other has nothing to overlap its upload with."""
        program, main = loaded.program, loaded.device.queues.main
        if is_behind and staging_bytes(program.inputs):
            self._upload_staged(loaded.uploads(batch))
        else:
            main.copy(inward(loaded.uploads(batch)))
        self._develop(recipe, loaded, batch)
        transfers = loaded.downloads(batch, loaded.execute(batch))
        flag, rows = None, sum(work.rows or 0 for work in batch) or None
        if scan_outputs(loaded, rows, self._shared.workspace.address):
            flag = next(self._flags)
            main.copy([(flag.ctypes.data, self._shared.workspace.address, flag.nbytes)])
        if staging_bytes(program.outputs):
            return Flight(self._download_staged(transfers), flag)
        main.copy(outward(transfers))
        return Flight(main.mark(), flag)

    def _develop(self, recipe: Recipe | None, loaded: LoadedProgram, batch: Sequence[Work]) -> None:
        for name, port in loaded.program.inputs.items():
            rows = ((start, work.inputs[name]) for start, work in with_starts(batch))
            pictures = {row: x for row, x in rows if isinstance(x, Picture)}
            if pictures and recipe and self.darkroom and port.place:
                self.darkroom.develop(recipe, pictures, loaded.activations + port.place.offset)
                continue
            for picture in pictures.values():
                picture.failed = True

    def _upload_staged(self, transfers: Sequence[Transfer]) -> None:
        main, inbound, _ = self._shared.device.queues
        if pairs := _staged(transfers, self._shared.inbound.address):
            inbound.follow(self._inbound_vacant)
            inbound.copy(inward(staged for _, staged in pairs))
            main.follow(inbound.mark())
            main.copy([(real.address, staged.address, real.nbytes) for real, staged in pairs])
            self._inbound_vacant = main.mark()

    def _download_staged(self, transfers: Sequence[Transfer]) -> Mark:
        main, _, outbound = self._shared.device.queues
        pairs = _staged(transfers, self._shared.outbound.address)
        main.follow(self._outbound_vacant)
        main.copy([(staged.address, real.address, real.nbytes) for real, staged in pairs])
        outbound.follow(main.mark())
        outbound.copy(outward(staged for _, staged in pairs))
        self._outbound_vacant = outbound.mark()
        return self._outbound_vacant


@contextmanager
def open_conveyor(shared: SharedArenas, darkroom: Darkroom | None = None) -> Iterator[Conveyor]:
    flags = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.int32)
    with shared.device.pinned(flags):
        yield Conveyor(shared, flags, darkroom)


def _staged(transfers: Sequence[Transfer], address: int) -> list[tuple[Transfer, Transfer]]:
    """Each that has anything to move, and the same at its place in a staging buffer."""
    moving = [transfer for transfer in transfers if transfer.parts]
    places = itertools.accumulate((transfer.nbytes for transfer in moving), initial=address)
    return [(real, Transfer(place, real.parts)) for real, place in zip(moving, places, strict=False)]
