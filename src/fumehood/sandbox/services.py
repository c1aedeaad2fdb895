"""Starts a template's services, each once the one before it is ready."""

import asyncio
from typing import TYPE_CHECKING

from fumehood.errors import SandboxError
from fumehood.policy.model import convert
from fumehood.policy.sections import CommandLimits, TemplateService
from fumehood.sandbox import ports
from fumehood.sandbox.process import AsyncProcess
from fumehood.text import harmless, one_line
from fumehood.wire import frames

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session

_LONGEST_PAUSE = 0.5
_LINES_SHOWN = 15


def last_words(process: AsyncProcess) -> str:
    lines = process.stdout._tail.decode(errors="replace").splitlines()[-_LINES_SHOWN:]
    return "".join(f"\n  | {harmless(line)}" for line in lines)


async def launch(session: Session, command: str) -> AsyncProcess:
    """Of its output only the end is kept, so it may run and talk for as long as it likes."""
    argv = [session.machine.shell, "-c", command]
    process = await session.spawn(argv, CommandLimits(), flags=frames.MERGE, keep_output=False)

    async def drain() -> None:
        while await process.stdout.read():
            pass

    session.guest.background(drain())
    return process


async def _ready(session: Session, service: TemplateService) -> None:
    if service.port:
        await ports.wait_for_port(session, service.port, float("inf"))
    pause = 0.01
    while service.ready and (await (await launch(session, service.ready)).wait()).exit_code:
        await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))


async def _failed(process: AsyncProcess) -> None:
    if not (await process.wait()).exit_code:  # it has left a daemon behind
        await asyncio.Future()


async def start(session: Session, name: str, written: object) -> None:
    service = convert(written, TemplateService, f"the service {name}")
    process = await launch(session, service.command)
    ready, failed = asyncio.create_task(_ready(session, service)), asyncio.create_task(_failed(process))
    try:
        done, _ = await asyncio.wait(
            [ready, failed], timeout=min(service.timeout, 1e9), return_when="FIRST_COMPLETED"
        )
    finally:
        for task in (ready, failed):
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
    session.check()
    if ready in done:
        ready.result()
        return session.recorder.note("service.ready", service=name)
    problem = (
        f"ended with exit code {process.exit_code}" if done else f"was not ready after {service.timeout}"
    )
    raise SandboxError(f"the template's service {one_line(name)} {problem}{last_words(process)}")
