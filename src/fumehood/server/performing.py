"""Performs a call of the table on a sandbox, within its tenant's terms. It knows nothing of HTTP."""

import contextlib
import itertools
from typing import Any

import msgspec

from fumehood.browser.downloads import Download
from fumehood.gateway.approvals import Approval
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.page import AsyncPage
from fumehood.sandbox.process import AsyncProcess
from fumehood.sandbox.remote.calls import Call
from fumehood.sandbox.remote.problems import NotFoundError, problem_of
from fumehood.sandbox.remote.wire import PageHandle, ProcessHandle, State
from fumehood.server.narrowing import check_command
from fumehood.server.registry import Hosted, Registry

# Commands that have ended are forgotten, oldest first, past either of these. The latest few always stay.
_MOST_ENDED, _MOST_BYTES_ENDED, _ALWAYS_KEPT = 1000, 32 << 20, 8
_MOST_PAGES = 1000


def without_paths(approval: Approval) -> Approval:
    return msgspec.structs.replace(approval, screenshot="")


class Performer:
    """Has the processes and the pages of one sandbox, by handle."""

    def __init__(self, registry: Registry, hosted: Hosted) -> None:
        self._registry = registry
        self._tenant = hosted.tenant
        self._box = hosted.box
        self._processes: dict[str, AsyncProcess] = {}
        self._pages: dict[str, AsyncPage] = {}
        self._numbers = itertools.count(1)

    @classmethod
    def of(cls, registry: Registry, hosted: Hosted) -> Performer:
        if "performer" not in hosted.extras:
            hosted.extras["performer"] = cls(registry, hosted)
        performer: Performer = hosted.extras["performer"]
        return performer

    def _target(self, place: str, handle: str) -> object:
        target: Any = self._box
        steps = place.split("/")[1:]
        if "{handle}" in steps:
            is_page = steps[0] == "pages"
            target, steps = (self._pages if is_page else self._processes).get(handle), steps[2:]
            if target is None:
                raise NotFoundError(
                    f"this sandbox has no such {'page' if is_page else 'command'}, or no longer"
                )
        return getattr(target, steps[0]) if steps else target

    def _checked(self, call: Call, arguments: Any) -> Any:
        registry, tenant = self._registry, self._tenant
        if call.kind is not AsyncSandbox:
            return arguments
        if call.name in ("exec", "spawn", "python"):
            limits = self._box._limits(arguments.timeout, getattr(arguments, "limits", None))
            check_command(registry.settings.policy(tenant), limits)
        elif call.name in ("rollback", "mount"):
            arguments.snapshot = registry.snapshot(tenant, arguments.snapshot).about.id
        return arguments

    def _forget_old(self) -> None:
        ended = [item for item in self._processes.items() if item[1]._outcome is not None]
        size = 0
        for age, (handle, process) in enumerate(reversed(ended)):
            size += len(process.stdout._data) + len(process.stderr._data)
            if age >= _MOST_ENDED or (age >= _ALWAYS_KEPT and size > _MOST_BYTES_ENDED):
                del self._processes[handle]

    def _page(self, page: AsyncPage) -> PageHandle:
        handle = next((name for name, each in self._pages.items() if each is page), None)
        if handle is None:
            if len(self._pages) >= _MOST_PAGES:
                self._pages = {name: each for name, each in self._pages.items() if not each._tab.error}
            self._pages[handle := str(next(self._numbers))] = page
        return PageHandle(int(handle), self._box._session.masker.text(page.url), page.status)

    def _travelling(self, result: Any) -> Any:
        if isinstance(result, AsyncProcess):
            self._forget_old()
            self._processes[str(result.number)] = result
            return ProcessHandle(result.number)
        if isinstance(result, Download):
            return msgspec.structs.replace(result, path="")
        if isinstance(result, list):
            return list(map(self._travelling, result))
        return self._page(result) if isinstance(result, AsyncPage) else result

    def state(self, call: Call, handle: str) -> State:
        error, page = self._box._session.error, call.place.startswith("/pages") and self._pages.get(handle)
        job = self._box.job
        return State(
            problem_of(error) if error else None,
            self._page(page) if page else None,
            job.private,
            sorted(job.state.nearby),
        )

    async def perform(self, call: Call, handle: str, arguments: msgspec.Struct) -> Any:
        is_snapshot = call.method is AsyncSandbox.snapshot
        async with self._registry.snapshot_room(self._tenant) if is_snapshot else contextlib.nullcontext():
            result = await call.perform(self._target(call.place, handle), self._checked(call, arguments))
        return call.reply(self._travelling(result), self.state(call, handle))
