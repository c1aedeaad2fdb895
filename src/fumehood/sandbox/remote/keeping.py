"""Carries a project to a server's sandbox, and its changes and downloads back."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import AsyncIterator
from typing import IO
from urllib.parse import urlencode

import msgspec

from fumehood.browser.downloads import Download, _safe_name
from fumehood.errors import FumehoodError, LimitError, ServerError, WorkspaceError
from fumehood.gateway.boundary import Owner
from fumehood.gateway.secrets import Secrets
from fumehood.record.sightings import Sighting
from fumehood.record.store import Status
from fumehood.record.tenants import OWNER
from fumehood.sandbox.remote import wire
from fumehood.sandbox.remote.mirror import Mirror
from fumehood.sandbox.remote.process import PIECE
from fumehood.sandbox.remote.proxy import Line
from fumehood.sandbox.results import Changes
from fumehood.saved.snapshots import Stored
from fumehood.threads import offload

_MOST_TREES = 200  # named in an address; the changes of any more travel for nothing


class Keeping:
    def __init__(self, line: Line, folder: str | None, owner: Owner) -> None:
        self._owner = owner
        self.folder = folder
        self.secrets: Secrets | None = (
            None  # if they are read already: a command may issue a new key each time
        )
        self.tenant = OWNER
        self.is_on_fleet = False  # whose store keeps the changes that this process does not live to fetch
        self.template: Stored | None = None  # the sandbox's, if this machine has it too
        self.mirror: Mirror | None = None
        self._line = line
        self._turn = asyncio.Lock()
        self._is_sent = False
        self._has_ended = False
        self._downloads: dict[tuple[str, str], str] = {}

    def _begin(self) -> Mirror:
        line = self._line
        self.mirror = self.mirror or Mirror(
            line.policy,
            self._owner,
            self.folder,
            str(line.connection.url),
            line.id,
            self.secrets,
            self.tenant,
            self.template,
        )
        return self.mirror

    async def send(self) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await offload(archive.read, PIECE):
                yield chunk

        async with self._turn:
            mirror = await offload(self._begin)
            with tempfile.TemporaryFile(dir=mirror.run.scratch) as archive:
                await offload(mirror.pack, archive)
                archive.seek(0)
                skipped = list(map(os.fsencode, mirror.trees[:_MOST_TREES]))
                query = urlencode({"skip": skipped, "identity": mirror.git_identity}, doseq=True)
                await self._line.connection.ask(
                    "PUT", f"/sandboxes/{self._line.id}/project?{query}", chunks()
                )
            self._is_sent = True
            if self.is_on_fleet:
                await offload(mirror.await_changes)

    async def _receive(self, path: str, target: IO[bytes]) -> None:
        most = self._line.policy.limits.disk
        async with self._line.connection.stream("GET", path) as response:
            async for chunk in response.aiter_raw(PIECE):
                await offload(target.write, chunk)
                if target.tell() > 2 * most:  # an archive is larger than its files
                    raise WorkspaceError(f"the server sent more than the disk limit of {most}")

    async def _catch_up(self, mirror: Mirror) -> None:
        line, ask = self._line, self._line.connection.ask
        with tempfile.TemporaryFile(dir=mirror.run.scratch) as archive:
            await self._receive(f"/runs/{line.id}/project", archive)
            if not line.error:  # or its last answer has told them
                status = await ask("GET", f"/sandboxes/{line.id}", kind=wire.Status)
                line.job.state.private.update(status.private)
                line.job.state.nearby.update(status.nearby)
            seen = await ask("GET", f"/runs/{line.id}/sightings", kind=list[Sighting])
            await offload(mirror.warn, seen, line.job)
            archive.seek(0)
            await offload(mirror.take, archive)
        if self.is_on_fleet:
            await offload(mirror.await_changes)

    async def changes(self) -> Changes:
        async with self._turn:
            if not (self.mirror and self._is_sent):
                return Changes([], b"", {}, [])
            if self._has_ended:
                return await offload(self.mirror.at_the_end)
            await self._catch_up(self.mirror)
            return await offload(self.mirror.so_far)

    async def end(self, exit_code: int | None, *, is_closed: bool) -> None:
        """If the changes cannot be fetched, the server keeps them, and this can be called again."""
        line, error = self._line, self._line.error
        async with self._turn:
            if not self.mirror or self._has_ended:
                return
            if self._is_sent:
                await self._catch_up(self.mirror)
                await offload(self.mirror.have_changes)
            status: Status = "finished" if is_closed else "stopped" if self._is_sent else "failed"
            if isinstance(error, LimitError):
                status = "timeout" if error.limit == "timeout" else "limit"
            await offload(self.mirror.end, status, exit_code, "" if is_closed else str(error), line.job)
            self._has_ended = True
            if self._is_sent:
                with contextlib.suppress(FumehoodError):  # then they go with the server's run
                    await line.connection.ask("DELETE", f"/runs/{line.id}/project")

    async def fetch(self, download: Download) -> Download:
        """With a path on this machine."""
        if not re.fullmatch("[0-9a-f]{64}", download.sha256):
            raise ServerError("the server's download has no proper hash; check that it is fumehood")
        async with self._turn:
            if (key := (download.sha256, download.name)) not in self._downloads:
                mirror = await offload(self._begin)
                path = mirror.download_folder() / f"{len(self._downloads) + 1}-{_safe_name(download.name)}"
                with path.open("wb") as file:
                    await self._receive(f"/sandboxes/{self._line.id}/downloads/{download.sha256}", file)
                    mirror.count(file.tell())
                self._downloads[key] = str(path)
        return msgspec.structs.replace(download, path=self._downloads[key])
