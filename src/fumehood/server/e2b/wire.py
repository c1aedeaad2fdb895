"""E2B's two wires: JSON over REST, and Connect RPC as JSON over HTTP/1.1."""

import asyncio
import contextlib
import errno
import struct
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fumehood.errors import FileError, FumehoodError, SandboxError, UsageError
from fumehood.sandbox.remote.problems import status_of
from fumehood.server.api import check_parts, content_of
from fumehood.server.service import hold

Json = dict[str, Any]
Events = AsyncGenerator[Json]
LARGEST_MESSAGE = 32 << 20  # a cell, or one piece of a command's input; files have a route of their own
QUIET_SECONDS = 25  # proxies drop a stream that says nothing for a minute
_FRAME = struct.Struct(">BI")
_LAST = 2
_TOO_LARGE = "send it in pieces, or as a file"
_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}
_FILE_STATUSES: dict[int | None, int] = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), 507),
    errno.ENOENT: 404,
}


class Message(msgspec.Struct, rename="camel"):
    """What a client sends. A field that is absent has its zero value, as in Protocol Buffers."""


class Refusal(FumehoodError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def unsupported(what: str, remedy: str) -> Refusal:
    return Refusal(501, f"fumehood cannot {what}; {remedy}")


def gone(reason: object = "it has ended, or never was") -> Refusal:
    """The SDKs know a sandbox that has ended by this status and the words "was not found"."""
    return Refusal(502, f"the sandbox was not found: {reason}")


def refusal_of(error: FumehoodError) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, FileError):
        return Refusal(_FILE_STATUSES.get(error.errno, 400), f"{error.filename}: {error.strerror}")
    if isinstance(error, SandboxError):
        return gone(error)
    return Refusal(400 if isinstance(error, UsageError) else status_of(error), str(error))


def rpc_error(refusal: Refusal) -> Json:
    return {"code": _RPC_CODES.get(refusal.status, "internal"), "message": str(refusal)}


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def stamp(seconds: float) -> str:
    seconds = min(max(seconds, 0), 253402300799)  # a file's time can be anything; the SDKs stop at year 9999
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{int(seconds % 1 * 1000):03}Z"


def decode[T](data: bytes | bytearray, kind: type[T]) -> T:
    check_parts(data)
    try:
        return msgspec.json.decode(data or b"{}", type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"the request is not the JSON that this call takes: {error}") from None


async def body[T](request: Request, kind: type[T]) -> T:
    return decode(await content_of(request, LARGEST_MESSAGE, _TOO_LARGE), kind)


def frame(value: object, flags: int = 0) -> bytes:
    data = msgspec.json.encode(value)
    return _FRAME.pack(flags, len(data)) + data


async def messages[T](request: Request, kind: type[T]) -> AsyncIterator[T]:
    data, most = bytearray(), 0
    async for chunk in request.stream():
        data += chunk
        hold(request, max(len(data) - most, 0))
        most = max(most, len(data))
        while len(data) >= _FRAME.size:
            flags, size = _FRAME.unpack_from(data)
            if size > LARGEST_MESSAGE:
                raise Refusal(413, f"the message is over 32MiB; {_TOO_LARGE}")
            if flags:
                raise Refusal(400, "the message is compressed or out of place; send plain JSON")
            if len(data) < (end := _FRAME.size + size):
                break
            yield decode(data[_FRAME.size : end], kind)
            del data[:end]
    if data:
        raise Refusal(400, "the request ends in the middle of a message")


async def only_message[T](request: Request, kind: type[T]) -> T:
    found: list[T] = []
    async for message in messages(request, kind):
        found.append(message)
        if len(found) > 1:
            break
    if len(found) != 1:
        raise Refusal(400, "this call takes exactly one message")
    return found[0]


async def framed(events: Events) -> AsyncGenerator[bytes]:
    """A stream's status is always 200, and its last frame says how it ended."""
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                yield frame(event)
    except FumehoodError as error:
        yield frame({"error": rpc_error(refusal_of(error))}, _LAST)
    else:
        yield frame({}, _LAST)


async def awaited[T](queue: asyncio.Queue[T], otherwise: T) -> T:
    try:
        async with asyncio.timeout(QUIET_SECONDS):
            return await queue.get()
    except TimeoutError:
        return otherwise


class Stream(Response):
    """Closes its source as soon as the client goes, even while there is nothing to send."""

    def __init__(self, chunks: AsyncGenerator[bytes], media_type: str, status: int = 200) -> None:
        self._chunks = chunks
        self.status_code, self.media_type, self.background = status, media_type, None
        self.init_headers()

    async def _send(self, send: Send) -> None:
        async with contextlib.aclosing(self._chunks) as chunks:
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        sending, watching = asyncio.create_task(self._send(send)), asyncio.create_task(watch())
        try:
            await asyncio.wait([sending])
        finally:
            watching.cancel()
            sending.cancel()
        if not sending.cancelled():
            with contextlib.suppress(OSError, FumehoodError):  # the client sees a reply that was cut short
                sending.result()
