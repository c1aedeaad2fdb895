"""A command inside the sandbox: its streams, its own limits, and its end."""

import asyncio
import contextlib
import errno
import functools
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Protocol

from fumehood.errors import FumehoodError, LimitError, SandboxError, UsageError, WaitTimeout
from fumehood.gateway.clock import Clock, Timer
from fumehood.isolation.guest import Guest, Spawned
from fumehood.isolation.link import Channel
from fumehood.policy.sections import CommandLimits
from fumehood.policy.units import Size
from fumehood.record.masker import PAUSE_SECONDS, Masker, Masking
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.results import Result
from fumehood.text import one_line
from fumehood.wire import frames

TIMED_OUT, CANNOT_EXECUTE, NOT_FOUND, KILLED = 124, 126, 127, 137
_KILL_SECONDS = 10  # a supervisor that cannot end a command in this time is not to be believed
_TAIL = 8 << 10
_ECHO_SECONDS = 0.01  # a terminal must echo each key as it is typed
MOST_KEPT = Size(256 << 20)  # of one command's output, in the owner's memory


class Overseer(Protocol):
    """The sandbox's side of a command's life."""

    clock: Clock
    masker: Masker

    def count_output(self, size: int) -> None: ...

    async def command_ended(self, process: AsyncProcess, code: int) -> None:
        """May still blame a limit."""

    def record_end(self, process: AsyncProcess, result: Result) -> None: ...

    def abort(self, error: FumehoodError) -> None: ...


def encode(data: str | bytes) -> bytes:
    if isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise UsageError(f"expected text or bytes, not {type(data).__name__}")


class AsyncOutput(Bound):
    """A command's stdout or stderr, as it arrives. Iterating gives lines of text."""

    def __init__(self, masking: Masking, pause: float, *, keep: bool, on_read: Callable[[], None]) -> None:
        super().__init__()
        self._masking = masking
        self._pause = pause
        self._flushing: asyncio.TimerHandle | None = None
        self._keep = keep
        self._on_read = on_read
        self._data = bytearray()
        self._at = 0
        self._tail = b""
        self._ended = False
        self._arrived = asyncio.Event()

    @property
    def _wants_more(self) -> bool:
        return self._keep or len(self._data) < frames.CHUNK

    def _add(self, data: bytes, *, end: bool = False, flush: bool = False) -> None:
        data = self._masking.feed(data, flush=end or flush)
        if self._flushing:
            self._flushing.cancel()
        if self._masking.is_holding:
            self._flushing = self._loop.call_later(self._pause, lambda: self._add(b"", flush=True))
        self._data += data
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        self._ended = self._ended or end
        self._arrived.set()

    async def _more(self) -> None:
        self._arrived.clear()
        await self._arrived.wait()

    def _take(self, end: int) -> bytes:
        data = bytes(self._data[self._at : end])
        if self._keep:
            self._at = end
        else:
            del self._data[:end]
            self._on_read()
        return data

    @on_loop
    async def read(self) -> bytes:
        """Whatever has arrived, once anything has. Empty at the end."""
        while self._at == len(self._data) and not self._ended:
            await self._more()
        return self._take(len(self._data))

    @on_loop
    async def readline(self) -> str:
        """The next line, with its line break. Empty at the end."""
        while (end := self._data.find(b"\n", self._at)) < 0 and not self._ended and self._wants_more:
            await self._more()
        return self._take(end + 1 if end >= 0 else len(self._data)).decode(errors="replace")

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := await self.readline():
            yield line


class AsyncProcess(Bound):
    def __init__(
        self, guest: Guest, overseer: Overseer, limits: CommandLimits, *, flags: int, keep_output: bool
    ) -> None:
        super().__init__()
        pause = _ECHO_SECONDS if flags & frames.TERMINAL else PAUSE_SECONDS
        self.stdout, self.stderr = (
            AsyncOutput(Masking(overseer.masker), pause, keep=keep_output, on_read=self._pull)
            for _ in range(2)
        )
        self._flags = flags
        self.number = 0  # in the record
        self._guest = guest
        self._overseer = overseer
        self._limits = limits
        self._keep = keep_output
        self._spawned: Spawned | None = None
        self._outputs: list[tuple[Channel, AsyncOutput]] = []
        self._most_output = limits.output or (MOST_KEPT if keep_output else Size(1 << 62))
        self._room = int(self._most_output)
        self._started = time.monotonic()
        self._code: int | None = None
        self._limit: LimitError | None = None
        self._start_errno: int | None = None
        self._killed = False
        self._concluding = False
        self._timer: Timer | asyncio.TimerHandle | None = None
        self._done = asyncio.Event()
        self._outcome: Result | FumehoodError | None = None

    @property
    def exit_code(self) -> int | None:
        """None while it runs."""
        return self._outcome.exit_code if isinstance(self._outcome, Result) else None

    async def _start(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], size: tuple[int, int]
    ) -> None:
        try:
            spawned = await self._guest.spawn(
                argv, self._exited, flags=self._flags, cwd=cwd, env=env, size=size
            )
        except OSError as error:
            return await self._not_started(argv[0], cwd, error)
        return self._take_on(spawned)

    def _take_on(self, spawned: Spawned) -> None:
        self._spawned = spawned
        for channel, output in ((spawned.stdio, self.stdout), (spawned.stderr, self.stderr)):
            if channel:
                self._outputs.append((channel, output))
                channel.on_change = self._pull
        if (timeout := self._limits.timeout) and not math.isinf(timeout):
            limit = LimitError(f"the command passed its time limit of {timeout}", "timeout")
            self._timer = Timer(self._overseer.clock, timeout, lambda: self._stop(limit))
        self._pull()

    async def _not_started(self, program: str, cwd: str, error: OSError) -> None:
        """Reported as a shell would report it."""
        self._start_errno = error.errno
        problem = f"{program}: {'command not found' if error.errno == errno.ENOENT else error.strerror}"
        if error.errno == errno.ENOTDIR and cwd:
            problem = f"{cwd}: no such folder to run in"
        output = self.stdout if self._flags & frames.MERGE else self.stderr
        output._add(f"fumehood: {one_line(problem)}\n".encode())
        await self._conclude(NOT_FOUND if error.errno == errno.ENOENT else CANNOT_EXECUTE)

    def _exited(self, code: int) -> None:
        self._code = code
        if isinstance(self._timer, Timer):
            self._timer.cancel()
        self._pull()

    def _pull(self) -> None:
        if self._concluding or not self._spawned:
            return
        for channel, output in self._outputs:
            if (output._wants_more or self._code is not None) and (data := channel.take()):
                output._add(data[: max(self._room, 0)])
                self._room -= len(data)
                self._overseer.count_output(len(data))
        if self._room < 0:
            message = f"the command passed its output limit of {self._most_output}"
            self._stop(LimitError(f"{message}; raise output under [limits.command]", "output"))
        if self._code is not None and all(channel.ended for channel, _ in self._outputs):
            self._concluding = True
            self._guest.background(self._conclude(self._code))

    async def _conclude(self, code: int) -> None:
        await self._overseer.command_ended(self, code)
        self._finish(code)

    def _finish(self, code: int, failure: FumehoodError | None = None) -> None:
        if self._outcome is not None:
            return
        self._concluding = True
        if self._timer:
            self._timer.cancel()
        for channel, output in self._outputs:
            output._add(channel.take()[: max(self._room, 0)])
            channel.close()
        if self._spawned and self._spawned.side:
            self._spawned.side.close()
        for output in (self.stdout, self.stderr):
            output._add(b"", end=True)
        outputs = [bytes(output._data) if self._keep else b"" for output in (self.stdout, self.stderr)]
        limit = self._limit
        result = Result(
            code if limit is None else TIMED_OUT if limit.limit == "timeout" else KILLED,
            outputs[0],
            outputs[1],
            time.monotonic() - self._started,
            limit.limit if limit else None,
            str(limit or ""),
            self._start_errno,
        )
        self._outcome = failure or result
        self._overseer.record_end(self, result)
        self._done.set()

    def _sandbox_ended(self, error: FumehoodError, *, on_purpose: bool) -> None:
        if isinstance(error, LimitError):
            self._limit = self._limit or error
        expected = on_purpose or isinstance(error, LimitError)
        self._finish(KILLED if self._code is None else self._code, None if expected else error)

    def _stop(self, limit: LimitError | None = None) -> None:
        """End the command and all that it started."""
        if self._killed or self._spawned is None:
            return
        self._killed = True
        self._guest.kill_soon(self._spawned.id)
        if self._outcome is None:
            self._limit = self._limit or limit
            if self._timer:
                self._timer.cancel()
            self._await_end(was_paused=True)

    def _await_end(self, *, was_paused: bool) -> None:
        if was_paused or self._guest.is_detached:
            again = functools.partial(self._await_end, was_paused=self._guest.is_detached)
            self._timer = self._loop.call_later(_KILL_SECONDS, again)
        else:
            self._overseer.abort(SandboxError("a command could not be ended, so the whole sandbox was"))

    @on_loop
    async def wait(self, timeout: float | None = None) -> Result:
        """The result. After `timeout` seconds, raises WaitTimeout and leaves the command running."""
        if self._outcome is None:
            try:
                async with asyncio.timeout(timeout):
                    await self._done.wait()
            except TimeoutError:
                raise WaitTimeout(f"the command is still running after {timeout} s; kill() ends it") from None
        if not isinstance(self._outcome, Result):
            raise self._outcome or AssertionError
        return self._outcome

    @on_loop
    async def kill(self) -> Result:
        """End the command and every process that it started."""
        self._stop()
        return await self.wait()

    @on_loop
    async def signal(self, number: int) -> None:
        """Signal the command's process group."""
        if not isinstance(number, int) or not 0 <= number <= 64:
            raise UsageError(f"{number!r} is not a signal; use one of the signal module's")
        if self._spawned and self._outcome is None:
            await self._guest.signal(self._spawned.id, int(number))

    @on_loop
    async def write(self, data: str | bytes) -> None:
        """Send input. What a command no longer reads is dropped."""
        payload = encode(data)
        if self._spawned and self._outcome is None:
            with contextlib.suppress(OSError):
                await self._spawned.stdio.write(payload)

    @on_loop
    async def close_stdin(self) -> None:
        if self._spawned and not self._spawned.stderr:
            await self.write(b"\x04")  # a terminal has no end of its own, only the key that means it
        elif self._spawned:
            self._spawned.stdio.write_end()

    @on_loop
    async def resize(self, rows: int, columns: int) -> None:
        check_size((rows, columns))
        if self._spawned and self._outcome is None:
            await self._guest.resize(self._spawned.id, rows, columns)


def check_size(size: tuple[int, int]) -> None:
    if len(size) != 2 or not all(isinstance(each, int) and 0 <= each < 65536 for each in size):
        raise UsageError(f"{size!r} is not a terminal's size; give (rows, columns)")


def to_argv(command: str | Sequence[str | os.PathLike[str]], shell: str) -> list[str]:
    try:
        argv = [
            os.fsdecode(os.fsencode(word))
            for word in ([shell, "-c", command] if isinstance(command, str) else command)
        ]
    except TypeError, UnicodeEncodeError:
        raise UsageError("a command is valid text for the shell, or a list of such strings") from None
    if not argv or not argv[0]:
        raise UsageError("the command is empty; name a program")
    return argv
