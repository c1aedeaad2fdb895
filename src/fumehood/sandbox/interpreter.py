"""The host's side of the stateful Python interpreter."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Mapping

import msgspec

from fumehood.errors import LimitError
from fumehood.isolation.backend import OWN_FILES
from fumehood.policy.sections import CommandLimits
from fumehood.policy.units import Size
from fumehood.sandbox.process import MOST_KEPT, AsyncOutput, AsyncProcess
from fumehood.sandbox.results import PythonError, PythonResult
from fumehood.sandbox.session import Session
from fumehood.wire import frames

# The project's virtualenv if it has one, else the Python on PATH, else the supervisor's.
_START = """for python in .venv/bin/python venv/bin/python python3; do
    command -v "$python" >/dev/null && exec "$python" -u "$0"
done
exec "$@" -u "$0"
"""
_INTERRUPTS = 4  # a second apart; code that ignores them all is killed
_LARGEST_RESULT = 128 << 20
_LONGEST_RECORDED = 64 << 10
OnOutput = Callable[[str, str], object]  # is given "stdout" or "stderr", and whole lines as they come


class Interpreter:
    def __init__(self, session: Session, cwd: str = "") -> None:
        self._session = session
        self.cwd = cwd
        self._process: AsyncProcess | None = None
        self.turn = asyncio.Lock()
        self._is_forked = False

    @classmethod
    def named(cls, session: Session, name: str, cwd: str = "") -> Interpreter:
        """The sandbox's one of that name, which a memory snapshot keeps."""
        return session.interpreters.setdefault(name, cls(session, cwd))

    @property
    def command(self) -> int:
        """Its id inside, or 0 while it does not run."""
        process = self._process
        return process._spawned.id if process and process._spawned and process._code is None else 0

    def adopt(self, command: int) -> None:
        self._process = self._session.adopt(
            command, _lasting(self._session.policy.limits.command), frames.SIDE
        )
        self._is_forked = True

    async def run(
        self,
        code: str,
        limits: CommandLimits,
        env: Mapping[str, str] = {},
        on_output: OnOutput = lambda *_: None,
    ) -> PythonResult:
        """`env` holds for this cell alone."""
        env = self._session.boundary.checked(env) if env else {}
        await self.turn.acquire()
        cell = asyncio.create_task(self._cell(code, limits, env, on_output))
        cell.add_done_callback(lambda _: self.turn.release())
        timeout = None if limits.timeout == float("inf") else limits.timeout
        finished = False
        try:
            with contextlib.suppress(TimeoutError):
                async with self._session.clock.timeout(timeout):
                    finished = bool(await asyncio.wait([cell]))
        except asyncio.CancelledError:
            self._session.guest.background(self._insist(cell))
            raise
        if not finished:
            await self._insist(cell)
        return msgspec.structs.replace(await cell, timed_out=not finished)

    async def interrupt(self) -> None:
        if self._process and self.turn.locked():
            await self._process.signal(signal.SIGINT)

    async def end(self) -> None:
        if self._process:
            await self._process.kill()

    async def _insist(self, cell: asyncio.Task[PythonResult]) -> None:
        for _ in range(_INTERRUPTS):
            await self.interrupt()
            if (await asyncio.wait([cell], timeout=1))[0]:
                return
        if self._process:
            self._process._stop()

    async def _started(self, limits: CommandLimits) -> AsyncProcess:
        if self._process is None or self._process._outcome is not None:
            kernel = f"{OWN_FILES}/fumehood/guest/kernel.py"
            argv = ["/bin/sh", "-c", _START, kernel, *self._session.machine.python]
            self._process = await self._session.spawn(
                argv, _lasting(limits), flags=frames.SIDE, cwd=self.cwd, keep_output=False
            )
        return self._process

    async def _cell(
        self, code: str, limits: CommandLimits, env: Mapping[str, str], on_output: OnOutput
    ) -> PythonResult:
        session = self._session
        process, marker = await self._started(limits), f"{os.urandom(16).hex()}\n"
        session.recorder.commit("python.start", code=session.masker.text(code)[:_LONGEST_RECORDED])
        output = functools.partial(_output, process, marker.encode(), limits.output or MOST_KEPT)
        request = {"code": code, "marker": marker, "env": env, "forked": self._is_forked}
        self._is_forked = False
        reply, stdout, stderr = await asyncio.gather(
            _exchange(process, msgspec.json.encode(request) + b"\n"),
            output(process.stdout, functools.partial(on_output, "stdout")),
            output(process.stderr, functools.partial(on_output, "stderr")),
        )
        result = reply or await _lost(process)
        if session.masker:
            texts = msgspec.to_builtins(msgspec.structs.replace(result, images=[]))
            result = msgspec.structs.replace(
                msgspec.convert(session.masker.value(texts), PythonResult), images=result.images
            )
        session.recorder.note("python.end", error=result.error and result.error.name[:200])
        return msgspec.structs.replace(result, stdout=stdout, stderr=stderr)


def _lasting(limits: CommandLimits) -> CommandLimits:
    """Time and output are limited for each cell, not for the interpreter's life."""
    return msgspec.structs.replace(limits, timeout=None, output=None)


async def _exchange(process: AsyncProcess, request: bytes) -> PythonResult | None:
    side = process._spawned and process._spawned.side
    reply = bytearray()
    if side:
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            await side.write(request)
            while not reply.endswith(b"\n") and len(reply) < _LARGEST_RESULT and (data := await side.read()):
                reply += data
            return msgspec.json.decode(reply, type=PythonResult)
    if reply:  # otherwise it is ending by itself, and its own exit code says more
        process._stop()
    return None


async def _output(
    process: AsyncProcess, marker: bytes, most: Size, stream: AsyncOutput, tell: Callable[[str], object]
) -> str:
    data, told = bytearray(), 0
    while chunk := await stream.read():
        if len(data) > most:
            process._stop(LimitError(f"the cell passed its output limit of {most}", "output"))
            continue
        data += chunk
        if (at := data.find(marker, max(len(data) - len(chunk) - len(marker), 0))) >= 0:
            del data[at : at + len(marker)]
            break
        # The marker ends a line, so no part of it is in a whole line that comes before.
        if end := data.rfind(b"\n", len(data) - len(chunk), most) + 1:
            tell(data[told:end].decode(errors="replace"))
            told = end
    if rest := data[told:most]:
        tell(rest.decode(errors="replace"))
    return data[:most].decode(errors="replace")


async def _lost(process: AsyncProcess) -> PythonResult:
    ended = await process.wait()
    cause = ended.message or f"it ended with exit code {ended.exit_code}"
    message = f"the interpreter has gone, and its variables with it: {cause}. The next call starts a new one"
    return PythonResult(error=PythonError("InterpreterLost", message, f"InterpreterLost: {message}\n"))
