"""A thread that batches and runs the requests for the models of one device."""

import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext

import numpy as np

from gpu.errors import DeviceError, InputError
from gpu.graph.tensors import Array
from gpu.runtime.device import Device
from service.engine.batcher import Batcher, Limits, Piece
from service.engine.messages import BatchRan, Infer, Message, ModelKey, Reply
from service.engine.runners import Finish, Runner, Work
from service.engine.shared_memory import SharedMemory

log = logging.getLogger(__name__)


class Lane:
    def __init__(self, gpu: Device | None, memory: SharedMemory, send: Callable[[Message], None]) -> None:
        self._gpu, self._memory, self._send = gpu, memory, send
        self._runners: dict[ModelKey, Runner] = {}
        self._batcher = Batcher()
        self._changed = threading.Condition()
        self._open = True
        # Batches whose shape was planned while others ran.
        self._prepared: deque[tuple[Sequence[Piece], Future[Finish]]] = deque()
        # For a request that was split: each piece's outputs that have no place in shared memory.
        self._parts: dict[int, list[dict[str, Array]]] = {}
        self._non_finite: Counter[ModelKey] = Counter()
        self._thread = threading.Thread(target=self._serve, name="lane")
        self._thread.start()

    def add(self, model: ModelKey, runner: Runner, limits: Limits) -> None:
        with self._changed:
            self._runners[model] = runner
            self._batcher.open(model, limits)

    def remove(self, model: ModelKey) -> None:
        """All of its requests must have been answered."""
        with self._changed:
            del self._runners[model], self._non_finite[model]
            self._batcher.close(model)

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
            while self._serve_one():
                pass
        except Exception:
            # Many CUDA errors last as long as the process. The supervisor starts another.
            log.exception("The engine failed")
            os._exit(1)

    def _serve_one(self) -> bool:
        """Apart from the loop, so that an idle lane keeps nothing of an unloaded model alive."""
        if not (taken := self._next_batch()):
            return False
        pieces, prepared = taken
        batch = [self._work(piece) for piece in pieces]
        if not prepared and (future := self._runners[pieces[0].request.model].prepare(batch)):
            self._set_aside(pieces, future)
        else:
            with self._gpu.turn if self._gpu else nullcontext():
                ran = self._run(pieces, batch, prepared)
            self._send(ran)
        return True

    def _next_batch(self) -> tuple[Sequence[Piece], Future[Finish] | None] | None:
        with self._changed:
            while self._open:
                if self._prepared:
                    self._batcher.release(self._prepared[0][0][0].request)
                    return self._prepared.popleft()
                now = time.perf_counter()
                if pieces := self._batcher.take(now):
                    return pieces, None
                deadline = self._batcher.next_deadline()
                self._changed.wait(None if deadline is None else deadline - now)
        return None

    def _set_aside(self, pieces: Sequence[Piece], future: Future[Finish]) -> None:
        def resume(_: object) -> None:
            with self._changed:
                self._prepared.append((pieces, future))
                self._changed.notify()

        with self._changed:
            self._batcher.hold(pieces[0].request)
        future.add_done_callback(resume)

    def _run(
        self, pieces: Sequence[Piece], batch: Sequence[Work], prepared: Future[Finish] | None
    ) -> BatchRan:
        model, started = pieces[0].request.model, time.perf_counter()
        finite = False
        try:
            if prepared:
                self._send(prepared.result()(model))
            refusals, finite = _attempt(self._runners[model], batch)
        except DeviceError:
            raise
        except InputError as error:
            refusals = [error] * len(batch)
        except Exception as error:
            log.exception("%s failed on a batch", model)
            refusals = [error] * len(batch)
        seconds, replies = time.perf_counter() - started, []
        with self._changed:
            self._batcher.charge(model, seconds)
        for piece, work, refusal in zip(pieces, batch, refusals, strict=True):
            if refusal:
                replies.append(self._give_up(piece.request, refusal))
            elif reply := self._answer(piece, work):
                replies.append(reply)
        waits = [started - piece.arrived for piece in pieces if piece.start == 0]
        unchecked = [work for work, refusal in zip(batch, refusals, strict=True) if not (refusal or finite)]
        rows, non_finite = sum(piece.rows for piece in pieces), self._count_non_finite(model, unchecked)
        allocations, set_aside = (self._gpu.allocations, self._gpu.set_aside_bytes) if self._gpu else (0, 0)
        return BatchRan(model, rows, seconds, waits, allocations, set_aside, replies, non_finite)

    def _count_non_finite(self, model: ModelKey, batch: Sequence[Work]) -> int:
        count = sum(
            not _all_finite(work.outputs.values()) and _all_finite(work.inputs.values()) for work in batch
        )
        before, total = self._non_finite[model], self._non_finite[model] + count
        self._non_finite[model] = total
        # At the first, and then each time that the count has doubled.
        if total.bit_length() > before.bit_length():
            advice = "If it runs in fp16, try --precision tf32."
            log.warning(
                "%s has answered finite inputs with NaN or infinity %d times. %s", model, total, advice
            )
        return count

    def _work(self, piece: Piece) -> Work:
        request, view = piece.request, self._memory.view
        rows = ... if request.rows is None else slice(piece.start, piece.stop)
        return Work(
            {name: view(tensor)[rows] for name, tensor in request.inputs.items()},
            {name: view(tensor)[rows] if tensor else None for name, tensor in request.outputs.items()},
            None if request.rows is None else piece.rows,
        )

    def _answer(self, piece: Piece, work: Work) -> Reply | None:
        """None until the request's last piece."""
        request = piece.request
        unshared = {
            name: y for name, y in work.outputs.items() if y is not None and not request.outputs[name]
        }
        self._parts.setdefault(request.id, []).append(unshared)
        if not piece.is_last:
            return None
        if len(parts := self._parts.pop(request.id)) > 1:
            unshared = {name: np.concatenate([part[name] for part in parts]) for name in unshared}
        return Reply(request.id, "ok", outputs=unshared)

    def _give_up(self, request: Infer, error: Exception) -> Reply:
        """The reply frees a request's memory, so its later pieces must not run."""
        with self._changed:
            self._batcher.discard(request.id)
        self._parts.pop(request.id, None)
        if not isinstance(error, InputError):
            return Reply(request.id, "failed", f"{request.model} failed: {error}")
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in request.inputs.items())
        return Reply(request.id, "invalid", f"the model cannot take {shapes}: {error}")


def _attempt(runner: Runner, batch: Sequence[Work]) -> tuple[Sequence[Exception | None], bool]:
    """Each part's refusal, and whether all outputs are known to be finite.

    A host node may refuse one caller's values, such as an index. The others are not to blame, so each then
    runs alone, in the bucket that they had together.
    """
    try:
        return [None] * len(batch), runner.run(batch)
    except InputError as error:
        return [_refusal(runner, batch, work) for work in batch] if batch[1:] else [error], False


def _refusal(runner: Runner, batch: Sequence[Work], work: Work) -> InputError | None:
    try:
        runner.run(batch, only=work)
    except InputError as error:
        return error
    return None


def _all_finite(arrays: Iterable[Array | None]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array is not None and array.dtype.kind == "f")
