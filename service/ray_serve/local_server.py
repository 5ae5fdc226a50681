"""Starts a replica's server, and learns its address."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing

from gpu.errors import UserError
from service.supervisor.notify import SOCKET_VARIABLE, read_notice


class LocalServer:
    """A convserve server in a child process, which logs to this process's stderr. Start it from a thread that
    lasts, since it dies with that thread."""

    def __init__(self, arguments: Sequence[str], has_gpu: bool) -> None:
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind("")  # the kernel picks an abstract name
        self._notices.settimeout(0.2)
        # A replica that was given a GPU must not fall back to the CPU unless it is told to.
        environment = ({"CONVSERVE_DEVICE": "cuda"} if has_gpu else {}) | dict(os.environ)
        environment[SOCKET_VARIABLE] = "@" + self._notices.getsockname()[1:].decode()
        command = [sys.executable, "-P", "-m", "service.cli.replica", str(os.getpid()), *arguments]
        self._process = subprocess.Popen(command, env=environment)
        self._is_wanted = True

    def wait_until_ready(self) -> str:
        """Waits for the server to be ready, and returns its URL. From then on, this process ends if the
        server does."""
        notice = {"STATUS": "the replica's log says why"}
        while "READY" not in notice:
            has_ended = self._process.poll() is not None
            try:
                notice = read_notice(self._notices)
            except TimeoutError:
                if has_ended:
                    raise UserError(f"convserve did not start: {notice['STATUS']}") from None
        threading.Thread(target=self._end_with_it, daemon=True).start()
        return notice["STATUS"].rpartition(" ")[2]

    def close(self) -> None:
        self._is_wanted = False
        with closing(self._notices):
            self._process.terminate()
            self._process.wait()

    def _end_with_it(self) -> None:
        """Ends this process when the server ends. Ray stops routing to a dead replica at once, but to an
        unhealthy one only after three checks."""
        self._process.wait()
        if self._is_wanted:
            os._exit(1)
