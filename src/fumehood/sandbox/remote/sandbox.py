"""What `AsyncSandbox(server=...)` makes."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from typing import Any, Unpack, cast
from urllib.parse import quote

import msgspec

from fumehood.errors import AccessError, ApprovalError, FumehoodError, SandboxError, ServerError, UsageError
from fumehood.gateway import announce
from fumehood.gateway.approvals import Answer, Approval, Approver
from fumehood.isolation.backend import Backend
from fumehood.policy.model import Policy
from fumehood.record.refusals import Refusal
from fumehood.sandbox import asynchronous, changes, options
from fumehood.sandbox.asynchronous import AsyncSandbox, Command
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.changes import ApplyOptions
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options
from fumehood.sandbox.process import AsyncProcess
from fumehood.sandbox.remote import ordering, wire
from fumehood.sandbox.remote.connection import Connection
from fumehood.sandbox.remote.keeping import Keeping
from fumehood.sandbox.remote.parts import RemoteBrowser, RemoteFiles, RemoteSkills
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.sandbox.remote.process import PIECE, POLL_SECONDS, RemoteProcess
from fumehood.sandbox.remote.proxy import Line, Proxy, stands_in
from fumehood.sandbox.results import Applied, Changes, Result
from fumehood.sandbox.session import Session
from fumehood.saved.snapshots import Snapshot
from fumehood.threads import offload

_START_SECONDS = 3
_RETRY_SECONDS = (0, 1, 2, 4, 8)  # together, less than the sandbox outlives its client


class RemoteSnapshot(Snapshot, frozen=True, kw_only=True):
    remover: Callable[[], None]

    def remove(self) -> None:
        self.remover()


@stands_in("start", "close")
class RemoteSandbox(Proxy, AsyncSandbox):
    def __init__(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        backend: Backend | None = None,
        server: str,
        token: str | None = None,
        **flags: Unpack[Options],
    ) -> None:
        if backend:
            raise UsageError("a server has its own backend; leave that out")
        self._settings = settings = options.settings(policy, flags)
        self._order = ordering.order(policy, settings, flags, has_project=workspace is not None)
        self._join(Line(Connection(server, token), settings.policy), workspace)

    def _join(self, line: Line, workspace: StrPath | None) -> None:
        super().__init__(line, "")
        self._session = cast(Session, line)
        self._ask = line.connection.ask
        self._keeping = Keeping(
            line, None if workspace is None else os.fspath(workspace), self._settings.owner
        )
        self._starting = None
        self._is_paused = False
        self._creating: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self.policy, self.job, self.published = line.policy, line.job, {}
        self.files, self.skills = RemoteFiles(line), RemoteSkills(line, "/skills")
        self.browser = RemoteBrowser(line, self._keeping.fetch)

    @property
    def id(self) -> str:
        """The run's id on the server, which also finds its changes here."""
        self._line.check_started()
        return self._line.id

    @property
    def withheld(self) -> dict[str, str]:
        self._line.check_started()
        return dict(mirror.withheld) if (mirror := self._keeping.mirror) else {}

    def _take(self, status: wire.Status) -> wire.Status:
        self._note(wire.State(status.ended, private=status.private, nearby=status.nearby))
        return status

    async def _create(self) -> None:
        line = self._line
        status = await self._ask("POST", "/sandboxes", self._order, wire.Status)
        if not re.fullmatch("[0-9a-f]{12}", status.id):
            raise ServerError(f"{line.connection.url} gave no proper id; check that it is fumehood")
        line.id = self._take(status).id
        asynchronous._open.add(self)

    async def _start(self) -> None:
        line = self._line
        try:
            if line.error:
                raise line.error
            self._creating = line.background(self._create())
            await asyncio.shield(self._creating)
            line.check()
            line.background(self._watch())
            if self._keeping.folder is not None:
                await self._keeping.send()
        except BaseException as error:
            line.error = line.error or (
                error if isinstance(error, FumehoodError) else SandboxError("the start failed")
            )
            with contextlib.suppress(FumehoodError):
                await self._close()
            raise

    async def _news(self, known: list[str]) -> wire.Status:
        body = wire.dumps(wire.Watch(POLL_SECONDS, known))
        for pause in _RETRY_SECONDS:
            try:
                return self._take(await self._ask("POST", f"{self._address}/watch", body, wire.Status))
            except AccessError, NotFoundError:
                raise
            except FumehoodError:
                if pause == _RETRY_SECONDS[-1] or self._line.error:
                    raise
                await asyncio.sleep(pause)
        raise AssertionError

    async def _watch(self) -> None:
        """This request, always under way, is also how the server knows that its client lives."""
        line, approver = self._line, self._settings.owner.approver
        known: list[str] = []
        try:
            while not line.error:
                waiting = (await self._news(known)).approvals
                for each in waiting:
                    if approver and each.id not in known:
                        line.background(self._consult(approver, each))
                known = [each.id for each in waiting]
        except FumehoodError as error:
            line.error = line.error or error
        await self._close()

    async def _consult(self, approver: Approver, approval: Approval) -> None:
        answer = await announce.answer_of(approver, self._line.home_loop, approval, lambda _: None)
        with contextlib.suppress(ApprovalError):  # it has lapsed meanwhile
            if answer:
                await self._answer(approval.id, answer)

    @on_loop
    async def _close(self, exit_code: int | None = None) -> None:
        if self._closing is None or (self._closing.done() and self._closing.exception()):
            is_closed = self._line.error is None
            self._line.error = self._line.error or SandboxError("the sandbox is closed; start a new one")
            self._closing = self._line.background(self._wind_up(exit_code, is_closed=is_closed))
        await asyncio.shield(self._closing)

    async def _wind_up(self, exit_code: int | None, *, is_closed: bool) -> None:
        try:
            if self._creating:  # hanging up at once could leave a sandbox whose id we never learn
                await asyncio.wait([self._creating], timeout=_START_SECONDS)
                self._creating.cancel()
            if self._line.id:
                # Without us it ends by itself, so only work that is still there is worth an error.
                with contextlib.suppress(NotFoundError, ServerError, AccessError):
                    body = wire.dumps(wire.Closing(exit_code))
                    self._take(await self._ask("POST", f"{self._address}/close", body, wire.Status))
            await self._keeping.end(exit_code, is_closed=is_closed)
        except ServerError as error:
            raise ServerError(
                f"{error}. It keeps the changes of run {self.id}; close() again fetches them"
            ) from None
        finally:
            asynchronous._open.discard(self)
            await self._line.connection.retire()

    @on_loop
    async def stop(self, *, revoke: bool = True) -> None:
        if self._line.id and not self._line.error:
            await self._ask("POST", f"/runs/{self.id}/stop", wire.dumps(wire.Stopping(revoke)))
        self._line.error = self._line.error or SandboxError("the run was stopped")
        await self._close()

    @on_loop
    async def approvals(self) -> list[Approval]:
        if self.id and self._line.error:
            return []
        return self._take(await self._ask("GET", self._address, kind=wire.Status)).approvals

    async def _answer(self, approval: str, answer: Answer) -> None:
        path = f"/runs/{self.id}/approvals/{quote(str(approval), '', errors='replace')}"
        await self._ask("POST", path, wire.dumps(wire.Verdict(answer)))

    @on_loop
    async def approve(self, approval: str, *, for_run: bool = False) -> None:
        await self._answer(approval, "run" if for_run else "yes")

    @on_loop
    async def deny(self, approval: str) -> None:
        await self._answer(approval, "no")

    @on_loop
    async def refusals(self) -> list[Refusal]:
        return list(await self._ask("GET", f"/runs/{self.id}/refusals", kind=list[Refusal]))

    @on_loop
    async def spawn(self, /, command: Command, **given: Any) -> AsyncProcess:
        started = await self._call("spawn", command, **given)
        return RemoteProcess(self._line, started.handle, keep_output=given.get("keep_output", True))

    @on_loop
    async def exec(self, /, command: Command, **given: Any) -> Result:
        if isinstance(stdin := given.get("stdin"), str | bytes) and len(stdin) > PIECE:
            return await AsyncSandbox.exec(self, command, **given)  # in pieces
        return cast(Result, await self._call("exec", command, **given))

    @on_loop
    async def snapshot(self, folder: StrPath | None = None, *, memory: bool = False) -> Snapshot:
        taken, connection = await self._call("snapshot", folder, memory=memory), self._line.connection
        path = f"/snapshots/{quote(taken.id, '')}"
        return RemoteSnapshot(**msgspec.structs.asdict(taken), remover=lambda: connection.delete_now(path))

    @property
    def is_paused(self) -> bool:
        return self.is_open and self._is_paused

    @on_loop
    async def pause(self) -> None:
        await self._call("pause")
        self._is_paused = True

    @on_loop
    async def resume(self) -> None:
        await self._call("resume")
        self._is_paused = False

    @on_loop
    async def changes(self) -> Changes:
        if self.id and self._line.error:
            await self._close()
        return await self._keeping.changes()

    @on_loop
    async def apply(self, **choices: Unpack[ApplyOptions]) -> Applied:
        self._line.check_started()
        await self._close()
        mirror = self._keeping.mirror
        return await offload(lambda: changes.apply_run(mirror.kept(), **choices)) if mirror else Applied()

    @on_loop
    async def discard(self) -> None:
        self._line.check_started()
        await self._close()
        if mirror := self._keeping.mirror:
            await offload(lambda: mirror.kept().discard())
