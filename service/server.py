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
from service.engine.catalog import Catalog
from service.engine.control import ModelControl
from service.engine.launcher import EngineProcess
from service.engine.planned import Snapshot
from service.engine.supervisor import Engine
from service.metrics import Metrics
from service.models.source import repositories_among, resolve_models
from service.settings import Settings
from service.summary import start_up_summary

_DRAIN_SECONDS = 25


def serve(first: EngineProcess, models: Sequence[str], settings: Settings) -> None:
    # A port that is taken is reported before a long download, not after it.
    with _bind(settings.host, settings.port) as listener:
        uvloop.run(_serve(first, listener, models, settings))


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port"
        ) from error


async def _serve(
    first: EngineProcess, listener: socket.socket, models: Sequence[str], settings: Settings
) -> None:
    repositories = repositories_among(models)
    if settings.model_control and not repositories:
        raise UserError("--model-control needs a repository among the models: a folder of NAME/1/model.onnx")
    catalog = Catalog(resolve_models(models, settings))
    metrics = Metrics(catalog.sources)
    engine = Engine(first, settings, catalog, metrics)
    control = ModelControl(engine, repositories, settings) if settings.model_control else None
    app = create_app(State(settings, engine, metrics, control))
    config = uvicorn.Config(
        app, http="httptools", ws="none", lifespan="off", log_config=None, access_log=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )  # fmt: skip
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.should_exit = True

    def announce(snapshot: Snapshot) -> None:
        # A full collection of all that start-up has made would now and then stall every request.
        gc.collect()
        gc.freeze()
        console.print(start_up_summary(snapshot, catalog.sources, _url(listener)))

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
