"""The engine process. It serves until its control socket closes."""

import gc
import sys
from contextlib import ExitStack, closing

from gpu.errors import UserError
from service.config.logs import configure_logging, progress_bars
from service.engine.core import Fleet, return_host_memory
from service.engine.loading import Loader
from service.engine.worker_connections import Switchboard
from service.ipc.channel import BlockingChannel
from service.ipc.children import Ends
from service.ipc.counters import Ledger
from service.ipc.engine_messages import LoadFailed, Start
from service.ipc.memory import SharedMemory

_SWITCH_SECONDS = 1e-4
# A full queue of requests is thousands of objects, none of them in a cycle.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main(ends: Ends, memory_descriptor: int) -> int:
    channel = BlockingChannel(ends.control)
    orders = channel.receive()
    if not isinstance(start := next(orders, None), Start):
        return 1
    configure_logging(start.settings.log_format)
    with ExitStack() as stack:
        try:
            fleet = _start(start, ends, SharedMemory(memory_descriptor), channel, stack)
        except UserError as error:
            channel.send(LoadFailed(str(error)))
            return 1
        for order in orders:
            fleet.change(order)
    return 0


def _start(
    start: Start, ends: Ends, memory: SharedMemory, channel: BlockingChannel, stack: ExitStack
) -> Fleet:
    loader = stack.enter_context(
        closing(Loader(start.settings, start.suffix, memory.bytes[start.layout.pinned]))
    )
    with progress_bars() as progress:
        loaded = loader.load(start.sources, progress, skip_broken=start.skip_broken)
    # Planning a new shape is pure Python. By default it would hold the interpreter for 5 ms at each of a
    # batch's calls to the driver, and now and then for a collection of all that loading has made.
    sys.setswitchinterval(_SWITCH_SECONDS)
    return_host_memory()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    ledger, process = Ledger(memory, start.layout), start.layout.workers + start.index
    switchboard = Switchboard(ends.links, ledger.pulses(process)[:1], channel.send, start.layout.spin_seconds)
    stack.callback(switchboard.close)
    fleet = stack.enter_context(closing(Fleet(loader, memory, ledger, process, switchboard, channel.send)))
    fleet.keep_regions(start.regions)
    changed = fleet.admit(start.sources, loaded)
    stack.enter_context(switchboard.running(fleet))
    channel.send(changed)
    return fleet
