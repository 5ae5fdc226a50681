"""A thread that batches and runs the requests for the models of one device."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpu.errors import DeviceError, InputError
from service.engine.batcher import Batcher, Limits, Piece
from service.engine.messages import BatchRan, Infer, Message, Reply
from service.engine.runners import Runner, Work
from service.engine.shared_memory import SharedMemory

if TYPE_CHECKING:
    from gpu.runtime.cuda_device import CudaDevice

log = logging.getLogger(__name__)


class Lane:
    def __init__(
        self,
        runners: Mapping[str, Runner],
        limits: Mapping[str, Limits],
        gpu: "CudaDevice | None",
        memory: SharedMemory,
        send: Callable[[Message], None],
    ) -> None:
        self._runners, self._gpu, self._memory, self._send = runners, gpu, memory, send
        self._batcher = Batcher(limits)
        self._changed = threading.Condition()
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="lane")
        self._thread.start()

    def submit(self, request: Infer) -> None:
        with self._changed:
            self._batcher.add(request, time.perf_counter())
            self._changed.notify()

    def cancel(self, request_id: int) -> None:
        with self._changed:
            cancelled = self._batcher.cancel(request_id)
        if cancelled:
            self._send(Reply(request_id, "cancelled"))

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        try:
            if self._gpu:
                self._gpu.make_current()
            while pieces := self._next_batch():
                self._send(self._run(pieces))
        except Exception:
            # Many CUDA errors last as long as the process. The supervisor starts another.
            log.exception("The engine failed")
            os._exit(1)

    def _next_batch(self) -> list[Piece]:
        with self._changed:
            while self._open:
                now = time.perf_counter()
                if pieces := self._batcher.take(now):
                    return pieces
                deadline = self._batcher.next_deadline()
                self._changed.wait(None if deadline is None else deadline - now)
        return []

    def _run(self, pieces: Sequence[Piece]) -> BatchRan:
        model, started = pieces[0].request.model, time.perf_counter()
        batch = [self._work(piece) for piece in pieces]
        try:
            self._runners[model].run(batch)
            replies = [
                _answer(piece, work) for piece, work in zip(pieces, batch, strict=True) if piece.is_last
            ]
        except DeviceError:
            raise
        except InputError as error:
            replies = self._give_up([Reply(piece.request.id, "invalid", str(error)) for piece in pieces])
        except Exception as error:
            log.exception("%s failed on a batch", model)
            replies = self._give_up(
                [Reply(piece.request.id, "failed", f"{model} failed: {error}") for piece in pieces]
            )
        waits = [started - piece.arrived for piece in pieces if piece.start == 0]
        allocations = self._gpu.allocations if self._gpu else 0
        return BatchRan(
            model,
            sum(piece.rows for piece in pieces),
            time.perf_counter() - started,
            waits,
            allocations,
            replies,
        )

    def _work(self, piece: Piece) -> Work:
        request, view = piece.request, self._memory.view
        rows = ... if request.rows is None else slice(piece.start, piece.stop)
        return Work(
            {name: view(tensor)[rows] for name, tensor in request.inputs.items()},
            {name: view(tensor)[rows] if tensor else None for name, tensor in request.outputs.items()},
            None if request.rows is None else piece.rows,
        )

    def _give_up(self, replies: list[Reply]) -> list[Reply]:
        """The reply frees a request's memory, so its later pieces must not run."""
        with self._changed:
            for reply in replies:
                self._batcher.discard(reply.id)
        return replies


def _answer(piece: Piece, work: Work) -> Reply:
    shared = piece.request.outputs
    unshared = {name: array for name, array in work.outputs.items() if array is not None and not shared[name]}
    return Reply(piece.request.id, "ok", outputs=unshared)
