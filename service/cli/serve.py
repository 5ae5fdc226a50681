"""`convserve serve`: starts the child processes, then runs the supervisor."""

import signal
from contextlib import closing
from typing import TYPE_CHECKING

from service.config.logs import configure_logging
from service.config.settings import Settings
from service.ipc.children import ChildProcesses
from service.ipc.layout import ServerLayout

if TYPE_CHECKING:
    from service.supervisor.server import Summarize


def run_server(settings: Settings, models: list[str] | None, summarize: "Summarize | None" = None) -> None:
    """Serves until stopped. The children start first, so that their imports overlap the supervisor's."""
    configure_logging(settings.log_format)
    # These would end a process. The children inherit this, and the supervisor handles SIGHUP once it listens.
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with closing(ChildProcesses(ServerLayout.of(settings))) as children:
        from service.cli.summary import start_up_summary
        from service.supervisor import server

        server.serve(children, models or [], settings, summarize or start_up_summary)
