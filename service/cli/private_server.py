"""A server in a child process, for one command's own use."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from gpu.errors import InputError, UserError
from gpu.processes import spawn
from service.cli.serve import run_server
from service.cli.summary import describe
from service.config.logs import say
from service.config.settings import Settings
from service.ipc.snapshot import EngineSnapshot
from service.ipc.view import ModelKey
from service.models.source import ModelSource
from service.tasks.answers import task_of

# Nobody else waits for this server, and a full batch of a large model can take minutes on a CPU.
_STALL_SECONDS = 3600


class PrivateServer(NamedTuple):
    """Where the server listens, the key that it alone knows, and its model's name and task."""

    port: int
    key: str
    model: str
    task: str
    parameters: tuple[str, ...]


@contextmanager
def private_server(settings: Settings, model: str) -> Iterator[PrivateServer]:
    """Serves one model on a free loopback port. Raises UserError if it does not start, or has no task."""
    key = secrets.token_hex(16)
    with tempfile.NamedTemporaryFile("w") as key_file:
        print(key, file=key_file, flush=True)
        own = {"host": "127.0.0.1", "port": 0, "api_key_file": Path(key_file.name), "drain_timeout": 0}
        own |= {} if "stall_timeout" in settings.model_fields_set else {"stall_timeout": _STALL_SECONDS}
        unused = dict.fromkeys(("grpc_port", "tls_cert", "tls_key", "model_control", "client_shared_memory"))
        unused |= {"load_on_demand": False, "idle_unload": None}
        process, receiver = spawn(partial(_serve, settings.model_copy(update=own | unused), model, key))
        try:
            yield _started(receiver)
        finally:
            process.terminate()
            process.join()
            receiver.close()


def _started(receiver: Connection) -> PrivateServer:
    try:
        report: PrivateServer | str = receiver.recv()
    except EOFError:
        raise UserError("the server ended before it was ready") from None
    if isinstance(report, str):
        raise UserError(report)
    return report


def _serve(settings: Settings, model: str, key: str, sender: Connection) -> None:
    """Runs the server, and sends its description or else why it is of no use."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.getLogger("service.supervisor.server").setLevel(logging.WARNING)

    def report(snapshot: EngineSnapshot, sources: Mapping[ModelKey, ModelSource], url: str, _: str) -> str:
        model_key = max(sources, key=lambda each: int(each.version))
        source, info = sources[model_key], snapshot.models[model_key]
        say("\n".join(describe(source, info, snapshot.gpu.description if snapshot.gpu else "")))
        try:
            task = task_of(info.description(source))
            sender.send(
                PrivateServer(int(url.rpartition(":")[2]), key, source.name, task.name, task.parameters)
            )
        except InputError as error:
            sender.send(f"{source.title}: {error}")
        return ""

    try:
        run_server(settings, [model], report)
    except UserError as error:
        sender.send(str(error))
