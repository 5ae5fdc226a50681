"""Sends image files to a private server's predict route."""

import http.client
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, urlencode

import orjson

from gpu.errors import UserError
from service.cli.private_server import PrivateServer

# How long a request is sent again while the server is busy, or replaces a process.
_RETRY_SECONDS, _PAUSE_SECONDS = 120, 0.2


class PredictClient:
    """A client that any thread may use."""

    def __init__(self, server: PrivateServer, query: Mapping[str, float]) -> None:
        self._port, self._boundary = server.port, secrets.token_hex(16)
        self._route = f"/v2/models/{quote(server.model, errors='surrogateescape')}/predict?{urlencode(query)}"
        self._headers = {
            "Authorization": f"Bearer {server.key}",
            "Content-Type": f"multipart/form-data; boundary={self._boundary}",
        }

    def predict(self, files: Sequence[bytes]) -> list[dict[str, Any] | str]:
        """Each file's result, or its error. One bad file fails a request, so each is then sent alone."""
        if "results" in (answer := self._post(files)):
            return list(answer["results"])
        return [self.predict([file])[0] for file in files] if files[1:] else [answer["error"]]

    def _post(self, files: Sequence[bytes]) -> Any:
        head = (
            f'--{self._boundary}\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n'.encode()
        )
        body = b"".join(
            [*(part for file in files for part in (head, file, b"\r\n")), f"--{self._boundary}--".encode()]
        )
        deadline = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < deadline:
            with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
                try:
                    connection.connect()
                except ConnectionRefusedError:
                    raise UserError("the server has ended") from None
                with suppress(ConnectionError, http.client.HTTPException):
                    connection.request("POST", self._route, body, self._headers)
                    if (response := connection.getresponse()).status != 503:
                        return orjson.loads(response.read())
            time.sleep(_PAUSE_SECONDS)
        return {"error": f"the server gave no answer in {_RETRY_SECONDS} s"}
