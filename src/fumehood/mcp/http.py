"""MCP over HTTP, on this machine's loopback, for clients that have the token."""

import asyncio
import contextlib
import hmac
import os
import re
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fumehood.errors import UsageError
from fumehood.gateway import own_ports
from fumehood.mcp.bench import Bench
from fumehood.mcp.clients import TOKEN_VARIABLE
from fumehood.mcp.server import BROKEN, serving
from fumehood.record.home import building, state_home, write_whole

_LARGEST_REQUEST = 64 << 20  # a file of the largest size that the tools read, escaped


def token_file() -> Path:
    """Made once, so that a client's set-up outlasts the server."""
    folder = state_home() / "mcp-1"
    if not folder.exists():
        with building(folder) as partial:
            write_whole(partial / "token", secrets.token_urlsafe(32).encode())
    return folder / "token"


def owners_token() -> str:
    given = os.environ.get(TOKEN_VARIABLE)
    token = (token_file().read_text() if given is None else given).strip()
    if not re.fullmatch(r"[!-~]{16,512}", token):
        place = token_file() if given is None else f"${TOKEN_VARIABLE}"
        raise UsageError(
            f"{place} must hold 16 to 512 ASCII characters and no space; try `openssl rand -hex 32`"
        )
    return token


def listen(port: int) -> socket.socket:
    return own_ports.listen(port, remedy="give --http another")


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
            problem = {
                "error": "invalid_token",
                "error_description": "send Authorization: Bearer and the token",
            }
            return await JSONResponse(problem, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        scope[BROKEN] = broken = asyncio.Event()

        async def watched() -> Message:
            if (message := await receive())["type"] == "http.disconnect":
                broken.set()
            return message

        return await app(scope, watched, send)

    return guard


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the command's, which must close the sandbox first


async def serve_http(bench: Bench, listener: socket.socket, token: str) -> None:
    """The SDK refuses a Host or an Origin that is not this machine's, which stops DNS rebinding."""
    async with serving(bench) as service:
        app = service.server.streamable_http_app(
            max_request_body_size=_LARGEST_REQUEST, session_idle_timeout=None
        )
        config = uvicorn.Config(_guarded(app, token), ws="none", log_config=None, proxy_headers=False)
        await _Server(config).serve([listener])
