"""One sandbox's runs of saved tools, in the order of their arrival.

queued ──► on a page ──► done | failed | timeout | stopped
 │  ▲          │ the page goes
 │  └──────────┤ nothing was written
 ▼             ▼ something was
unclaimed     interrupted
"""

import asyncio
import contextlib
import math
import os
import time
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import FumehoodError, RefusedError, UsageError
from fumehood.gateway.judge import Refused
from fumehood.policy.actions import Action, SavedCall
from fumehood.policy.saved_tools import SavedToolRules
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.threads import offload
from fumehood.workflows.saved_tools import inside
from fumehood.workflows.saved_tools.attempt import Attempt
from fumehood.workflows.saved_tools.library import SavedTool, ToolLibrary
from fumehood.workflows.saved_tools.results import Status, ToolResult
from fumehood.workflows.saved_tools.workers import PageLost, WorkerPage

if TYPE_CHECKING:
    from fumehood.workflows.saved_tools.runner import RunnerServer

AT_ONCE, MOST_QUEUED = 4, 1000
# A run that keeps losing its page is probably what brings the page down.
_MOST_TRIES = {"page": 20, "sandbox": 2}
_WAIT, _WAIT_WITH_FALLBACK = 120, 5
_LONGEST_RECORDED = 20_000
_queues: dict[AsyncSandbox, Queue] = {}


def strictest(every: list[SavedToolRules]) -> SavedToolRules:
    on_page = [each for each in every if each.runner == "page"]
    limits = {
        key: min(getattr(each, key) for each in every) for key in ("timeout", "max_output", "max_calls")
    }
    chosen = next((each for each in on_page if not each.fallback), (on_page or every)[0])
    return msgspec.structs.replace(chosen, **limits)


class _Unclaimed(FumehoodError):
    pass


class Queue:
    @classmethod
    def of(cls, box: AsyncSandbox) -> Queue:
        box._session.check()
        if box not in _queues:
            _queues[box] = cls(box)
            box._session.guest.at_end(lambda: _queues.pop(box)._close())
        return _queues[box]

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._session = session = box._session
        assert session.run
        self.library = ToolLibrary(session.tenant, home=session.run.store.home)
        self.rules = strictest([each.sections.saved_tools for each in session.boundary.judge.policies])
        self._runs: set[asyncio.Task[ToolResult]] = set()
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._opening = asyncio.Lock()
        self._inside: WorkerPage | None = None
        self._server: RunnerServer | None = None

    def _close(self) -> None:
        self.stop()
        if self._server:
            self._server.close()

    def stop(self) -> None:
        for run in self._runs:
            if not run.cancelling():
                run.cancel()

    def take_in(self, tool: SavedTool) -> None:
        """Its text may hold what the run that saved it had read, unless the owner has read it since."""
        for source in () if tool.approved else tool.private:
            self._session.boundary.judge.mark_private(source)

    async def admit(self, label: str, args: object, *, nested: bool = True) -> SavedTool:
        tool = await offload(self.library.get, label, prefer_approved=nested)
        call = SavedCall(tool.version, tool.sha256, tool.approved, nested)
        action = Action(kind="saved_tool", host=tool.name, saved=call, arguments={"args": args})
        try:
            await self._session.boundary.judge.permit(action, asyncio.Future(), known=[])
        except Refused as refusal:
            raise RefusedError(str(refusal)) from None
        self.take_in(tool)
        return tool

    async def server(self, port: int = 0) -> RunnerServer:
        from fumehood.workflows.saved_tools.runner import RunnerServer

        if self.rules.runner != "page":
            raise UsageError(
                'saved tools run in the sandbox; for a runner page, set runner = "page" under [saved_tools]'
            )
        async with self._opening:
            if not self._server:
                self._server = server = RunnerServer(self._box.id, port)
                self._session.masker.add(server.token)
                await server.start()
                self._box._settings.progress(f"to run saved tools in your browser, open {server.url}")
            return self._server

    async def _page(self, queued: float) -> WorkerPage:
        rules = self.rules
        if rules.runner == "page":
            server, wait = (
                await self.server(),
                rules.wait or (_WAIT_WITH_FALLBACK if rules.fallback else _WAIT),
            )
            while not server.pages:
                since = server.empty_since if rules.fallback else max(server.empty_since, queued)
                if (left := since + wait - time.monotonic()) <= 0:
                    break
                server.arrival.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(server.arrival.wait(), None if math.isinf(left) else left)
            if server.pages:
                return min(server.pages, key=lambda page: len(page.workers))
            if not rules.fallback:
                raise _Unclaimed(
                    "no runner page is open, so the tool has changed nothing; the owner can open the address "
                    "that fumehood gave, or set fallback = true under [saved_tools]"
                )
        async with self._opening:
            if not self._inside or self._inside.is_lost:
                self._inside = await inside.open_page(self._box)
            return self._inside

    async def run(self, label: str, args: object) -> ToolResult:
        tool = await self.admit(label, args, nested=False)
        self._session.check()
        if len(self._runs) >= MOST_QUEUED:
            raise UsageError(f"{MOST_QUEUED:,} runs of saved tools are waiting; let some end first")
        begun = asyncio.Event()
        task = asyncio.create_task(self._follow(tool, args, begun))
        try:
            await begun.wait()  # a task that is cancelled before its first step could not report that
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            raise

    async def _follow(self, tool: SavedTool, args: object, begun: asyncio.Event) -> ToolResult:
        task, ident, queued = asyncio.current_task(), os.urandom(4).hex(), time.monotonic()
        assert task
        self._runs.add(task)
        begun.set()
        self._session.recorder.note("saved_tool.queued", id=ident, tool=tool.label, sha256=tool.sha256)
        tries: list[Attempt] = []
        status: Status
        value, error = None, ""
        try:
            async with self._slots:
                status, value = "done", await self._try(tool, args, ident, queued, tries)
        except asyncio.CancelledError:
            status, error = "stopped", str(self._session.error or "the tool was stopped")
        except TimeoutError:
            remedy = "to raise it, set timeout under [saved_tools]"
            status, error = "timeout", f"the tool passed its time limit of {self.rules.timeout}; {remedy}"
        except PageLost:
            status, error = _lost(tries, self._session.watchdog.recent_limit())
        except FumehoodError as problem:
            status, error = "unclaimed" if isinstance(problem, _Unclaimed) else "failed", str(problem)
        finally:
            self._runs.discard(task)
        masker, last = self._session.masker, tries[-1] if tries else None
        result = ToolResult(
            id=ident,
            tool=tool.label,
            status=status,
            value=value,
            error=masker.text(error),
            logs=masker.value(last.logs) if last else [],
            writes=last.writes if last else [],
            runner=last.page.place if last else "",
            attempts=len(tries),
            seconds=round(time.monotonic() - queued, 4),
        )
        self._record(result)
        return result

    async def _try(
        self, tool: SavedTool, args: object, ident: str, queued: float, tries: list[Attempt]
    ) -> object:
        while True:
            self._session.check()
            page = await self._page(queued)
            tries.append(attempt := Attempt(self._session, self.rules, page, self.admit))
            self._session.recorder.note("saved_tool.start", id=ident, tool=tool.label, runner=page.place)
            try:
                return self._session.masker.value(await attempt.run(tool, args))
            except PageLost:
                here = sum(each.page.place == page.place for each in tries)
                if attempt.writes or here >= _MOST_TRIES[page.place]:
                    raise

    def _record(self, result: ToolResult) -> None:
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(result, value=None, logs=[]))
        del fields["value"], fields["logs"], fields["error"]
        if self._session.recorder.content:
            value, logs = msgspec.json.encode(result.value).decode(), "\n".join(result.logs)
            fields |= {
                "value": value[:_LONGEST_RECORDED],
                "logs": logs[-_LONGEST_RECORDED:],
                "error": result.error,
            }
        self._session.recorder.note("saved_tool.end", **fields)


def _lost(tries: list[Attempt], limit: str) -> tuple[Status, str]:
    if tries[-1].writes:
        return (
            "interrupted",
            "its page closed after it had written, so it was not run again; check its writes",
        )
    return "failed", limit or f"its page closed under it {len(tries)} times; it may take too much memory"
