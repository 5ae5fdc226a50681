"""`convserve serve`: listen, load, serve, drain."""

import asyncio
import gc
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

import uvicorn
import uvloop

from gpu.errors import UserError
from service.api.app import create_app
from service.api.state import State
from service.console import console
from service.engine.launcher import EngineProcess
from service.engine.messages import Ready, Start
from service.engine.supervisor import Engine
from service.metrics import Metrics
from service.models.source import ModelSource, resolve_models
from service.settings import Settings
from service.summary import start_up_summary

_DRAIN_SECONDS = 25


def serve(first: EngineProcess, models: Sequence[str], settings: Settings) -> None:
    # A port that is taken is reported before a long download, not after it.
    with _bind(settings.host, settings.port) as listener:
        uvloop.run(_serve(first, listener, resolve_models(models, settings), settings))


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port"
        ) from error


async def _serve(
    first: EngineProcess, listener: socket.socket, sources: Sequence[ModelSource], settings: Settings
) -> None:
    metrics = Metrics(sources)
    engine = Engine(first, Start(settings, sources), metrics)
    app = create_app(State(settings, {source.name: source for source in sources}, engine, metrics))
    config = uvicorn.Config(
        app, http="httptools", ws="none", lifespan="off", log_config=None, access_log=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )  # fmt: skip
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.should_exit = True

    def announce(ready: Ready) -> None:
        for source in sources:
            _check_labels(source, ready)
        # A full collection of all that start-up has made would now and then stall every request.
        gc.collect()
        gc.freeze()
        console.print(start_up_summary(ready, sources, _url(listener)))

    # uvicorn raises the signal again once it has drained. These handlers turn that into exit status 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    supervisor = asyncio.create_task(engine.supervise(announce))
    supervisor.add_done_callback(stop)
    try:
        await server.serve([listener])
    finally:
        supervisor.cancel()
        with suppress(asyncio.CancelledError):
            await supervisor


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check_labels(source: ModelSource, ready: Ready) -> None:
    """A title or a missing line in a labels file would shift every name by one."""
    [first, *others] = ready.models[source.name].signature.outputs
    classes = first.dims[1] if first.dims and len(first.dims) == 2 and not others else 0
    if source.labels and classes > 1 and classes != len(source.labels):
        raise UserError(
            f"{source.name} has {classes} classes, but {len(source.labels)} labels; give one for each class, "
            "with no title or blank line, or set labels = [] for it in the config file"
        )
