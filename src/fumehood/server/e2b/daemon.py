"""The routes behind E2B_SANDBOX_URL. At E2B, daemons inside answer them; here nothing inside holds a token."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from fumehood.server.e2b import code, commands, files, place, watching
from fumehood.server.e2b.hosting import Adapted
from fumehood.server.e2b.wire import (
    Events,
    Message,
    Refusal,
    Stream,
    body,
    framed,
    messages,
    only_message,
    reply,
    unsupported,
)

ENVD_PORT, CODE_PORT = 49983, 49999
_Call = tuple[Callable[[Any], Awaitable[object]], type[Message]]


def _calls(found: Adapted) -> dict[str, _Call]:
    return {
        "List": (found.commands.listed, Message),
        "Update": (found.commands.resize, commands.About),
        "SendInput": (found.commands.send_input, commands.About),
        "SendSignal": (found.commands.send_signal, commands.About),
        "CloseStdin": (found.commands.close_stdin, commands.About),
        "Stat": (found.files.stat, files.Place),
        "ListDir": (found.files.listed, files.Place),
        "MakeDir": (found.files.make_dir, files.Place),
        "Move": (found.files.move, files.Move),
        "Remove": (found.files.remove, files.Place),
        "CreateWatcher": (found.watchers.create, watching.Watch),
        "GetWatcherEvents": (found.watchers.events, watching.Watch),
        "RemoveWatcher": (found.watchers.remove, watching.Watch),
    }


def _timeout(request: Request) -> float | None:
    milliseconds = request.headers.get("connect-timeout-ms", "0")
    if not milliseconds.isdecimal() or len(milliseconds) > 15:
        raise Refusal(400, "Connect-Timeout-Ms must be a number of milliseconds")
    return int(milliseconds) / 1000 or None


async def _accepted() -> Events:
    yield {}


async def _rpc(found: Adapted, request: Request, method: str) -> Response:
    if "json" not in request.headers.get("content-type", ""):
        raise unsupported("read binary Protocol Buffers", "send JSON, as E2B's SDKs do")
    if call := _calls(found).get(method):
        return reply(await call[0](await body(request, call[1])))
    match method:
        case "Start":
            events = found.commands.start(await only_message(request, commands.Start), _timeout(request))
        case "Connect":
            events = found.commands.connect(await only_message(request, commands.About))
        case "WatchDir":
            events = found.watchers.stream(await only_message(request, watching.Watch))
        case "StreamInput":
            await found.commands.stream_input(messages(request, commands.Piece))
            events = _accepted()
        case _:
            raise unsupported(f"answer the call {method[:40]!r}", "see docs/e2b.md")
    return Stream(framed(events), "application/connect+json")


async def answer(found: Adapted, request: Request, path: list[str]) -> Response:
    place.check_user(request)
    match request.method, path:
        case "POST", ["process.Process" | "filesystem.Filesystem", method]:
            return await _rpc(found, request, method)
        case "GET", ["files"]:
            return await found.files.download(request)
        case "POST", ["files"]:
            return await found.files.upload(request)
        case "POST", ["execute"]:
            return Stream(found.contexts.execute(await body(request, code.Cell)), "application/x-ndjson")
        case "GET", ["contexts"]:
            return reply(found.contexts.listed())
        case "POST", ["contexts"]:
            return reply(await found.contexts.create(await body(request, code.Wanted)))
        case "DELETE", ["contexts", name]:
            await found.contexts.remove(name)
        case "POST", ["contexts", name, "restart"]:
            await found.contexts.find(name).end()
        case "GET", ["health"]:
            pass
        case _:
            raise unsupported(f"answer {request.method} {request.url.path[:80]!r}", "see docs/e2b.md")
    return Response(status_code=204)
