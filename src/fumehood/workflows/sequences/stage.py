"""The sandbox that a sequence's functions work in, and its way back to the last verified state."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from fumehood.errors import FumehoodError
from fumehood.policy.model import Policy
from fumehood.record.home import state_home
from fumehood.record.log import Log
from fumehood.record.store import Store
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.files import StrPath
from fumehood.saved import snapshots
from fumehood.threads import call_back, offload
from fumehood.workflows.sequences.journal import Journal
from fumehood.workflows.sequences.steps import Context, Step, Work


class Halt(Exception):
    """Nothing more may be done without a person."""


class Place(NamedTuple):
    policy: Policy
    workspace: StrPath | None
    flags: dict[str, Any]


class Stage:
    def __init__(self, place: Place, journal: Journal, home: asyncio.AbstractEventLoop | None) -> None:
        self.is_spoilt = False  # its files hold an attempt that was not verified
        self.keeps_content = place.policy.record.content
        self._place = place
        self._journal = journal
        self._home = home
        self._box: AsyncSandbox | None = None

    def check(self) -> None:
        """One that was stopped is never replaced unasked."""
        if self._box and not self._box.is_open:
            raise Halt(str(self._box._session.error))

    async def enter(self, step: Step) -> None:
        self.check()
        if self._box and self.is_spoilt and self._box._session.workspace.project:
            await self._box.discard()
        if self.is_spoilt or not step.sandbox:
            await self.close()
        self.is_spoilt = False
        if step.sandbox and not self._box:
            await self._start()

    async def _start(self) -> None:
        policy, workspace, flags = self._place
        if taken := self._journal.saved.snapshots:
            flags = flags | {"snapshot": taken[-1], "template": None, "resume": None}
        box = AsyncSandbox(policy, workspace, **flags)
        if self._home is not asyncio.get_running_loop():
            box._session.home_loop = self._home
        await box.start()
        self._box = box
        self._journal.outcome.runs.append(box.id)

    async def close(self) -> None:
        if box := self._box:
            self._box = None
            await box.close()

    async def checkpoint(self) -> None:
        if self._box:
            self._journal.saved.snapshots.append((await self._box.snapshot()).id)

    async def drop_snapshots(self, *, but_last: bool) -> None:
        """The one that the sandbox has started from cannot go yet."""
        taken = self._journal.saved.snapshots
        for name in taken[: -1 if but_last else None]:
            with contextlib.suppress(FumehoodError):
                await offload(snapshots.find(state_home(), name, None).remove)
                taken.remove(name)

    async def call(self, step: Step, work: Work) -> Any:
        """Raises TimeoutError past the step's time."""
        box, values = self._box if step.sandbox else None, self._journal.outcome.values
        async with asyncio.timeout(min(float(step.timeout), 1e9)):
            if isinstance(work, str):
                assert box
                return await box.exec(work, env={"IDEMPOTENCY_KEY": step.key} if step.key else None)
            is_async = inspect.iscoroutinefunction(work)
            return await self.call_back(
                work, Context(box if is_async or not box else Sandbox._over(box), step.key, values)
            )

    async def call_back(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Unlike a thread, a coroutine on the owner's loop can be cancelled."""
        if not (self._home and inspect.iscoroutinefunction(function)):
            return await call_back(function, self._home, argument)
        if self._home is asyncio.get_running_loop():
            return await function(argument)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(argument), self._home))

    async def note(self, event: str, **fields: object) -> None:
        """Into the present run's record, or that of the last."""
        if self._box and self._box.is_open:
            return self._box._session.recorder.commit(event, **fields)
        if self._box:
            await self._box.close()
        return await offload(_add, self._journal.outcome.run, event, fields)


def _add(run: str, event: str, fields: dict[str, object]) -> None:
    if found := (store := Store()).get(run):
        log = Log(store, found)
        log.add(event, **fields)
        log.commit()
