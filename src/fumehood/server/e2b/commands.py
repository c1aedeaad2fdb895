"""The service process.Process: commands and terminals."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec

from fumehood.errors import FumehoodError
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.process import AsyncOutput, AsyncProcess
from fumehood.server.e2b import place
from fumehood.server.e2b.wire import Events, Json, Message, Refusal, awaited

# Above every real process id, so that `kill PID` inside cannot strike some other process.
_FIRST_PID = 1 << 22
_WAITING = 8  # pieces of output for one listener; past that the command waits
_Side = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Size(Message):
    rows: _Side = 0
    cols: _Side = 0


class Terminal(Message):
    size: Size = msgspec.field(default_factory=Size)


class Config(Message, omit_defaults=True):
    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Start(Message):
    process: Config
    pty: Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message):
    pid: int = 0
    tag: str | None = None


class Input(Message):
    stdin: bytes = b""
    pty: bytes = b""


class About(Message):
    """Any call about a command that has started."""

    process: Selector = msgspec.field(default_factory=Selector)
    input: Input = msgspec.field(default_factory=Input)
    pty: Terminal | None = None
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 9, 15] | None = None


class Piece(Message):
    start: About | None = None
    data: About | None = None


class _Command:
    """Its output goes to whoever listens at the time, and otherwise nowhere."""

    def __init__(self, process: AsyncProcess, start: Start) -> None:
        self.process, self.start = process, start
        self.pid = _FIRST_PID + process.number
        self._listeners: list[asyncio.Queue[Json | FumehoodError]] = []
        self.pumping = asyncio.create_task(self._pump())

    async def _tell(self, event: Json | FumehoodError) -> None:
        for queue in list(self._listeners):
            if queue in self._listeners:
                await queue.put(event)

    async def _copy(self, output: AsyncOutput, name: str) -> None:
        while data := await output.read():
            await self._tell({"data": {name: data}})

    async def _pump(self) -> None:
        process = self.process
        await asyncio.gather(
            self._copy(process.stdout, "pty" if self.start.pty else "stdout"),
            self._copy(process.stderr, "stderr"),
        )
        try:
            result = await process.wait()
        except FumehoodError as error:
            return await self._tell(error)
        if result.timed_out:
            return await self._tell(Refusal(504, result.message))
        status = result.message or f"exit status {result.exit_code}"
        end = {"exitCode": result.exit_code, "exited": True, "status": status}
        return await self._tell({"end": end | ({"error": status} if result.exit_code else {})})

    async def events(self) -> Events:
        self._listeners.append(queue := asyncio.Queue[Json | FumehoodError](_WAITING))
        try:
            event: Json | FumehoodError = {"start": {"pid": self.pid}}
            while not isinstance(event, FumehoodError):
                yield {"event": event}
                if "end" in event:
                    return
                if self.pumping.done() and queue.empty():
                    raise Refusal(404, f"the command {self.pid} has ended")
                event = await awaited(queue, {"keepalive": {}})
            raise event
        finally:
            self._listeners.remove(queue)
            while not queue.empty():  # which frees a pump that waits for room
                queue.get_nowait()


class Commands:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._running: dict[int, _Command] = {}

    def _find(self, about: About) -> _Command:
        wanted = about.process
        for command in self._running.values():
            if command.pid == wanted.pid or (wanted.tag and wanted.tag == command.start.tag):
                return command
        raise Refusal(404, f"no command is running as {(wanted.tag or str(wanted.pid))[:80]}")

    async def start(self, start: Start, timeout: float | None) -> Events:
        config = start.process
        folder = place.inside(config.cwd or "")
        process = await self._box.spawn(
            [config.cmd, *config.args],
            env={"PWD": folder} | config.envs,
            cwd=folder,
            timeout=self._box.policy.limits.command.timeout_within(timeout),
            stdin=start.stdin,
            pty=(start.pty.size.rows or 24, start.pty.size.cols or 80) if start.pty else False,
            keep_output=False,
        )
        command = _Command(process, start)
        self._running[command.pid] = command
        command.pumping.add_done_callback(lambda _: self._running.pop(command.pid))
        async with contextlib.aclosing(self._listen(command)) as events:
            async for event in events:
                yield event

    async def connect(self, about: About) -> Events:
        async with contextlib.aclosing(self._listen(self._find(about))) as events:
            async for event in events:
                yield event

    async def _listen(self, command: _Command) -> Events:
        async with contextlib.aclosing(command.events()) as events:
            async for event in events:
                if "end" in event["event"]:
                    self._box._session.check()  # a command that died with its sandbox did not just fail
                yield event

    async def listed(self, _: Message) -> Json:
        return {
            "processes": [
                {"pid": each.pid, "config": each.start.process, "tag": each.start.tag}
                for each in self._running.values()
                if each.process.exit_code is None
            ]
        }

    async def resize(self, about: About) -> Json:
        command = self._find(about)
        if about.pty and command.start.pty:
            await command.process.resize(about.pty.size.rows, about.pty.size.cols)
        return {}

    async def send_input(self, about: About) -> Json:
        await _give(self._find(about), about.input)
        return {}

    async def stream_input(self, pieces: AsyncIterator[Piece]) -> None:
        command = None
        async for piece in pieces:
            command = self._find(piece.start) if piece.start else command
            if command is None:
                raise Refusal(400, "the first message must name a command")
            if piece.data:
                await _give(command, piece.data.input)

    async def close_stdin(self, about: About) -> Json:
        await self._find(about).process.close_stdin()
        return {}

    async def send_signal(self, about: About) -> Json:
        process = self._find(about).process
        if about.signal is None:
            raise Refusal(400, "name a signal: SIGNAL_SIGTERM or SIGNAL_SIGKILL")
        await (process.kill() if about.signal in ("SIGNAL_SIGKILL", 9) else process.signal(signal.SIGTERM))
        return {}


async def _give(command: _Command, given: Input) -> None:
    if not (command.start.stdin or command.start.pty):
        raise Refusal(400, "this command takes no input; start it with stdin=True")
    await command.process.write(given.stdin or given.pty)
