"""The shell, in the foreground and the background, and Python."""

import asyncio
import contextlib
from typing import Annotated

import msgspec

from fumehood.errors import FumehoodError, UsageError, WaitTimeout
from fumehood.policy.base import Port
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.process import AsyncProcess
from fumehood.text import count
from fumehood.workflows.toolkit.definition import Toolbox, report, tool
from fumehood.workflows.toolkit.output import CAP, Reply, joined, labelled, uncoloured, with_images

_LONGEST = 24 * 3600
Seconds = Annotated[float, msgspec.Meta(gt=0, le=_LONGEST)]
_HEAD, _TAIL = CAP // 4, CAP * 3 // 4 - 100  # in bytes, with room for the note between them
_GLANCE = 0.5  # seconds: enough for a mistyped background command to fail
_MOST_BACKGROUND = 64


class Running(Bound):
    """A command whose output is always drained. Of what has not been told, only the two ends are kept."""

    def __init__(self, process: AsyncProcess) -> None:
        super().__init__()
        self.process = process
        self._untold = bytearray()
        self._cut = 0
        self._draining = self._submit(self._drain())

    async def _drain(self) -> None:
        while chunk := await self.process.stdout.read():
            self._untold += chunk
            if (extra := len(self._untold) - _HEAD - _TAIL) > 0:
                del self._untold[_HEAD : _HEAD + extra]
                self._cut += extra

    @on_loop
    async def _latest_line(self) -> str:
        return uncoloured(self._untold[-300:].decode(errors="replace")).strip().rpartition("\n")[2]

    async def wait(self, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.process.exit_code is None:
                    with contextlib.suppress(WaitTimeout):
                        await self.process.wait(1)
                    report(await self._latest_line())

    @on_loop
    async def news(self, running: str = "") -> str:
        """How it stands, and its output since the last time."""
        status = running
        if self.process.exit_code is not None:
            await asyncio.shield(asyncio.wrap_future(self._draining))
            result = await self.process.wait()
            status = f"Exit code {result.exit_code}" + f": {result.message}" * bool(result.message) + "."
            status += " Give a longer timeout, or use background." * result.timed_out
        gap = f"\n[… {count(self._cut, 'byte')} cut …]\n".encode() * bool(self._cut)
        output = (self._untold[:_HEAD] + gap + self._untold[_HEAD:]).decode(errors="replace")
        self._untold, self._cut = bytearray(), 0
        if not output:
            return f"{status} No output."
        advice = "To see all of it, send it to a file and search that." * bool(gap)
        return joined(status, labelled(uncoloured(output), "the command"), advice)


def _background(_: Toolbox) -> list[Running]:
    return []


@tool()
async def run_command(
    toolbox: Toolbox,
    command: str,
    timeout: Seconds = 120,
    background: bool = False,
    port: Port | None = None,
) -> Reply:
    """Run a shell command in the sandbox, from the project's folder. timeout is in seconds. For a server set
    background, and port to wait until it listens."""
    if background or port:
        return await _start(toolbox, command, port, timeout)
    seconds = toolbox.box.policy.limits.command.timeout_within(timeout)
    process = await toolbox.box.spawn(
        command, timeout=seconds, stdin=False, merge_stderr=True, keep_output=False
    )
    running = Running(process)
    try:
        await running.wait(None)
    except asyncio.CancelledError:
        with contextlib.suppress(FumehoodError):
            await process.kill()
        raise
    return Reply(await running.news())


async def _start(toolbox: Toolbox, command: str, port: int | None, timeout: float) -> Reply:
    started = toolbox.kept(_background)
    if sum(each.process.exit_code is None for each in started) >= _MOST_BACKGROUND:
        raise UsageError(f"{_MOST_BACKGROUND} commands run in the background; stop one with check_command")
    started.append(running := Running(await toolbox.box.spawn(command, merge_stderr=True, keep_output=False)))
    status = f"Running in the background, with id {len(started)}."
    try:
        if port:
            listens = await _listens(toolbox, running, port, timeout)
            status += f" Port {port} is open." if listens else f" Nothing listens on port {port} yet."
        else:
            await running.wait(_GLANCE)
    except asyncio.CancelledError:  # nobody has learnt its id
        with contextlib.suppress(FumehoodError):
            await running.process.kill()
        raise
    return Reply(await running.news(status))


async def _listens(toolbox: Toolbox, running: Running, port: int, timeout: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while running.process.exit_code is None:
                with contextlib.suppress(WaitTimeout):
                    await toolbox.box.wait_for_port(port, _GLANCE)
                    return True
    return False


@tool()
async def check_command(
    toolbox: Toolbox,
    id: int,
    wait: Annotated[float, msgspec.Meta(ge=0, le=_LONGEST)] = 0,
    input: str = "",
    stop: bool = False,
) -> Reply:
    """Get a background command's new output. Can first send it input, wait some seconds for its end, or stop it."""
    started = toolbox.kept(_background)
    if not 1 <= id <= len(started):
        live = [str(at) for at, each in enumerate(started, 1) if each.process.exit_code is None]
        raise UsageError(f"no background command has id {id}; running now: {', '.join(live) or 'none'}")
    running = started[id - 1]
    if input:
        await running.process.write(input)
    await running.wait(wait or _GLANCE * bool(input))
    if stop:
        await running.process.kill()
    return Reply(await running.news("Still running."))


@tool()
async def run_python(toolbox: Toolbox, code: str, timeout: Seconds = 120) -> Reply:
    """Run Python in the sandbox. Variables last between calls. Gives the output, the last value and any plots."""
    seconds = toolbox.box.policy.limits.command.timeout_within(timeout)
    result = await toolbox.box.python(code, timeout=seconds)
    parts = (result.stdout, result.stderr, result.text, result.error and result.error.traceback)
    output = joined(*(each.removesuffix("\n") for each in parts if each))
    status = "It raised an exception." if result.error else "" if output else "Done. No output."
    if result.timed_out:
        status = f"Interrupted after {seconds:g} s. Give a longer timeout, or do less at once."
    return with_images(joined(status, output and labelled(uncoloured(output), "Python")), result.images)
