"""A policy's template is built at the owner's, which has the project's inputs, and travels by the shelf."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

from fumehood.errors import ServerError
from fumehood.fleet import cluster
from fumehood.fleet.fence import LOOK_SECONDS, Fence
from fumehood.sandbox import templates
from fumehood.sandbox.options import Settings
from fumehood.sandbox.runs import LiveRun, open_store
from fumehood.sandbox.session import Session
from fumehood.saved.start import Start
from fumehood.saved.templates import Name
from fumehood.threads import offload
from fumehood.workspace.copy import Workspace


class Lookout:
    """Keeps the fence of a set-up, which runs on a machine of the fleet's but in no node's process."""

    def __init__(self) -> None:
        self._fence: Fence | None = None
        self._looked = -math.inf
        self._turn = asyncio.Lock()

    async def _look(self) -> Fence:
        async with self._turn:
            self._fence = self._fence or Fence(await offload(cluster.open_ports))
            if time.monotonic() - self._looked >= LOOK_SECONDS:  # a burst of starts asks the head once
                self._fence.enclose(await offload(cluster.machines))
                self._looked = time.monotonic()
            return self._fence

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(self._looked + LOOK_SECONDS - time.monotonic())
            try:
                await self._look()
            except ServerError:
                await asyncio.sleep(LOOK_SECONDS)

    @contextlib.asynccontextmanager
    async def fence(self) -> AsyncIterator[Fence]:
        fence, looking = await self._look(), asyncio.create_task(self._keep_looking())
        try:
            yield fence
        finally:
            looking.cancel()


class _Chooser(Session):
    """A start that goes no further than its template. It boots nothing, reads no secret and leaves no run."""

    def _survey(self) -> None:
        store = open_store()
        self.start = start = Start(store, self.policy, self._settings.origin, self._folder)
        self.tenant, self.run = start.tenant, LiveRun.begin(store)
        self.workspace = Workspace(self.policy, start.project, store.home, self.run.scratch, surveyed=True)

    async def _open(self) -> None:
        await offload(self._survey)
        await templates.choose(self, self._settings, self._backend)


async def built(
    settings: Settings, folder: str | None, lookout: Lookout, home_loop: asyncio.AbstractEventLoop | None
) -> Name:
    session = _Chooser(settings, folder, None)
    session.home_loop = home_loop
    async with lookout.fence() as fence:
        session.job.fences.append(fence)
        await session.open()
    await session.close()
    assert session.start.source
    return Name(session.start.source.folder.name, session.start.launch.services)
