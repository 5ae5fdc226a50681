"""What a worker's routes and gRPC methods share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.requests import Request

from service.config.credentials import Credentials
from service.config.settings import Settings
from service.ipc.budget import ByteBudget
from service.ipc.channel import RpcChannel
from service.ipc.counters import SharedCounters
from service.ipc.pools import MemoryPools
from service.ipc.view import ServedModel, ServerView
from service.ipc.worker_messages import DemandModel
from service.tasks.answers import task_of
from service.tasks.task import PredictTask
from service.worker.dispatcher import Dispatcher
from service.worker.output_shapes import OutputShapes

T = TypeVar("T")
# Work on more bytes than this can take seconds.
LONG_WORK_BYTES = 4 << 20


@dataclass
class WorkerState:
    """A worker's shared objects. `in_flight` counts the requests that a drain waits for. Long
    work has threads of its own, so that ordinary requests never queue behind it."""

    worker: int
    settings: Settings
    credentials: Credentials
    shared_counters: SharedCounters
    pools: MemoryPools
    dispatcher: Dispatcher
    supervisor: RpcChannel
    threads: Executor
    long_threads: Executor
    image_budget: ByteBudget
    grpc_budget: ByteBudget
    view: ServerView
    output_shapes: OutputShapes = field(default_factory=OutputShapes)
    in_flight: int = 0
    _tasks: dict[int, PredictTask] = field(default_factory=dict)
    _demands: dict[str, asyncio.Task[object]] = field(default_factory=dict)

    async def demand(self, name: str) -> None:
        """Under --load-on-demand, waits for a model that is not served to be loaded. If that fails, the view
        has the reason. A worker's callers share one call, and the load goes on if they leave."""
        if not self.settings.load_on_demand or name in self.view.versions:
            return
        if not (task := self._demands.get(name)):
            task = self._demands[name] = asyncio.create_task(self.supervisor.call(DemandModel(name)))
            task.add_done_callback(lambda _: self._demands.pop(name).exception())
        await asyncio.shield(task)

    def task_of(self, model: ServedModel) -> PredictTask:
        """The model's task, which is made once for each load. Raises InputError if it has none."""
        if not (task := self._tasks.get(model.key.serial)):
            kept = {
                key.serial: self._tasks[key.serial] for key in self.view.loaded if key.serial in self._tasks
            }
            self._tasks = kept | {model.key.serial: (task := task_of(model.description))}
        return task

    async def compute(self, work: Callable[[], T], is_slow: bool = True, is_long: bool = False) -> T:
        """Runs `work`, on a thread if it is slow. It may then outlive its request, so it must not write to
        shared memory."""
        if not is_slow:
            return work()
        threads = self.long_threads if is_long else self.threads
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)


def state_of(request: Request) -> WorkerState:
    state: WorkerState = request.scope["state"]["worker"]
    return state
