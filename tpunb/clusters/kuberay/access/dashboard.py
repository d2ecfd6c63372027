"""A link that opens Ray's dashboard already logged in, without holding the token itself."""

from __future__ import annotations

import asyncio
import secrets
import time

from aiohttp import web

from tpunb._util.io_thread import io_loop

_COOKIE = "ray-authentication-token"
_VALID_S = 600


def login_link(dashboard_url: str, token: str) -> str:
    """It logs in once, within ten minutes, since a saved notebook keeps the link.

    Browsers share a cookie between the ports of one host, so it reaches the tunnel.
    """
    path, valid_until = f"/{secrets.token_urlsafe(12)}", time.monotonic() + _VALID_S

    async def enter(request: web.BaseRequest) -> web.Response:
        nonlocal valid_until
        response = web.Response(status=302, headers={"Location": dashboard_url})
        if (
            secrets.compare_digest(request.path.encode(), path.encode())
            and time.monotonic() < valid_until
        ):
            valid_until = 0
            response.set_cookie(_COOKIE, token, httponly=True, samesite="Lax")
        return response

    async def listen() -> int:
        server = await io_loop().create_server(web.Server(enter), "127.0.0.1")
        return int(server.sockets[0].getsockname()[1])

    return (
        f"http://127.0.0.1:{asyncio.run_coroutine_threadsafe(listen(), io_loop()).result()}{path}"
    )
