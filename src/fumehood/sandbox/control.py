"""Answers the owner's other processes: `fumehood approvals`, `approve`, `deny` and `stop`."""

import asyncio
import contextlib
import os
import socket
from typing import TYPE_CHECKING, Literal

import msgspec

from fumehood.errors import ApprovalError, FumehoodError
from fumehood.gateway.approvals import Answer
from fumehood.record.control import address_in, peer_of, stop_all_marker

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session


class _Request(msgspec.Struct):
    do: Literal["list", "answer", "stop"]
    id: str = ""
    answer: Answer = "no"


STOPPED = "the run was stopped by `fumehood stop`"
_serving: set[asyncio.Task[None]] = set()


def listen(session: Session) -> None:
    """The socket lies in the state folder, which only the owner can enter and no sandbox can see."""
    assert session.run
    loop, listener = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
    with address_in(session.run.scratch) as address:
        listener.bind(address)
    listener.listen()
    listener.setblocking(False)

    def accept() -> None:
        with contextlib.suppress(OSError):
            task = asyncio.create_task(_serve(session, listener.accept()[0]))
            _serving.add(task)
            task.add_done_callback(_serving.discard)

    def close() -> None:
        loop.remove_reader(listener.fileno())
        listener.close()

    loop.add_reader(listener.fileno(), accept)
    session.guest.at_end(close)
    with contextlib.suppress(FileNotFoundError):
        if stop_all_marker(session.run.store.home).stat().st_mtime_ns >= session.created_ns:
            session.stop(STOPPED)


async def _serve(session: Session, sock: socket.socket) -> None:
    is_owner = peer_of(sock)[1] == os.geteuid()
    reader, writer = await asyncio.open_unix_connection(sock=sock)

    def reply(**fields: object) -> None:
        writer.write(msgspec.json.encode(fields) + b"\n")

    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, RuntimeError, FumehoodError):
        request, desk = msgspec.json.decode(await reader.readline(), type=_Request), session.boundary.desk
        if not is_owner:
            return
        if request.do == "list":
            reply(approvals=desk.pending())
        elif request.do == "answer":
            try:
                reply(approval=desk.answer(request.id, request.answer, "command line"))
            except ApprovalError as error:
                reply(error=str(error))
        else:
            session.stop(STOPPED)
            await session.dead.wait()
            reply(stopped=True)
            await session.close()
            reply(revoked=session.revoked)
