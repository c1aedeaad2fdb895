"""Moves a burst of unread bytes from socket to socket within the kernel, which saves copying them twice."""

import asyncio
import contextlib
import fcntl
import os
import threading
from collections.abc import AsyncIterator, Callable

from fumehood.gateway.messages import UNTIL_CLOSE, read_body
from fumehood.gateway.streams import Connection

_BURST = 32 << 10  # a read of this size means that more is on its way
_PIPE_BYTES = 1 << 20
_IDLE_SECONDS = 1
_pipes = threading.Semaphore(8)  # past 64 MiB of them, Linux shrinks each new pipe of this user's


async def unspliced(
    source: Connection, sink: Connection, count: Callable[[int], None]
) -> AsyncIterator[bytes]:
    """What the caller must still send to `sink`. The rest goes there directly, each piece after `count`."""
    possible = source.is_plain and sink.is_plain
    async for data in read_body(source, UNTIL_CLOSE):
        yield data
        if possible and len(data) >= _BURST:
            source.hold()
            if not source.has_data and _pipes.acquire(blocking=False):
                try:
                    await _splice(source, sink, count)
                finally:
                    _pipes.release()


async def _splice(source: Connection, sink: Connection, count: Callable[[int], None]) -> None:
    """Until the source falls silent or ends, which its next read then finds."""
    await sink.drained()
    if source.transport.is_closing() or sink.transport.is_closing():
        return
    with contextlib.ExitStack() as stack:

        def own(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        try:
            # Copies, because the loop lets nobody else wait on a transport's descriptor.
            inlet, outlet = (
                own(os.dup(end.transport.get_extra_info("socket").fileno())) for end in (source, sink)
            )
            drain, fill = map(own, os.pipe())
            fcntl.fcntl(fill, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        except OSError:
            return
        while await _ready(inlet, sink, writing=False) and (left := _move(inlet, fill, _PIPE_BYTES)):
            count(left)
            while left := left - _move(drain, outlet, left):
                await _ready(outlet, sink, writing=True)


def _move(source: int, sink: int, most: int) -> int:
    try:
        return os.splice(source, sink, most, flags=os.SPLICE_F_NONBLOCK)
    except BlockingIOError:
        return 0
    except OSError:
        raise ConnectionResetError from None


async def _ready(fd: int, sink: Connection, *, writing: bool) -> bool:
    """False if nothing happens for a while."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(fd, ready.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_SECONDS):
                await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(fd)
    if sink.transport.is_closing():  # our copy of its descriptor would keep it open
        raise ConnectionResetError
    return ready.is_set()
