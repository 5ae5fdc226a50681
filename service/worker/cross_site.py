"""Refuses requests from other sites' pages. Any page can make a browser POST to its user's own machine."""

import re

from starlette.requests import Request

from service.protocol.errors import RequestError


async def refuse_other_sites(request: Request) -> None:
    """Raises a 403 for a cross-site request. Browsers send Sec-Fetch-Site only over HTTPS and to localhost,
    so without it the Origin must be the host that was asked."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) == "same-origin":
        return
    own = {_host(headers.get(name, "")) for name in ("host", "x-forwarded-host")} - {""}
    if site in ("cross-site", "same-site") or any(
        _host(each) not in own for each in headers.getlist("origin")
    ):
        raise RequestError(
            403, "these routes take no request from another site's page; send no Origin header"
        )


def _host(address: str) -> str:
    """The host of an origin or a Host header, with its port unless that is a default one."""
    return re.sub(r"^https?://|:(80|443)$", "", address.strip().lower())
