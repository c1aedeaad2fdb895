"""Where an E2B client believes that it is, and as whom."""

import base64
import posixpath

from starlette.requests import Request

from fumehood.server.e2b.wire import Refusal, unsupported

USER = "user"
HOME = "/home/user"  # a link to the sandbox's real home


def inside(path: str) -> str:
    if "\0" in path:
        raise Refusal(400, "a path cannot hold a NUL character")
    relative = f".{path[1:]}" if path == "~" or path.startswith("~/") else path
    whole = posixpath.join(HOME, relative)
    return whole if ".." in whole.split("/") else posixpath.normpath(whole)  # ".." is the kernel's to follow


def check_user(request: Request) -> None:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    try:
        named = base64.b64decode(value).partition(b":")[0].decode() if scheme == "Basic" else ""
    except ValueError:
        raise Refusal(400, "the Authorization header names no user") from None
    if (user := named or request.query_params.get("username") or USER) != USER:
        raise unsupported(
            f"act as the user {user[:40]!r}: a sandbox has one user, with no privileges",
            "leave `user` out, and put system packages in a template",
        )
