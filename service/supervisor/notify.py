"""Reports the server's state to whoever started it, by systemd's protocol (sd_notify)."""

import logging
import os
import socket

log = logging.getLogger(__name__)

SOCKET_VARIABLE = "NOTIFY_SOCKET"
_MAX_CHARACTERS = 900  # as UTF-8, within the 4,096 bytes that systemd reads


def notify(**fields: object) -> None:
    """Sends fields to $NOTIFY_SOCKET, if it is set. A leading @ means the abstract namespace."""
    if not (address := os.environ.get(SOCKET_VARIABLE)):
        return
    lines = (f"{name}={' '.join(str(value).split())[:_MAX_CHARACTERS]}" for name, value in fields.items())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
        try:
            sock.sendto(
                "\n".join(lines).encode(errors="replace"),
                "\0" + address[1:] if address[0] == "@" else address,
            )
        except OSError as error:
            log.warning("Could not notify %s: %s", address, error)


def read_notice(sock: socket.socket) -> dict[str, str]:
    """Reads the next notification from a bound socket."""
    return dict(line.split("=", 1) for line in sock.recv(4096).decode().split("\n"))
