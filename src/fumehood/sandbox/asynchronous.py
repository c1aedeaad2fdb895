"""AsyncSandbox: the SDK, written once. `Sandbox` is its blocking face."""

import asyncio
import atexit
import contextlib
import functools
import os
from collections.abc import Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from fumehood.errors import FumehoodError, SandboxError, UsageError
from fumehood.gateway.approvals import Approval
from fumehood.isolation.backend import Backend
from fumehood.policy.base import plain
from fumehood.policy.model import Policy, convert
from fumehood.policy.sections import CommandLimits
from fumehood.record.refusals import Refusal, refusals_of
from fumehood.sandbox import changes, options, ports
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.browsing import AsyncBrowser
from fumehood.sandbox.changes import ApplyOptions
from fumehood.sandbox.files import AsyncFiles, StrPath
from fumehood.sandbox.options import Environment, Options
from fumehood.sandbox.process import AsyncProcess, check_size, encode, to_argv
from fumehood.sandbox.results import Applied, Changes, PythonResult, Result
from fumehood.sandbox.session import Session
from fumehood.sandbox.skills import AsyncSkills
from fumehood.saved import snapshots
from fumehood.saved.snapshots import Snapshot, Stored
from fumehood.threads import offload
from fumehood.wire import frames

if TYPE_CHECKING:
    from fumehood.lookup.results import Hit, Inspection, Mode
    from fumehood.sandbox.interpreter import Interpreter
    from fumehood.sandbox.lookup import Lookup
    from fumehood.sandbox.recovery import Recovery

Command = str | Sequence[StrPath]
_open: set[AsyncSandbox] = set()
_NOT_FOR_A_FORK = ("publish", "resume", "template", "named_workspace", "files_only")


async def _whole[T](work: Coroutine[Any, Any, T]) -> T:
    """Half of it would leave the sandbox neither running nor paused, so it goes on if the caller gives up."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.shield(task)


class AsyncSandbox(Bound):
    """One throwaway boundary. It starts on `async with`, or on `await start()`.

    With no `workspace` it has an empty one, and leaves only its record. With `server` it runs there.
    """

    def __new__(cls, *_: Any, server: str | None = None, **__: Any) -> Self:
        if server is None:
            return super().__new__(cls)
        from fumehood.sandbox.remote.sandbox import RemoteSandbox

        return super().__new__(cast(type[Self], RemoteSandbox))

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        backend: Backend | None = None,
        server: str | None = None,
        token: str | None = None,
        **flags: Unpack[Options],
    ) -> None:
        super().__init__()
        if token is not None:
            raise UsageError("a token is for a server; add server=URL")
        self._settings = options.settings(policy, flags)
        self._session = Session(self._settings, None if workspace is None else os.fspath(workspace), backend)
        self._given = policy, backend, flags
        self._starting: asyncio.Task[None] | None = None
        self._interpreter: Interpreter | None = None
        self.policy = self._settings.policy
        self.job = self._session.job
        self.files = AsyncFiles(self._session)
        self.skills = AsyncSkills(self._session, self.files)
        self.browser = AsyncBrowser(self._session, self._settings.browsing, self.files)
        self.published: dict[int, int] = {}  # a port inside -> the host's

    @property
    def id(self) -> str:
        """The run's id."""
        self._session.check_started()
        assert self._session.run
        return self._session.run.id

    @property
    def is_open(self) -> bool:
        """False once it has closed, or a limit or a fault has ended it."""
        return self._session.error is None

    @property
    def withheld(self) -> dict[str, str]:
        """The project's paths that stayed out, and why."""
        self._session.check_started()
        return dict(survey.withheld) if (survey := self._session.workspace.survey) else {}

    async def start(self) -> None:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._session.home_loop = loop
        await self._start_once()

    @on_loop
    async def _start_once(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._start())
        await self._starting

    async def _start(self) -> None:
        await self._session.open()
        _open.add(self)
        self._session.guest.at_end(lambda: _open.discard(self))
        try:
            for port, host_port in self._settings.publish:
                await self.publish(port, host_port)
        except FumehoodError as error:
            self._session.abort(error)
            await self._session.close()
            raise

    async def close(self, *, exit_code: int | None = None) -> None:
        """End every process and keep the project's changes with the run. Safe to repeat.

        `exit_code` goes into the record as the whole run's.
        """
        if not self._is_inherited:
            await self._close(exit_code)

    @on_loop
    async def _close(self, exit_code: int | None = None) -> None:
        await self.browser._finish()
        await self._session.close(exit_code)

    @on_loop
    async def stop(self, *, revoke: bool = True) -> None:
        """Cut the sandbox off, end it, and run the secrets' `revoke` commands. The changes are kept."""
        self._session.stop("the run was stopped", revoke)
        await self._session.close()

    @on_loop
    async def recover(self, **flags: Unpack[Options]) -> Recovery[AsyncSandbox]:
        """After a breach: stop, keep the evidence, revoke, discard, and start a replacement with these `flags`."""
        from fumehood.sandbox.recovery import recover

        self._session.check_started()
        return await recover(self, flags)

    @on_loop
    async def approvals(self) -> list[Approval]:
        """The actions that wait for an answer."""
        self._session.check_started()
        return self._session.boundary.desk.pending()

    @on_loop
    async def approve(self, approval: str, *, for_run: bool = False) -> None:
        """Let the action with this id go, once; or with `for_run`, others like it too."""
        self._session.check_started()
        self._session.boundary.desk.answer(approval, "run" if for_run else "yes", "SDK")

    @on_loop
    async def deny(self, approval: str) -> None:
        self._session.check_started()
        self._session.boundary.desk.answer(approval, "no", "SDK")

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _limits(self, timeout: float | str | None, limits: Mapping[str, Any] | None) -> CommandLimits:
        usual = self.policy.limits.command
        if timeout is None and not limits:
            return usual
        given = {**(limits or {}), **({} if timeout is None else {"timeout": timeout})}
        return convert(plain(usual) | given, CommandLimits, "the command's limits")

    @on_loop
    async def spawn(
        self,
        command: Command,
        *,
        env: Environment | None = None,
        cwd: StrPath = "",
        timeout: float | str | None = None,
        limits: Mapping[str, Any] | None = None,
        stdin: bool = True,
        pty: bool | tuple[int, int] = False,
        merge_stderr: bool = False,
        keep_output: bool = True,
    ) -> AsyncProcess:
        """Start a command and return at once. `pty` is True, or the terminal's rows and columns.

        Without `keep_output`, output is forgotten once read, and the command waits while it is not read.
        """
        self._session.check()
        size = (24, 80) if isinstance(pty, bool) else pty
        check_size(size)
        return await self._session.spawn(
            to_argv(command, self._session.machine.shell),
            self._limits(timeout, limits),
            flags=frames.TERMINAL if pty else frames.STDIN * bool(stdin) | frames.MERGE * merge_stderr,
            cwd=os.fspath(cwd),
            env=({"TERM": "xterm-256color"} if pty else {}) | options.environment(env),
            size=size,
            keep_output=keep_output,
        )

    @on_loop
    async def exec(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        env: Environment | None = None,
        cwd: StrPath = "",
        timeout: float | str | None = None,
        limits: Mapping[str, Any] | None = None,
    ) -> Result:
        """Run a string in the shell, or a list as it is. `limits` has the keys of [limits.command]."""
        data = None if stdin is None else encode(stdin)
        process = await self.spawn(
            command, env=env, cwd=cwd, timeout=timeout, limits=limits, stdin=bool(data)
        )
        try:
            if data:
                with contextlib.suppress(SandboxError):  # `wait` says how it ended
                    await process.write(data)
                    await process.close_stdin()
            return await process.wait()
        except asyncio.CancelledError:
            process._stop()
            raise

    @on_loop
    async def python(self, code: str, *, timeout: float | str | None = None) -> PythonResult:
        """Run code in an interpreter that keeps its variables, also after `timeout` interrupts it."""
        from fumehood.sandbox.interpreter import Interpreter

        self._session.check()
        if not isinstance(code, str) or (
            not code.isascii() and any("\ud800" <= each <= "\udfff" for each in code)
        ):
            raise UsageError("the code must be valid text")
        self._interpreter = Interpreter.named(self._session, "")
        return await self._interpreter.run(code, self._limits(timeout, None))

    @on_loop
    async def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the code that `python` is running."""
        if self._interpreter:
            await self._interpreter.interrupt()

    @functools.cached_property
    def _lookup(self) -> Lookup:
        from fumehood.sandbox.lookup import Lookup

        return Lookup(self._session)

    @on_loop
    async def search(
        self,
        query: str,
        *,
        mode: Mode | None = None,
        path: StrPath = "",
        limit: int = 10,
        timeout: float = 300,
    ) -> list[Hit]:
        """The passages that fit best, as the files are now. Hybrid if the policy names a model, else keyword."""
        return await self._lookup.search(query, mode, path, limit, timeout)

    @on_loop
    async def inspect(
        self, path: StrPath, line: int | None = None, symbol: str | None = None, *, timeout: float = 120
    ) -> Inspection:
        """The type, declaration and usages of a symbol on a line, and the file's diagnostics."""
        return await self._lookup.inspect(path, line, symbol, timeout)

    @on_loop
    async def wait_for_port(self, port: int, timeout: float = 30) -> None:
        self._session.check()
        await ports.wait_for_port(self._session, options.port(port), timeout)

    @on_loop
    async def publish(self, port: int, host_port: int = 0) -> int:
        """Make a port inside reachable at the host's 127.0.0.1. Returns the host's port: a free one for 0."""
        self._session.check()
        inside, outside = options.port(port), host_port and options.port(host_port)
        self.published[inside] = await ports.publish(self._session, inside, outside)
        return self.published[inside]

    def _stored(self, snapshot: Snapshot | str) -> Stored:
        self._session.check()
        assert self._session.run
        return snapshots.find(self._session.run.store.home, snapshot, self._session.tenant)

    @on_loop
    async def snapshot(self, folder: StrPath | None = None, *, memory: bool = False) -> Snapshot:
        """Store the files as they are now: all of them, or one folder's. Processes pause meanwhile.

        With `memory`, a sandbox that starts from it goes on with the processes and the interpreter's variables.
        """
        self._session.check()
        taking = self._session.snapshots.take(None if folder is None else os.fspath(folder), memory=memory)
        return (await (_whole(taking) if memory else taking)).public

    @property
    def is_paused(self) -> bool:
        return self.is_open and self._session.is_paused

    @on_loop
    async def pause(self) -> None:
        """Move the memory to disk, and hold the clocks. The browser ends. Safe to repeat."""
        self._session.check_open()
        await _whole(self._session.memory.pause())

    @on_loop
    async def resume(self) -> None:
        """Go on from `pause`, with every command and handle as it was. Safe to repeat."""
        self._session.check_open()
        await _whole(self._session.memory.resume())

    @on_loop
    async def fork(self, **flags: Unpack[Options]) -> AsyncSandbox:
        """A new sandbox that goes on from this one's files and memory, with its options and these `flags`."""
        policy, backend, given = self._given
        snapshot = await self.snapshot(memory=True)
        kept = cast(Options, {name: value for name, value in given.items() if name not in _NOT_FOR_A_FORK})
        try:
            whose: Options = {"snapshot": snapshot, "tenant": self._session.tenant}
            box = AsyncSandbox(policy, backend=backend, **(kept | flags | whose))
            box._session.home_loop = self._session.home_loop
            box._session.at_release.append(functools.partial(snapshots.remove_if_free, snapshot))
            await box._start_once()
        except BaseException:
            await offload(snapshots.remove_if_free, snapshot)
            raise
        return box

    @on_loop
    async def rollback(self, snapshot: Snapshot | str) -> None:
        """Put the files back. Unless the snapshot is of one folder, every process ends, and services start again."""
        stored = self._stored(snapshot)
        await self._session.snapshots.roll_back(stored)

    @on_loop
    async def mount(self, snapshot: Snapshot | str, path: StrPath | None = None) -> None:
        """Give a folder the content of a folder's snapshot, in place of its own. By default, the same folder."""
        stored = self._stored(snapshot)
        await self._session.snapshots.mount(stored, None if path is None else os.fspath(path))

    @on_loop
    async def changes(self) -> Changes:
        """What has changed in the project: so far, or in the end once the sandbox has closed."""
        (self._session.check if self.is_paused else self._session.check_started)()
        return await changes.changes_of(self._session)

    @on_loop
    async def apply(self, **choices: Unpack[ApplyOptions]) -> Applied:
        """Close the sandbox and bring its changes home. On ConflictError, nothing was changed.

        `include` names ignored paths to bring as well, and `skip` paths to leave.
        """
        self._session.check_started()
        await self._close()
        return await offload(lambda: changes.apply_run(changes.kept_of(self._session), **choices))

    @on_loop
    async def discard(self) -> None:
        """Close the sandbox and drop its changes."""
        self._session.check_started()
        await self._close()
        await offload(lambda: changes.kept_of(self._session).discard())

    @on_loop
    async def refusals(self) -> list[Refusal]:
        """What the gateway has refused, each with what would allow it."""
        session = self._session
        session.check_started()
        session.recorder.flush()
        return await offload(refusals_of, session.recorder.log.store, session.recorder.log.run)


@atexit.register
def _close_forgotten() -> None:
    for box in list(_open):
        with contextlib.suppress(FumehoodError):
            box._submit(box._close()).result()
