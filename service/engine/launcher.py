"""Starting an engine process. This imports nothing heavy, so the first can load while the server does."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

_LEAST_SHARED_BYTES = 256 << 20


def create_shared_memory(max_body_bytes: int) -> int:
    """Its descriptor. It has no name, so it needs no room in /dev/shm and goes with its last user."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("convserve")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    # As JSON, an element can take a quarter of the bytes that it takes in memory.
    os.ftruncate(descriptor, max(_LEAST_SHARED_BYTES, 4 * max_body_bytes))
    return descriptor


class EngineProcess:
    def __init__(self, memory_descriptor: int) -> None:
        self.memory_descriptor = memory_descriptor
        self.socket, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), memory_descriptor)
            # -P keeps the working directory's packages out, and a session of its own keeps Ctrl-C out.
            command = [sys.executable, "-P", "-m", "service.engine", *map(str, descriptors)]
            self._process = subprocess.Popen(command, pass_fds=descriptors, start_new_session=True)

    def close(self, patience_seconds: float = 0) -> None:
        """Waits that long for it to end by itself, and then kills it and its compilers."""
        if self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience_seconds)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.socket.close()
