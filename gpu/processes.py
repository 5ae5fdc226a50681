"""Child processes that cannot outlive their parent."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

_PR_SET_PDEATHSIG = 1


def die_with(parent_pid: int) -> None:
    """Has Linux kill this process when the thread that started it ends, however that ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def spawn(serve: Callable[[Connection], None]) -> tuple[BaseProcess, Connection]:
    """Starts a fresh interpreter that runs `serve`. Returns it, and this side of its pipe."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with theirs:
        (process := context.Process(target=_run, args=(serve, theirs, os.getpid()))).start()
    return process, pipe


def _run(serve: Callable[[Connection], None], pipe: Connection, parent_pid: int) -> None:
    die_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    serve(pipe)
