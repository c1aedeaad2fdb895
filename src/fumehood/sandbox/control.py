"""Answers the owner's other processes: `fumehood approvals`, `approve`, `deny`, `stop` and the dashboard."""

import asyncio
import contextlib
import os
import socket
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from fumehood.errors import BrowserError, FumehoodError
from fumehood.gateway.approvals import Answer
from fumehood.record.control import address_in, peer_of, stop_all_marker
from fumehood.sandbox import budgets

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session


class _Request(msgspec.Struct):
    do: Literal["list", "answer", "stop", "status", "changes", "view", "take", "drive", "release"]
    by: str = "command line"  # or the dashboard, or a token of the server's
    id: str = ""
    answer: Answer = "no"
    inputs: list[dict[str, Any]] = []


STOPPED = "the run was stopped by `fumehood stop` or the dashboard"
_LONGEST_REQUEST = 1 << 20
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
        if session.job.state.spent:
            session.recorder.note("spent", budgets=budgets.used(session))

    loop.add_reader(listener.fileno(), accept)
    session.guest.at_end(close)
    with contextlib.suppress(FileNotFoundError):
        if stop_all_marker(session.run.store.home).stat().st_mtime_ns >= session.created_ns:
            session.stop(STOPPED)


async def _serve(session: Session, sock: socket.socket) -> None:
    is_owner = peer_of(sock)[1] == os.geteuid()
    reader, writer = await asyncio.open_unix_connection(sock=sock, limit=_LONGEST_REQUEST)

    def reply(**fields: object) -> None:
        writer.write(msgspec.json.encode(fields) + b"\n")

    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, RuntimeError, FumehoodError):
        request = msgspec.json.decode(await reader.readline(), type=_Request)
        if not is_owner:
            return
        if request.do == "stop":
            session.stop(STOPPED)
            await session.dead.wait()
            reply(stopped=True)
            await session.close()
            reply(revoked=session.revoked)
            return
        try:
            reply(**await _answer(session, request))
        except FumehoodError as error:
            reply(error=str(error))


async def _answer(session: Session, request: _Request) -> dict[str, object]:
    desk, helm = session.boundary.desk, session.helm
    if request.do == "list":
        return {"approvals": desk.pending(), "driving": bool(helm and helm.is_taken)}
    if request.do == "answer":
        return {"approval": desk.answer(request.id, request.answer, request.by)}
    if request.do == "status":
        return {"budgets": budgets.used(session), "browser": bool(helm and helm.tab)}
    if request.do == "changes":
        from fumehood.sandbox.changes import changes_of
        from fumehood.sandbox.shown import shown

        return shown(await changes_of(session))
    if helm is None:
        raise BrowserError("this run has not opened its browser")
    if request.do == "take":
        helm.take()
    elif request.do == "release":
        await helm.release()
    elif request.do == "drive":
        await helm.drive(request.inputs)
    return await helm.view() if request.do == "view" else {}
