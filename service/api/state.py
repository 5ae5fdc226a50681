"""What the routes share."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.requests import Request

from gpu.graph.tensors import Array
from service.api.body import client_gone
from service.api.protocol import Call
from service.engine.messages import ModelInfo
from service.engine.supervisor import Engine
from service.errors import RequestError, unavailable
from service.metrics import Metrics
from service.models.source import ModelSource
from service.settings import Settings


@dataclass(frozen=True)
class State:
    settings: Settings
    sources: Mapping[str, ModelSource]
    engine: Engine
    metrics: Metrics
    _admitted: Counter[str] = field(default_factory=Counter)

    def source(self, name: str) -> ModelSource:
        if name not in self.sources:
            raise RequestError(404, f"there is no model {name[:100]!r}; the models are {list(self.sources)}")
        return self.sources[name]

    def info(self, name: str) -> ModelInfo:
        if self.source(name).name not in self.engine.models:
            raise unavailable("the model is loading")
        return self.engine.models[name]

    @contextmanager
    def place_in_queue(self, source: ModelSource) -> Iterator[None]:
        if self._admitted[source.name] >= self.settings.max_queue:
            raise unavailable(f"{self.settings.max_queue} requests are waiting already (--max-queue)")
        self._admitted[source.name] += 1
        try:
            with self.metrics.queue_depth.labels(source.name, source.version).track_inprogress():
                yield
        finally:
            self._admitted[source.name] -= 1

    async def infer(self, request: Request, source: ModelSource, call: Call) -> dict[str, Array]:
        """Gives up when the client goes. The body must have been read: the next message is then that."""
        answer = asyncio.ensure_future(self.engine.infer(source.name, call.inputs, list(call.outputs)))
        gone = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise client_gone()
            return answer.result()
        finally:
            answer.cancel()
            gone.cancel()


def state_of(request: Request) -> State:
    state: State = request.app.state.convserve
    return state
