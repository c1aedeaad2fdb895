"""A node's run, in its owner's state folder. To the commands and the dashboard it is a local run like any other."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from fumehood.errors import FumehoodError, RecordError
from fumehood.fleet import records
from fumehood.fleet.link import Line, NodeLostError
from fumehood.fleet.messages import Piece
from fumehood.fleet.shelf import Shelf
from fumehood.policy.sections import Keep
from fumehood.record.control import address_in, peer_of
from fumehood.record.log import Log
from fumehood.record.masker import Masker
from fumehood.record.store import Run, Store
from fumehood.sandbox.runs import LiveRun
from fumehood.threads import offload

_LONGEST_REQUEST = 1 << 20
_RETRY_SECONDS = 0.5
_STOPPED = "the run was stopped"  # how every reason begins that calls for revoking


class Shadow:
    def __init__(
        self,
        store: Store,
        shelf: Shelf,
        first: Piece,
        keep: Keep,
        revoke: Callable[[], dict[str, str | None]],
        masker: Masker,
    ) -> None:
        """Blocks."""
        self.revokes = True
        self.is_stopping = False
        self.revoked: dict[str, str | None] = {}
        self.ended, self._moved = asyncio.Event(), asyncio.Event()
        self._store, self._shelf, self._keep, self._revoke = store, shelf, keep, revoke
        self._masker = masker
        self._news: asyncio.Queue[Piece | NodeLostError] = asyncio.Queue()
        self._live = LiveRun.begin(store, first.run.id)
        self.run = records.take(shelf, store, first)

    def receive(self, news: Piece | NodeLostError) -> None:
        self._news.put_nowait(news)

    async def reach(self, events: int) -> None:
        while self.run.events < events and not self.ended.is_set():
            self._moved.clear()
            await self._moved.wait()

    async def follow(self, line: Line) -> None:
        """Until the run has ended, or its node is lost."""
        listener, lost = socket.socket(socket.AF_UNIX), None
        with address_in(self._live.scratch) as address:
            listener.bind(address)
        server = await asyncio.start_unix_server(
            lambda reader, writer: self._serve(line, reader, writer), sock=listener, limit=_LONGEST_REQUEST
        )
        try:
            while not (self.run.ended or lost):
                if isinstance(news := await self._news.get(), Piece):
                    self.run = await offload(self._take, news)
                    self._moved.set()
                else:
                    lost = news
        finally:
            server.close()
            try:
                await offload(self._end, lost)
            finally:
                self.ended.set()
                self._moved.set()

    def _take(self, piece: Piece) -> Run:
        try:
            return records.take(self._shelf, self._store, piece)
        except RecordError:  # a failing shelf costs the run's files, and not its last events too
            return records.take(None, self._store, piece)

    def _end(self, lost: NodeLostError | None) -> None:
        with contextlib.suppress(FumehoodError):  # then the shelf still has what is missing here
            for piece in records.shelved(self._shelf, self.run.id) if lost else ():
                self.run = records.take(self._shelf, self._store, piece)
        reasons = (each.get("reason", "") for each in self._store.events(self.run, "run.end"))
        log = Log(self._store, self.run)
        log.masker = self._masker
        if self.revokes and (self.is_stopping or any(each.startswith(_STOPPED) for each in reasons)):
            self.revoked = self._revoke()
        if self.revoked:
            records.note_revocations(self._shelf, log, self.revoked)
        self._live.end(log, "killed", self._keep, reason=str(lost or "its record could not be copied"))

    async def _serve(self, line: Line, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def reply(fields: dict[str, Any]) -> None:
            writer.write(msgspec.json.encode(fields) + b"\n")

        async def ask(request: bytes) -> Any:
            try:
                return await line.ask("POST", f"/sandboxes/{self.run.id}/control", request, dict[str, Any])
            except FumehoodError as error:
                return {"error": str(error)}

        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, RuntimeError):
            request = await reader.readline()
            if peer_of(writer.get_extra_info("socket"))[1] != os.geteuid():
                return
            is_stop = msgspec.json.decode(request, type=dict[str, Any]).get("do") == "stop"
            self.is_stopping |= is_stop
            if is_stop:  # at once, or the caller would take this process for stuck; a silent node ends it too
                reply({"stopped": True})
            answer = await ask(request)
            while is_stop and "error" in answer and not self.ended.is_set():
                await asyncio.sleep(_RETRY_SECONDS)
                answer = await ask(request)
            if is_stop:
                await self.ended.wait()
            reply({"revoked": self.revoked} if is_stop else answer)
