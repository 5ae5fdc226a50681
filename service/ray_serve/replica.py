"""Forwards Ray Serve's requests to the replica's own server."""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote

import aiohttp
import ray
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from yarl import URL

from service.protocol.errors import unavailable
from service.ray_serve.local_server import LocalServer
from service.ray_serve.scrapes import merge
from service.worker.middleware import error_response

_OF_ONE_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect"}
# Ray's proxy adds the last two itself.
_NOT_RETURNED = _OF_ONE_CONNECTION | {b"date", b"x-request-id"}
_QUICK = aiohttp.ClientTimeout(5)


class Replica:
    """A Ray Serve replica: a reverse proxy to one local server."""

    async def __init__(self, arguments: Sequence[str]) -> None:  # type: ignore[misc]
        self._context = serve.get_replica_context()
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        self._server = LocalServer(arguments, has_gpu=bool(ray.get_gpu_ids()))
        self._url = await asyncio.to_thread(self._server.wait_until_ready)

    async def __call__(self, request: Request) -> Response:
        path = quote(request.scope["path"].removeprefix(request.scope["root_path"])) or "/"
        try:
            if (request.method, path) == ("GET", "/metrics"):
                return await self._scrape_all()
            return await self._forward(request, path)
        except (aiohttp.ClientError, TimeoutError):
            error = unavailable("a replica's server did not answer")
            return error_response(error.status, str(error))

    async def scrape(self) -> tuple[str, str]:
        """Returns this replica's id and its server's metrics."""
        async with self._http.get(f"{self._url}/metrics", timeout=_QUICK, raise_for_status=True) as answer:
            return self._context.replica_id.unique_id, await answer.text()

    async def check_health(self) -> None:
        """Checks the server's liveness. Readiness would replace a replica whose engine is only restarting."""
        async with self._http.get(f"{self._url}/v2/health/live", timeout=_QUICK) as answer:
            answer.raise_for_status()

    async def __del__(self) -> None:
        await self._http.close()
        await asyncio.to_thread(self._server.close)

    async def _forward(self, request: Request, path: str) -> Response:
        url = URL(f"{self._url}{path}?{request.scope['query_string'].decode('latin-1')}", encoded=True)
        headers = [pair for pair in request.headers.items() if pair[0].encode() not in _OF_ONE_CONNECTION]
        async with self._http.request(
            request.method, url, headers=headers, data=await request.body() or None, allow_redirects=False
        ) as answer:
            response = Response(await answer.read(), answer.status)
        response.raw_headers = [pair for pair in answer.raw_headers if pair[0].lower() not in _NOT_RETURNED]
        return response

    async def _scrape_all(self) -> Response:
        """Merges all replicas' metrics. A scrape reaches any one replica, so counters would otherwise
        jump."""
        handle = serve.get_deployment_handle(self._context.deployment, self._context.app_name)
        scrapes = await handle.broadcast("scrape").results_async(timeout_s=8, return_exceptions=True)
        text = await asyncio.to_thread(merge, dict(each for each in scrapes if isinstance(each, tuple)))
        return Response(text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
