"""Who may ask the dashboard, and what a browser may do with its answers."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; worker-src 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", CONTENT_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_PORT = r":[0-9]{1,5}\Z"  # any will do, for `ssh -L`
_PUBLIC = r"/|/static/[a-z-]+\.(js|css|svg)"  # the page itself, which holds no data
_LARGEST_REQUEST = 256 << 10


def refusal(path: str, headers: Headers, name: str, token: str) -> tuple[int, str] | None:
    """A published port is the same site as ours, so only the same origin will do."""
    host = headers.get("host", "")
    if re.sub(_PORT, "", host) not in (name, "127.0.0.1", "localhost"):
        return 403, "this is not the dashboard's name, or no longer; open the link that fumehood printed"
    is_ours = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    if not is_ours or headers.get("origin", f"http://{host}") != f"http://{host}":
        return 403, "the dashboard does not answer other sites; paste its link into the address bar"
    given = headers.get("authorization", "").encode()
    if not re.fullmatch(_PUBLIC, path) and not hmac.compare_digest(given, f"Bearer {token}".encode()):
        return 401, "the token is missing or old; open the link that fumehood printed"
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _LARGEST_REQUEST:
        return 413, f"a request must state its length, of at most {_LARGEST_REQUEST >> 10} KiB"
    return None


def guarded(app: ASGIApp, name: str, token: str) -> ASGIApp:
    """Around the whole app, so that no route, and no error page, can go without."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def strictly(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        refused = (
            refusal(scope["path"], Headers(scope=scope), name, token) if scope["type"] == "http" else None
        )
        answer = JSONResponse({"error": refused[1]}, refused[0]) if refused else app
        await answer(scope, receive, strictly)

    return guard
