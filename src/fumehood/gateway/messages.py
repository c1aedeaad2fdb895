"""HTTP/1 messages. Each is parsed here and written anew, so both sides see the framing that we judged."""

import re
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus

import httptools

from fumehood.gateway.streams import Connection, TooLong

LONGEST_HEAD = 128 << 10  # twice what common servers take
CHUNKED, UNTIL_CLOSE = -1, -2
OWN_HEADER = b"x-fumehood"  # marks a reply that the gateway made

_HEAD_END = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\r\n")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;[^\r\n]*)?\r\n")
_LONGEST_LINE = 8 << 10
_MOST_TRAILERS = 100
_ONE_HOP = frozenset(
    b"connection content-length host keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer transfer-encoding upgrade http2-settings".split()
) | {OWN_HEADER}

# How a body is read turns on these, so the server must get exactly those that were judged.
_OF_THE_BODY = frozenset((b"content-type", b"content-encoding"))

Headers = list[tuple[bytes, bytes]]


class BadMessage(Exception):
    """A peer sent something that is not HTTP, or could be read in two ways."""


def _options(connection: bytes | None) -> list[bytes]:
    """Those of a Connection header that change anything."""
    if connection is None or connection == b"keep-alive":
        return []
    return connection.lower().replace(b",", b" ").split()


class Head:
    """A start line and its headers; the `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self.method = ""
        self.target = b""
        self.status = 0
        self.phrase = b""
        self.headers: Headers = []
        self.values: dict[bytes, bytes] = {}  # by lower-case name; repeats joined by commas
        self.old = False  # HTTP/1.0

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_status(self, part: bytes) -> None:
        self.phrase += part

    def on_header(self, name: bytes, value: bytes) -> None:
        value = value.strip(b" \t")
        self.headers.append((name, value))
        key = name.lower()
        self.values[key] = self.values[key] + b", " + value if key in self.values else value

    @property
    def keeps_alive(self) -> bool:
        return not self.old and b"close" not in _options(self.values.get(b"connection"))

    @property
    def wants_websocket(self) -> bool:
        """Any other upgrade is dropped: after one to HTTP/2, requests would pass unseen."""
        return self.values.get(b"upgrade", b"").lower() == b"websocket"

    def length(self, otherwise: int) -> int:
        coding = self.values.get(b"transfer-encoding")
        if coding is None:
            return int(self.values.get(b"content-length", otherwise))
        if coding.lower() != b"chunked" or self.old:
            raise BadMessage("the only transfer coding that the gateway passes is chunked, in HTTP/1.1")
        return CHUNKED

    def passed_on(self) -> Headers:
        """The headers that are meant for the far end."""
        options = _options(self.values.get(b"connection"))
        dropped = _ONE_HOP.union(set(options) - _OF_THE_BODY) if options else _ONE_HOP
        return [header for header in self.headers if header[0].lower() not in dropped]


def parse_head(data: bytes, *, request: bool) -> Head:
    head = Head()
    parser = httptools.HttpRequestParser(head) if request else httptools.HttpResponseParser(head)
    if not request:  # as browsers do, for the sake of hand-written servers
        parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass  # the head is complete; what follows it is our business
    except httptools.HttpParserError as error:
        raise BadMessage(str(error).lower()) from None
    version = parser.get_http_version()
    if version not in ("1.0", "1.1"):
        raise BadMessage("the gateway speaks HTTP/1; a tunnel carries any other protocol")
    head.old = version == "1.0"
    if isinstance(parser, httptools.HttpRequestParser):
        head.method = parser.get_method().decode()
        if (
            b"content-type" in head.values
            and sum(name.lower() == b"content-type" for name, _ in head.headers) > 1
        ):
            raise BadMessage("it has two content types")
    else:
        head.status = parser.get_status_code()
    return head


async def read_head(connection: Connection, *, request: bool) -> Head | None:
    try:
        data = await connection.read_through(_HEAD_END, LONGEST_HEAD)
    except TooLong:
        raise BadMessage(f"the headers are over the limit of {LONGEST_HEAD >> 10} KiB") from None
    return parse_head(data, request=request) if data else None


async def _line(connection: Connection) -> bytes:
    try:
        if line := await connection.read_through(_LINE_END, _LONGEST_LINE):
            return line
    except TooLong:
        raise BadMessage("a chunk's size line is too long") from None
    raise ConnectionResetError


async def read_body(connection: Connection, length: int) -> AsyncIterator[bytes]:
    """The body's bytes as they arrive. A body that breaks off raises."""
    if length == UNTIL_CLOSE:
        while data := await connection.read():
            yield data
        if connection.failed:
            raise ConnectionResetError
        return
    chunked = length == CHUNKED
    while left := await _chunk_size(connection) if chunked else length:
        while left:
            if not (data := await connection.read(left)):
                raise ConnectionResetError
            left -= len(data)
            yield data
        if not chunked:
            return
        if await _line(connection) != b"\r\n":
            raise BadMessage("a chunk is longer than its size says")


async def _chunk_size(connection: Connection) -> int:
    match = _CHUNK_SIZE.fullmatch(await _line(connection))
    if not match:
        raise BadMessage("a chunk has no valid size")
    if size := int(match[1], 16):
        return size
    for _ in range(_MOST_TRAILERS):  # dropped: they would be headers that nobody judged
        if await _line(connection) == b"\r\n":
            return 0
    raise BadMessage("too many trailers")


async def send_message(
    connection: Connection, head: bytes, body: AsyncIterator[bytes], *, chunked: bool, together: bool
) -> None:
    """With `together`, the head waits for the body's first bytes and shares a packet with them."""
    if not together:
        await connection.send(head)
        head = b""
    async for data in body:
        await connection.send(b"%s%x\r\n%s\r\n" % (head, len(data), data) if chunked else head + data)
        head = b""
    if rest := head + (b"0\r\n\r\n" if chunked else b""):
        await connection.send(rest)


def encode_head(start: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"%s\r\n%s\r\n" % (start, b"".join([b"%s: %s\r\n" % header for header in headers]))


def framing(head: Head, length: int) -> Headers:
    if length == CHUNKED:
        return [(b"Transfer-Encoding", b"chunked")]
    stated = head.values.get(b"content-length")
    return [] if stated is None else [(b"Content-Length", stated)]


def own_reply(status: int, text: str, *, with_body: bool = True) -> bytes:
    body = f"fumehood: {text}\n".encode()
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(body)),
        (b"X-Content-Type-Options", b"nosniff"),
        (b"Cache-Control", b"no-store"),
        (b"Connection", b"close"),
        (OWN_HEADER, b"refused" if status == HTTPStatus.FORBIDDEN else b"failed"),
    ]
    start = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()
    return encode_head(start, headers) + (body if with_body else b"")


def json_reply(status: int, body: bytes) -> bytes:
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    return encode_head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), headers) + body


async def as_body(data: bytes) -> AsyncIterator[bytes]:
    if data:
        yield data
