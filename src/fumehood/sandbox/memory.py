"""Pause, resume and snapshots with the processes alive. The same on every tier that stores memory."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fumehood.errors import BrowserError, FumehoodError, HostError, SandboxError
from fumehood.sandbox.interpreter import Interpreter
from fumehood.threads import offload

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session

_ANSWER_SECONDS = 120


class Alive(msgspec.Struct, frozen=True):
    """What the host knew of the processes in a snapshot."""

    next_id: int
    interpreters: dict[str, tuple[int, str]]  # by name, the command and its folder
    names: dict[str, str]  # by made-up address, since processes remember those


class Memory:
    def __init__(self, session: Session) -> None:
        self._session = session

    def check(self) -> None:
        session = self._session
        if session.machine.stores_memory:
            return
        if session.policy.isolation == "process":
            raise HostError('the process tier cannot store memory; use isolation "gvisor" or "vm"')
        raise HostError(
            f"the {session.policy.isolation} tier cannot store memory on this host; "
            f"`fumehood doctor --isolation {session.policy.isolation}` says why"
        )

    @contextlib.asynccontextmanager
    async def _answering(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                yield
        except TimeoutError:
            self._session.abort(error := SandboxError("the sandbox stopped answering, and was ended"))
            raise error from None

    async def _signal_all(self, number: int) -> None:
        if not self._session.error:
            async with self._answering():
                await self._session.guest.signal_all(number)

    async def _detached(self, work: Callable[[], Awaitable[None]], *, runs_on: bool) -> None:
        """Do `work` with no browser and no control stream. If it fails, the sandbox runs on if it can."""
        session, guest = self._session, self._session.guest
        async with self._answering():
            await session.machine.check_storable(guest)
        for browser in session.guests[1:]:
            await session.stop_browser(
                browser, BrowserError("a browser's memory is not stored; open a new page")
            )
        async with self._answering():
            await guest.detach()
        session.clock.hold(True)
        try:
            await work()
        except (FumehoodError, OSError) as error:
            session.check_open()
            failure = (
                error if isinstance(error, FumehoodError) else SandboxError(f"memory was not stored: {error}")
            )
            with contextlib.suppress(FumehoodError):
                await self._attach()
            raise failure from None
        if runs_on:
            await self._attach()

    async def _attach(self) -> None:
        session = self._session
        session.clock.hold(session.is_warm)
        try:
            await session.guest.attach()
            async with self._answering():
                await session.guest.stat("/")
        except FumehoodError as error:
            session.abort(error)
            raise

    async def pause(self) -> None:
        session = self._session
        self.check()
        async with session.snapshots.turn:
            session.check_open()
            if session.is_paused:
                return
            session.is_paused = True
            try:
                await self._signal_all(signal.SIGSTOP)
                await self._detached(session.machine.pause, runs_on=False)
            except BaseException:
                session.is_paused = False
                await self._signal_all(signal.SIGCONT)
                raise
            session.recorder.commit("pause")

    async def resume(self) -> None:
        session = self._session
        async with session.snapshots.turn:
            session.check_open()
            if not session.is_paused:
                return
            try:
                await session.machine.resume()
            except FumehoodError as error:
                session.abort(error)
                raise session.error or error from None
            await self._attach()
            await self._signal_all(signal.SIGCONT)
            session.is_paused = False
            session.recorder.commit("resume")

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """No cell is under way, no command runs and none starts, so that the files match the memory."""
        session = self._session
        self.check()
        async with contextlib.AsyncExitStack() as stack:
            for interpreter in list(session.interpreters.values()):
                await stack.enter_async_context(interpreter.turn)
            stack.callback(session.may_spawn.set)
            session.may_spawn.clear()
            try:
                await self._signal_all(signal.SIGSTOP)
                await session.machine.flush()
                yield
            finally:
                await self._signal_all(signal.SIGCONT)

    async def save(self, snapshot: Path) -> int:
        """While `frozen`. Returns the bytes that it takes."""
        session, folder = self._session, snapshot / "memory"
        folder.mkdir()
        folder.chmod(0o755)  # root's sandboxes run as another user; the state folder keeps the others out

        async def work() -> None:
            running = {
                name: (each.command, each.cwd) for name, each in session.interpreters.items() if each.command
            }
            alive = Alive(session.guest.next_id(), running, session.egress.names)
            (snapshot / "alive").write_bytes(msgspec.msgpack.encode(alive))
            await session.machine.save(folder)

        await self._detached(work, runs_on=True)
        return await offload(lambda: sum(file.lstat().st_blocks * 512 for file in folder.rglob("*")))

    async def take_over(self, snapshot: Path) -> dict[str, str]:
        """The first thing asked of a restored supervisor. Returns the names that its processes have looked up."""
        session = self._session
        alive = msgspec.msgpack.decode((snapshot / "alive").read_bytes(), type=Alive)
        for name, (command, cwd) in alive.interpreters.items():
            Interpreter.named(session, name, cwd).adopt(command)
        async with self._answering():
            await session.guest.take_over(
                alive.next_id, [command for command, _ in alive.interpreters.values()]
            )
        return alive.names
