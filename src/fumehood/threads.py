"""Runs blocking work off the event loop."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable
from typing import Any


async def offload[**P, T](work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """A thread cannot be stopped, so a cancelled caller waits for it: clean-up must not race with it."""
    call = functools.partial(work, *args, **kwargs)
    try:
        done = asyncio.get_running_loop().run_in_executor(None, call)
    except RuntimeError:  # Python is exiting and starts no more work, but open sandboxes must still close
        return call()
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        while not done.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        done.exception()
        raise


def call_back(
    function: Callable[..., Any], home: asyncio.AbstractEventLoop | None, /, *args: Any, **kwargs: Any
) -> asyncio.Future[Any]:
    """Run the owner's own code, which may block for hours, where it cannot hold up our loop or Python's exit.

    A coroutine runs on `home`, the loop that its owner started the sandbox from, if there is one.
    """
    done: concurrent.futures.Future[Any] = concurrent.futures.Future()

    async def awaited(work: Awaitable[Any]) -> Any:
        return await work

    def run() -> None:
        try:
            result = function(*args, **kwargs)
            if isinstance(result, Awaitable):
                work = awaited(result)
                result = asyncio.run_coroutine_threadsafe(work, home).result() if home else asyncio.run(work)
            done.set_result(result)
        except BaseException as error:  # noqa: BLE001 - it is the caller's to judge
            done.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    done.set_running_or_notify_cancel()
    threading.Thread(target=run, name="fumehood-callback", daemon=True).start()
    return asyncio.wrap_future(done)
