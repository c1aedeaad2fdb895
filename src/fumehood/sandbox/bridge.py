"""The one event loop that every sandbox of this process runs on, and the two ways onto it.

It has a thread of its own, so a caller who blocks, or whose own loop does, stalls no gateway and no limit.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import resource
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate

import uvloop

from fumehood.errors import SandboxError

_WORKERS = 64  # they mostly wait on disks; too few would let a big copy hold up the limits' sampling
_MOST_FILES = 1 << 16

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []


def core_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _allow_more_files()
            _loop = uvloop.new_event_loop()
            _loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(_WORKERS, "fumehood"))
            threading.Thread(target=_loop.run_forever, name="fumehood", daemon=True).start()
        return _loop


def _allow_more_files() -> None:
    """The usual 1,024 would be used up by one sandbox's connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))


def _after_fork() -> None:
    global _loop, _lock
    _inherited.append(_loop)  # never freed: that would unregister the parent's sockets from a shared epoll
    _loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


class Bound:
    """An object that lives on the loop of the process that made it."""

    def __init__(self) -> None:
        self._loop = core_loop()

    @property
    def _is_inherited(self) -> bool:
        return self._loop is not _loop

    def _submit[T](self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._is_inherited:
            work.close()
            raise SandboxError("this sandbox belongs to the process that forked this one; start one here")
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def on_loop[B: Bound, **P, T](
    method: Callable[Concatenate[B, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[B, P], Coroutine[Any, Any, T]]:
    """Lets any event loop await a method of a `Bound`."""

    @functools.wraps(method)
    async def hop(self: B, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if asyncio.get_running_loop() is self._loop:
            return await method(self, *args, **kwargs)
        return await asyncio.wrap_future(self._submit(method(self, *args, **kwargs)))

    return hop


class Facade[B: Bound]:
    """The blocking face of a `Bound`."""

    def __init__(self, core: B) -> None:
        self._core = core


def blocking[B: Bound, **P, T](
    method: Callable[Concatenate[B, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Facade[B], P], T]:
    return wrapping(method, lambda result: result)


def wrapping[B: Bound, **P, T, W](
    method: Callable[Concatenate[B, P], Coroutine[Any, Any, T]], wrap: Callable[[T], W]
) -> Callable[Concatenate[Facade[B], P], W]:
    """Like `blocking`, for a method whose result needs a facade too."""

    def call(self: Facade[B], /, *args: P.args, **kwargs: P.kwargs) -> W:
        # By name, because the core may be a stand-in for a server's.
        future = self._core._submit(getattr(self._core, method.__name__)(*args, **kwargs))
        try:
            return wrap(future.result())
        finally:
            future.cancel()  # after Ctrl-C, the work must not go on unseen

    functools.update_wrapper(call, method)
    return call
