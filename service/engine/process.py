"""The engine process. It serves until its control socket closes."""

import gc
import sys
from contextlib import ExitStack, closing

from gpu.errors import UserError
from service.config.logs import configure_logging, progress_bars
from service.engine.core import EngineCore, release_host_memory
from service.engine.loading import EngineLoader
from service.engine.worker_connections import WorkerConnections
from service.ipc.channel import BlockingChannel
from service.ipc.children import ChildSockets
from service.ipc.counters import SharedCounters
from service.ipc.engine_messages import ChangeFailed, StartEngine
from service.ipc.memory import SharedMemory

_SWITCH_SECONDS = 1e-4
# A plan, or a full queue of requests, is thousands of objects, none of them in a cycle.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main(sockets: ChildSockets, memory_descriptor: int) -> int:
    """Loads the models, then carries out the supervisor's commands. Returns the exit status."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    channel = BlockingChannel(sockets.control)
    commands = channel.receive()
    if not isinstance(start := next(commands, None), StartEngine):
        return 1
    configure_logging(start.settings.log_format)
    with ExitStack() as stack:
        try:
            core = _start(start, sockets, SharedMemory(memory_descriptor), channel, stack)
        except UserError as error:
            channel.send(ChangeFailed(str(error)))
            return 1
        for command in commands:
            core.change(command)
    return 0


def _start(
    start: StartEngine,
    sockets: ChildSockets,
    memory: SharedMemory,
    channel: BlockingChannel,
    stack: ExitStack,
) -> EngineCore:
    loader = stack.enter_context(
        closing(EngineLoader(start.settings, start.suffix, memory.bytes[start.layout.pinned]))
    )
    with progress_bars() as progress:
        loaded = loader.load(start.sources, progress, skip_broken=start.skip_broken)
    # Planning a new shape is pure Python. By default it would hold the interpreter for 5 ms at each of a
    # batch's calls to the driver, and now and then for a collection of all that loading has made.
    sys.setswitchinterval(_SWITCH_SECONDS)
    release_host_memory()
    gc.freeze()
    shared_counters, process = SharedCounters(memory, start.layout), start.layout.workers + start.index
    connections = WorkerConnections(
        sockets.links, shared_counters.heartbeats(process)[:1], channel.send, start.layout.spin_seconds
    )
    stack.callback(connections.close)
    core = stack.enter_context(
        closing(EngineCore(loader, memory, shared_counters, process, connections, channel.send))
    )
    core.set_regions(start.regions)
    loader.follow_sharing()
    changed = core.add_models(start.sources, loaded)
    release_host_memory()
    stack.enter_context(connections.running(core))
    channel.send(changed)
    if loader.gpu:
        stack.enter_context(core.following_sharing())
    return core
