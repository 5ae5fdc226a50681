"""API keys and the TLS certificate. They are read at the start, and again on SIGHUP."""

import base64
import hashlib
import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpu.errors import UserError
from service.config.settings import Settings
from service.config.text_files import read_text


@dataclass(frozen=True)
class Credentials:
    """The API keys and the TLS certificate. Keys are kept as digests, so the time that a comparison takes
    reveals nothing about them."""

    key_digests: frozenset[bytes] = frozenset()
    certificate: bytes | None = None
    private_key: bytes = field(default=b"", repr=False)

    @classmethod
    def read(cls, settings: Settings) -> "Credentials":
        """Reads and checks the files that the settings name."""
        digests = _read_keys(settings.api_key_file) if settings.api_key_file else frozenset()
        if not (chain := settings.tls_cert):
            if settings.tls_key:
                raise UserError("--tls-key needs --tls-cert")
            return cls(digests)
        key = settings.tls_key or chain
        credentials = cls(digests, read_text(chain).encode(), read_text(key).encode())
        try:
            credentials.tls_context()
        except ssl.SSLError as error:
            raise UserError(
                f"TLS needs a PEM certificate in {chain}, and its PEM private key, with no passphrase, "
                f"in {key}: {error.reason or 'one of them is not'}"
            ) from error
        return credentials

    def admits(self, authorization: bytes) -> bool:
        """Whether an Authorization header has a valid key. A browser cannot send a bearer key, so the key may
        also be the password of Basic authentication."""
        if not self.key_digests:
            return True
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                return _digest(base64.b64decode(key).partition(b":")[2]) in self.key_digests
        return scheme.lower() == b"bearer" and _digest(key.strip()) in self.key_digests

    def tls_context(self) -> ssl.SSLContext | None:
        """A server's TLS context, or None if there is no certificate."""
        if self.certificate is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # OpenSSL reads only files, and the ones that were named may have changed since.
        with os.fdopen(os.memfd_create("tls"), "wb", 0) as file:
            file.write(self.certificate + b"\n" + self.private_key)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        return context


def _read_keys(path: Path) -> frozenset[bytes]:
    """Reads a key from each line. A # starts a comment, unless it is inside a key."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in read_text(path).split("\n"))
    keys = {number: line for number, line in enumerate(lines, 1) if line}
    for number, key in keys.items():
        if not all("!" <= letter <= "~" for letter in key):
            raise UserError(f"{path}, line {number}, is no key; a key is printable ASCII with no space in it")
    if not keys:
        raise UserError(f"{path} has no key; put one on each line")
    return frozenset(_digest(key.encode()) for key in keys.values())


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
