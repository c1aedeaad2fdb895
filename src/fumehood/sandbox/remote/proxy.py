"""Makes a class of the SDK into its stand-in for a sandbox on a server."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from fumehood.errors import FumehoodError, SandboxError, UsageError
from fumehood.gateway.job import Job
from fumehood.policy.model import Policy
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.remote.calls import CALLS, Call
from fumehood.sandbox.remote.connection import Connection
from fumehood.sandbox.remote.problems import error_of
from fumehood.sandbox.remote.wire import State

_BY_NAME = {(call.kind, call.name): call for call in CALLS}


class Line:
    """What one sandbox's stand-ins share. It takes a `Session`'s place for the methods that they inherit."""

    def __init__(self, connection: Connection, policy: Policy) -> None:
        self.connection = connection
        self.policy = policy
        self.job = Job()
        self.masker = self.job.masker  # empty: the server has masked its secrets
        self.id = ""
        self.home_loop: asyncio.AbstractEventLoop | None = None  # where the owner's coroutines run
        self.error: FumehoodError | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def check_started(self) -> None:
        if not self.id:
            raise self.error or SandboxError(
                "the sandbox has not started; use `async with`, or `await box.start()`"
            )

    def check(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)
        self.check_started()

    def background[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task


class Proxy(Bound):
    def __init__(self, line: Line, place: str) -> None:
        Bound.__init__(self)
        self._line = line
        self._place = place

    @property
    def _address(self) -> str:
        self._line.check_started()
        return f"/sandboxes/{self._line.id}{self._place}"

    def _note(self, state: State) -> None:
        self._line.job.state.private.update(state.private)
        self._line.job.state.nearby.update(state.nearby)
        if state.ended:
            self._line.error = self._line.error or error_of(state.ended)

    async def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        call, line = (
            next(filter(None, (_BY_NAME.get((kind, name)) for kind in type(self).__mro__))),
            self._line,
        )
        try:
            reply = await line.connection.ask(
                "POST", f"{self._address}/{name}", call.pack(args, kwargs), call.reply
            )
        except FumehoodError as error:
            if state := error.__dict__.get("_state"):
                self._note(state)
            elif line.error:  # the server has forgotten it, or has gone
                line.check()
            raise
        self._note(reply.state)
        return reply.result


def _forwarded(call: Call) -> Callable[..., Any]:
    @functools.wraps(call.method)
    async def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return await self._call(call.name, *args, **kwargs)

    return on_loop(method)


def _refused(name: str) -> Callable[..., Any]:
    async def method(*_: Any, **__: Any) -> None:
        raise UsageError(f"{name}() does not work on a server's sandbox; use a local one")

    return method


def stands_in[P: Proxy](*inherited: str) -> Callable[[type[P]], type[P]]:
    """A public method that the class neither has nor names is forwarded if it is in the table, or refused."""

    def complete(proxy: type[P]) -> type[P]:
        local = proxy.__bases__[-1]
        for name, method in vars(local).items():
            is_public = inspect.iscoroutinefunction(method) and not name.startswith("_")
            if is_public and name not in (*vars(proxy), *inherited):
                call = _BY_NAME.get((local, name))
                setattr(proxy, name, _forwarded(call) if call else _refused(name))
        return proxy

    return complete
