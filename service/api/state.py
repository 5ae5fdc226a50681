"""What the routes share."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from gpu.errors import InputError
from gpu.graph.tensors import Array
from service.api.body import client_gone
from service.api.protocol import Call
from service.engine.control import ModelControl
from service.engine.messages import ModelInfo, ModelKey
from service.engine.supervisor import Engine
from service.errors import Outcome, RequestError, unavailable
from service.metrics import Metrics
from service.models.source import ModelSource
from service.settings import Settings


@dataclass(frozen=True)
class State:
    """`control` is there only if the repository routes are on."""

    settings: Settings
    engine: Engine
    metrics: Metrics
    control: ModelControl | None
    admitted: Counter[str] = field(default_factory=Counter)

    def find(self, request: Request) -> ModelKey:
        """The model that the URL names."""
        return self.engine.catalog.find(request.path_params["model"], request.path_params.get("version"))


class Visit:
    """One request to run a model."""

    def __init__(self, request: Request, held: ExitStack) -> None:
        self._request, self._held, self._state = request, held, state_of(request)
        self.key = self._state.find(request)

    def admit(self) -> tuple[ModelSource, ModelInfo]:
        """Once the body is read, so that a slow upload holds neither a place in the queue nor a model that is
        to be unloaded. From here on the request stays with this load of the model."""
        state, catalog = self._state, self._state.engine.catalog
        self.key = key = state.find(self._request)
        info = state.engine.info(key)
        if state.admitted[key.name] >= state.settings.max_queue:
            raise unavailable(f"{state.settings.max_queue} requests are waiting already (--max-queue)")
        state.admitted[key.name] += 1
        self._held.callback(state.admitted.subtract, [key.name])
        self._held.enter_context(catalog.using(key))
        self._held.enter_context(state.metrics.queue_depth.labels(*key.labels).track_inprogress())
        return catalog.sources[key], info

    async def infer(self, call: Call) -> dict[str, Array]:
        """Gives up when the client goes. The body must have been read: the next message is then that."""
        answer = asyncio.ensure_future(self._state.engine.infer(self.key, call.inputs, list(call.outputs)))
        gone = asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise client_gone()
            return answer.result()
        finally:
            answer.cancel()
            gone.cancel()


@contextmanager
def visiting(request: Request) -> Iterator[Visit]:
    """It is counted by its outcome."""
    started, state = time.perf_counter(), state_of(request)
    outcome: Outcome = "failed"
    with ExitStack() as held:
        visit = Visit(request, held)
        try:
            state.engine.info(visit.key)
            yield visit
            outcome = "ok"
        except (InputError, RequestError) as error:
            outcome = error.outcome if isinstance(error, RequestError) else "invalid"
            raise
        finally:
            state.metrics.answered(visit.key, outcome, time.perf_counter() - started)


def state_of(request: Request) -> State:
    state: State = request.app.state.convserve
    return state
