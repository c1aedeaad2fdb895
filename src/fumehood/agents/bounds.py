"""Runs a loop's work where its sandbox lives, for no longer than its time or its sandbox lasts."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fumehood.errors import LimitError, UsageError
from fumehood.policy.units import Duration
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import on_loop

USUAL_SECONDS = 300


def seconds_of(timeout: float | str | None) -> Duration:
    try:
        return Duration.parse(USUAL_SECONDS if timeout is None else timeout)
    except ValueError as error:
        raise UsageError(f"timeout: {error}") from None


@on_loop
async def bounded(box: AsyncSandbox, /, seconds: Duration, work: Coroutine[Any, Any, Any]) -> Any:
    """On the sandbox's clock, which stands still while an approval waits. `fumehood stop` ends a model call too."""
    session = box._session
    doing, dead = asyncio.create_task(work), asyncio.create_task(session.dead.wait())
    try:
        async with session.clock.timeout(None if seconds == float("inf") else seconds):
            await asyncio.wait([doing, dead], return_when=asyncio.FIRST_COMPLETED)
        if not doing.done() or doing.cancelled() or doing.exception():
            session.check()
        return doing.result()
    except TimeoutError:
        if doing.done():
            raise
        raise LimitError(
            f"the run passed its time limit of {seconds}; to raise it, use --timeout", "timeout"
        ) from None
    finally:
        doing.cancel()
        dead.cancel()
        await asyncio.wait([doing])
