"""Weight paging: a model's weights leave the device, and come back at the address that its graphs know.

Weights are resident while anyone holds them. Page-ins are served in turn, on a thread and a stream of their
own, and evict the least recently used weights that nobody holds. If all are held, the pager *drains*: it
grants no new holds, and holders let go once they have run the requests that they already had.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from gpu.device.interface import AddressRange, Device
from gpu.device.streams import Event, Stream
from gpu.errors import DeviceError, OutOfMemoryError
from gpu.graph.tensors import Array
from gpu.plan.weight_arena import WeightArena
from gpu.runtime.weights import page_locked_weights

# Takes whether the weights are resident, and the seconds of a page-in if one has just ended.
PagingObserver = Callable[[bool, float | None], None]


@dataclass(eq=False)
class PagedWeights:
    """One model's weights, on the host and at times on the device. Only the pager changes the fields.

    `last_read` follows work that reads them and was left running.
    """

    pager: "WeightPager"
    host: Array
    range: AddressRange
    is_resident: bool = False
    holders: int = 0
    waiters: list[Future[None]] = field(default_factory=list)
    last_read: Event = field(default_factory=Event)
    observer: PagingObserver | None = None

    @contextmanager
    def resident(self) -> Iterator[None]:
        """Waits until they are on the device, and keeps them there. Do not hold the device's lock."""
        if not self.pager.try_hold(self):
            self.pager.hold(self).result()
        try:
            yield
        finally:
            self.pager.release(self)


class WeightPager:
    """Keeps the resident weights within the room that it is given. It never takes the device's lock.

    `draining_since` is on the clock of `time.perf_counter`.
    """

    def __init__(self, device: Device, stream: Stream) -> None:
        self._device, self._stream = device, stream
        self._changed = threading.Condition()
        self._room_bytes = self._mapped_bytes = 0
        # The least recently used come first.
        self._resident: OrderedDict[PagedWeights, None] = OrderedDict()
        self._wanted: deque[PagedWeights] = deque()
        self._arriving: PagedWeights | None = None
        self._is_open = True
        self.draining_since: float | None = None
        self._thread = threading.Thread(target=self._serve, name="pager")
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        self._thread.join()

    @contextmanager
    def add(self, arena: WeightArena) -> Iterator[PagedWeights]:
        """Packs a model's weights on the host, and pages them until exit, when no batch may be using them."""
        device = self._device
        with page_locked_weights(device, arena) as host, device.address_range(host.nbytes) as addresses:
            weights = PagedWeights(self, host, addresses)
            try:
                yield weights
            finally:
                self._remove(weights)

    def observe(self, weights: PagedWeights, observer: PagingObserver) -> None:
        """Calls the observer now and after every change. It must not call the pager."""
        with self._changed:
            observer(weights.is_resident, None)
            weights.observer = observer

    def hold(self, weights: PagedWeights) -> Future[None]:
        """Asks for a hold, which lasts from when the future is done until `release`. The future fails with
        the device's error if they cannot be paged in."""
        granted: Future[None] = Future()
        with self._changed:
            weights.waiters.append(granted)
            if weights.is_resident and self.draining_since is None:
                self._grant(weights)
            elif not weights.is_resident and len(weights.waiters) == 1:
                self._wanted.append(weights)
                self._changed.notify_all()
        return granted

    def try_hold(self, weights: PagedWeights) -> bool:
        """Holds the weights if they are resident."""
        with self._changed:
            weights.holders += weights.is_resident
            return weights.is_resident

    def release(self, weights: PagedWeights, running: Event | None = None) -> None:
        """Ends a hold. Work that is still `running` up to an event does not count as a use."""
        with self._changed:
            weights.holders -= 1
            if running:
                weights.last_read = running
            elif weights.is_resident:
                self._resident.move_to_end(weights)
            if self.draining_since is not None:
                self._changed.notify_all()

    def set_room(self, nbytes: int) -> None:
        """Sets the room, which must hold any one model, and evicts what is idle beyond it."""
        with self._changed:
            self._room_bytes = nbytes
            self._evict_for(0)
            self._changed.notify_all()

    def require_room(self, may_wait: bool) -> None:
        """Returns once the resident weights are within the room. Raises OutOfMemoryError if that takes a wait
        that it may not make."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._evict_for(0), None if may_wait else 0):
                raise OutOfMemoryError("the models whose weights would have to make room are in use")

    def _serve(self) -> None:
        self._device.make_current()
        while self._page_in_next():
            pass

    def _page_in_next(self) -> bool:
        if not (weights := self._await_turn()):
            return False
        started, failure = time.perf_counter(), None
        try:
            self._page_in(weights)
        except DeviceError as error:
            failure = error
        with self._changed:
            self._arriving = None
            if failure:
                self._mapped_bytes -= weights.range.nbytes
                while weights.waiters:
                    weights.waiters.pop().set_exception(failure)
            else:
                self._resident[weights], weights.is_resident = None, True
                if weights.observer:
                    weights.observer(True, time.perf_counter() - started)
                self._grant(weights)
            self._changed.notify_all()
        return True

    def _await_turn(self) -> PagedWeights | None:
        """Waits for wanted weights and for room for them, which it counts as taken. None once closed."""
        with self._changed:
            while self._is_open:
                if not self._evict_for(self._wanted[0].range.nbytes if self._wanted else 0):
                    self.draining_since = self.draining_since or time.perf_counter()
                else:
                    self._stop_draining()
                    if self._wanted:
                        self._arriving = self._wanted.popleft()
                        self._mapped_bytes += self._arriving.range.nbytes
                        return self._arriving
                self._changed.wait()
            return None

    def _stop_draining(self) -> None:
        if self.draining_since is not None:
            self.draining_since = None
            for weights in self._resident:
                self._grant(weights)
            self._changed.notify_all()

    def _page_in(self, weights: PagedWeights) -> None:
        while True:
            try:
                weights.range.map()
                break
            except OutOfMemoryError:
                # The device has less memory than the limit, or another process has taken some.
                with self._changed:
                    if not self._evict_oldest():
                        raise
        self._stream.write(weights.range.address, weights.host)
        self._stream.synchronize()

    def _grant(self, weights: PagedWeights) -> None:
        while weights.waiters:
            weights.holders += 1
            weights.waiters.pop().set_result(None)

    def _evict_for(self, nbytes: int) -> bool:
        """Evicts idle weights until that much room is free, and returns whether it is."""
        while self._mapped_bytes + nbytes > self._room_bytes:
            if not self._evict_oldest():
                return False
        return True

    def _evict_oldest(self) -> bool:
        if not (weights := next((each for each in self._resident if not each.holders), None)):
            return False
        self._evict(weights)
        if weights.waiters:
            self._wanted.append(weights)
        return True

    def _evict(self, weights: PagedWeights) -> None:
        with suppress(DeviceError):  # after a fault, the next batch reports it
            weights.last_read.synchronize()
        weights.range.unmap()
        del self._resident[weights]
        weights.is_resident, weights.last_read = False, Event()
        self._mapped_bytes -= weights.range.nbytes
        if weights.observer:
            weights.observer(False, None)
        self._changed.notify_all()

    def _remove(self, weights: PagedWeights) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._arriving is not weights)
            if weights in self._wanted:
                self._wanted.remove(weights)
            if weights.is_resident:
                self._evict(weights)
            while weights.waiters:
                weights.waiters.pop().cancel()
            self._changed.notify_all()


@contextmanager
def open_pager(device: Device) -> Iterator[WeightPager]:
    with device.stream() as stream, closing(WeightPager(device, stream)) as pager:
        yield pager
