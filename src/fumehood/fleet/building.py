"""A policy's template is built at the owner's, which has the project's inputs, and travels by the shelf."""

import asyncio

from fumehood.sandbox import templates
from fumehood.sandbox.options import Settings
from fumehood.sandbox.runs import LiveRun, open_store
from fumehood.sandbox.session import Session
from fumehood.saved.start import Start
from fumehood.saved.templates import Name
from fumehood.threads import offload
from fumehood.workspace.copy import Workspace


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


async def built(settings: Settings, folder: str | None, home_loop: asyncio.AbstractEventLoop | None) -> Name:
    session = _Chooser(settings, folder, None)
    session.home_loop = home_loop
    await session.open()
    await session.close()
    assert session.start.source
    return Name(session.start.source.folder.name, session.start.launch.services)
