"""What a sandbox sends: frames, WebSocket frames, HTTP heads, and a guest kernel's file requests."""

import asyncio
import contextlib
import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from targets import pieces, scratch, target
from websockets.frames import Frame, Opcode

from fumehood.errors import SandboxError
from fumehood.gateway import messages
from fumehood.gateway.frames import Unmasker, frame
from fumehood.isolation.link import Link
from fumehood.isolation.vm import files
from fumehood.isolation.vm.ninep import HEADER, LARGEST_MESSAGE, Share
from fumehood.wire import frames as wire

_loop = asyncio.new_event_loop()


async def _received(chunks: list[bytes]) -> list[object]:
    """All that the host comes to know, with two requests, a command and a channel under way."""
    link, seen = Link(), []
    link.on_broken = lambda _: link.close(SandboxError("broken"))
    answers = [link.request(wire.STAT, b"a"), link.request(wire.STAT, b"b")]
    channel, link.exits[3] = link.channel(3), seen.append
    for chunk in chunks:
        if not link.error:
            link.data_received(chunk)
    is_broken = bool(link.error)
    link.close(SandboxError("closed"))
    assert all(0 <= status <= 255 for status in seen)
    seen += [repr(each.exception() or each.result()) for each in answers]
    return [] if is_broken else [*seen, channel.take(), channel.ended, repr(channel.broken)]


@target(
    [
        wire.encode(wire.DONE, 1, b"a\x001") + wire.encode(wire.FAIL, 2, b"2"),
        wire.encode(wire.DATA, 3, b"out") + wire.encode(wire.EOF, 3) + wire.encode(wire.EXIT, 3, b"0"),
        wire.encode(wire.BROKEN, 3, b"32") + wire.encode(wire.CREDIT, 3, b"1"),
    ]
)
def frames(data: bytes) -> None:
    """Nothing escapes the link, and how the stream is cut changes nothing."""
    whole, cut = (_loop.run_until_complete(_received(each)) for each in ([data], pieces(data, 7)))
    assert whole == cut
    with contextlib.suppress(wire.FrameError):
        assert data.startswith(b"".join(wire.encode(*each) for each in wire.Decoder().feed(data)))


@target([frame(1, b"hello", masked=True) + frame(9, b"ping") + frame(2, bytes(300), masked=True)])
def websocket(data: bytes) -> None:
    """Any bytes read the same however they are cut, and another library's fragments read as they were sent."""
    step = 1 + sum(data[:1])
    assert Unmasker(100).feed(data) == b"".join(map(Unmasker(100).feed, pieces(data, step)))
    parts = data.split(b"\xff")[:20]
    sent = b"".join(
        Frame(Opcode.CONT if at else Opcode.BINARY, part, fin=at == len(parts) - 1).serialize(mask=True)
        for at, part in enumerate(parts)
    )
    assert b"".join(map(Unmasker(1000).feed, pieces(sent, step))) == b"".join(parts)[:1000]
    assert frame(Opcode.BINARY, data) == Frame(Opcode.BINARY, data).serialize(mask=False)


@target(
    [
        b"POST /a?b HTTP/1.1\r\nHost: a.test\r\nContent-Length: 3\r\nConnection: close, x\r\nX: y",
        b"GET / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nUpgrade: websocket\r\nContent-Type: a/b",
    ],
    b"CONNECT HTTP/1.0 identity",
)
def http(data: bytes) -> None:
    """The head that the gateway writes anew is read as the one that it judged."""
    data += b"\r\n\r\n"
    end = messages._HEAD_END.search(data).end()
    try:
        head = messages.parse_head(data[:end], request=True)
        length = head.length(0)
    except messages.BadMessage:
        return
    start = b"%s %s HTTP/1.1" % (head.method.encode(), head.target)
    sent = messages.encode_head(start, head.passed_on() + messages.framing(head, length))
    again = messages.parse_head(sent, request=True)
    assert (again.method, again.target, again.length(0)) == (head.method, head.target, length)
    assert again.passed_on() == head.passed_on()


@contextlib.contextmanager
def _rooted_at(folder: Path) -> Iterator[None]:
    """The file server checks no path, since it runs confined. So it does here."""
    here, root = os.getcwd(), os.open("/", os.O_PATH)
    os.chroot(folder)
    os.chdir("/")
    try:
        yield
    finally:
        os.fchdir(root)
        os.chroot(".")
        os.chdir(here)
        os.close(root)


def _request(kind: int, *fields: int | bytes) -> bytes:
    body = b"".join(
        struct.pack("<I", each) if isinstance(each, int) else struct.pack("<H", len(each)) + each
        for each in fields
    )
    return bytes([kind]) + body + b"\xfe\xfe"


_OPENING = _request(104, 0) + _request(110, 0, 1, b"") + _request(14, 1, b"f", os.O_RDWR, 0o644)


@target(
    [
        _OPENING + _request(118, 1, 0, 0, 4, 7) + _request(116, 1, 0, 0, 9) + _request(76, 0, b"f", 0),
        _OPENING + _request(72, 0, b"d", 0o755) + _request(74, 0, b"f", 0, b"g") + _request(40, 0, 0, 0, 999),
        _OPENING + _request(16, 0, b"l", b"f") + _request(70, 0, 1, b"h") + _request(18, 0, b"p", 0o10644),
        _OPENING + _request(26, 1, 0x1B9, 0o600, *[0] * 12) + _request(24, 1) + _request(8, 1),
        _OPENING + _request(12, 0, 0) + _request(50, 1) + _request(22, 1) + _request(120, 1),
    ]
)
def ninep(data: bytes) -> None:
    """Each request gets one well-formed answer, the table can be saved, and no descriptor is lost."""
    before, share = len(os.listdir("/proc/self/fd")), Share(cached=len(data) % 2 == 0)
    with scratch() as folder, _rooted_at(folder):
        try:
            for request in filter(None, data.split(b"\xfe\xfe")):
                reply = share.answer(request[0], 9, request[1:])
                assert HEADER.unpack_from(reply) in ((len(reply), 7, 9), (len(reply), request[0] + 1, 9))
                assert len(reply) <= LARGEST_MESSAGE
            with contextlib.suppress(OSError):  # which the host is told
                files.save([share], io.BytesIO())
        finally:
            for handle in share.handles.values():
                handle.close()
    assert len(os.listdir("/proc/self/fd")) == before
