"""Runs blocking work off the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


async def offload(work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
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
