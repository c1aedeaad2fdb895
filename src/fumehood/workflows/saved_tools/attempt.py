"""One try of a run on one page: its Workers, their calls, and the writes that those have sent."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from fumehood.errors import FumehoodError, UsageError
from fumehood.gateway.writes import Write, follower
from fumehood.policy.actions import Action
from fumehood.policy.saved_tools import SavedToolRules
from fumehood.sandbox.session import Session
from fumehood.text import one_line
from fumehood.workflows.saved_tools import workers
from fumehood.workflows.saved_tools.calls import Caller
from fumehood.workflows.saved_tools.library import SavedTool
from fumehood.workflows.saved_tools.results import SentWrite
from fumehood.workflows.saved_tools.workers import PageLost, Worker, WorkerPage

DEEPEST, MOST_WORKERS = 4, 16  # of tools that call tools
_START_SECONDS = 30  # a tab that takes longer is frozen
_OUTCOME_SECONDS = 5  # for the answer to a write that was under way when its Worker went
_LONGEST_ERROR = 2000
Admit = Callable[[str, Any], Awaitable[SavedTool]]


class ToolFailed(FumehoodError):
    """Its code threw, or passed a limit."""


class Attempt:
    def __init__(self, session: Session, rules: SavedToolRules, page: WorkerPage, admit: Admit) -> None:
        """`admit` gives the tool that another may call by this name, or refuses."""
        self.logs: list[str] = []
        self.page = page
        self._session = session
        self._rules = rules
        self._admit = admit
        self._caller = Caller(session)
        self._sent: list[tuple[Action, Write]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._writing: set[asyncio.Task[None]] = set()
        self._calls = self._logged = self._workers = 0

    @property
    def writes(self) -> list[SentWrite]:
        masked = self._session.masker.text
        return [SentWrite(one_line(masked(str(action)), 500), write.status) for action, write in self._sent]

    async def run(self, tool: SavedTool, args: object) -> object:
        """Once this ends, however it does, no more is sent and `writes` is complete."""
        try:
            return await self._execute(tool, args, 1)
        except asyncio.CancelledError, TimeoutError:
            self._writing.clear()
            raise
        finally:
            try:
                if self._writing:
                    await asyncio.wait(self._writing, timeout=_OUTCOME_SECONDS)
            finally:
                for task in self._tasks:
                    task.cancel()
                if ending := [*self._tasks, *self._caller.cut()]:
                    await asyncio.wait(ending)

    async def _execute(self, tool: SavedTool, args: object, depth: int) -> object:
        own: set[asyncio.Task[None]] = set()
        self._workers += 1
        try:
            with self.page.worker(tool.label, tool.code, args) as worker:
                await self._started(worker)
                seconds = self._rules.timeout
                async with self._session.clock.timeout(None if depth > 1 or math.isinf(seconds) else seconds):
                    return await self._attend(worker, depth, own)
        finally:
            self._workers -= 1
            for task in own - self._writing:  # which withdraws any approval that it waits for
                task.cancel()

    async def _started(self, worker: Worker) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                await worker.next()
        except TimeoutError:
            self.page.lose()
            raise PageLost from None

    async def _attend(self, worker: Worker, depth: int, own: set[asyncio.Task[None]]) -> object:
        while True:
            match said := await worker.next():
                case workers.Done(value):
                    self._check_output(len(msgspec.json.encode(value)))
                    return value
                case workers.Failed(error):
                    raise ToolFailed(error[:_LONGEST_ERROR])
                case workers.Log(text):
                    self._check_output(size := len(text.encode()) + 1)
                    self._logged += size
                    self.logs.append(text)
                case workers.Call() | workers.Fetch() | workers.Tool():
                    self._count(len(own))
                    task = asyncio.create_task(self._answer(worker, said, depth, own))
                    for tasks in (own, self._tasks):
                        tasks.add(task)
                        task.add_done_callback(tasks.discard)
                case _:
                    raise self._too_much()

    def _too_much(self) -> ToolFailed:
        return ToolFailed(
            f"the tool passed its limit of {self._rules.max_output} or {workers.MOST_MESSAGES:,} lines of output; "
            "give less, or set max_output under [saved_tools]"
        )

    def _check_output(self, size: int) -> None:
        if self._logged + size > self._rules.max_output:
            raise self._too_much()

    def _count(self, under_way: int) -> None:
        self._calls += 1
        if self._calls > self._rules.max_calls or under_way >= workers.CALLS_AT_ONCE:
            raise ToolFailed(
                f"the tool passed its limit of {self._rules.max_calls:,} calls, {workers.CALLS_AT_ONCE} at a time; "
                "make fewer, or set max_calls under [saved_tools]"
            )

    async def _answer(
        self, worker: Worker, asked: workers.Call | workers.Fetch | workers.Tool, depth: int, own: set[Any]
    ) -> None:
        task = asyncio.current_task()
        assert task

        def follow(action: Action, write: Write) -> None:
            self._sent.append((action, write))
            self._writing.add(task)

        follower.set(follow)
        with contextlib.suppress(PageLost):  # the run hears of that itself
            try:
                reply = {"value": await self._do(asked, depth)}
            except FumehoodError as error:
                reply = {"error": self._session.masker.text(str(error))}
            own.discard(task)
            worker.answer(id=asked.id, **reply)

    async def _do(self, asked: workers.Call | workers.Fetch | workers.Tool, depth: int) -> object:
        if isinstance(asked, workers.Call):
            return await self._caller.call(asked.service, asked.operation, asked.options)
        if isinstance(asked, workers.Fetch):
            if asked.more:
                raise UsageError("api.fetch takes an address alone, and reads it; for all else use api.call")
            return await self._caller.fetch(asked.url)
        tool = await self._admit(asked.name, asked.args)
        if depth >= DEEPEST or self._workers >= MOST_WORKERS:
            raise UsageError(f"tools can call tools {DEEPEST} deep, and {MOST_WORKERS} at a time; call fewer")
        return await self._execute(tool, asked.args, depth + 1)
