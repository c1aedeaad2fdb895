"""AsyncPool: sandboxes that have started before they are asked for. Each is used once."""

import asyncio
import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Coroutine, Generator, Mapping, Sequence
from typing import Any, Self, Unpack

from fumehood.errors import FumehoodError, PoolFullError, SandboxError, UsageError
from fumehood.isolation.backend import Backend
from fumehood.policy.model import Policy
from fumehood.policy.units import Wait
from fumehood.record.tenants import check_name
from fumehood.sandbox import options
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options
from fumehood.saved.snapshots import Snapshot
from fumehood.threads import offload

Contents = Mapping[str, str | bytes | os.PathLike[str]]  # a path object is one of the host's files
_REFILL_SECONDS = 0.02  # so that a start does not compete with the first command of the one just handed out
_MOST_STARTING = max(len(os.sched_getaffinity(0)), 2)
_ONE_SANDBOX_ONLY = ("named_workspace", "publish")


class PoolOptions(Options, total=False):
    size: int
    limit: int | None
    queue: int
    browser: bool
    preload: Sequence[str]
    backend: Backend | None


class Acquiring:
    """A sandbox to await, or to use in `async with`."""

    def __init__(self, work: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._work.__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._box = await self._work
        return self._box

    async def __aexit__(self, *_: object) -> None:
        await self._box.close()


class AsyncPool(Bound):
    """Keeps `size` sandboxes warm, and has at most `limit` in use: by default `size` as well.

    `browser` warms Chromium too, and `preload` names modules for the interpreter to import.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        size: int = 4,
        limit: int | None = None,
        queue: int = 1000,
        browser: bool = False,
        preload: Sequence[str] = (),
        backend: Backend | None = None,
        **flags: Unpack[Options],
    ) -> None:
        super().__init__()
        self.size, self.limit, self._queue = size, size if limit is None else limit, queue
        if (
            not all(isinstance(each, int) for each in (size, self.limit, queue))
            or min(size, self.limit, queue + 1) < 1
        ):
            raise UsageError("size and limit are whole numbers from 1, and queue from 0")
        self._preload = [preload] if isinstance(preload, str) else list(preload)
        if not all(
            isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in self._preload
        ):
            raise UsageError('preload takes the names of modules, such as "matplotlib.pyplot"')
        if named := [name for name in _ONE_SANDBOX_ONLY if flags.get(name)]:
            raise UsageError(f"{named[0]} is for one sandbox at a time, so a pool does not take it")
        self.policy = options.settings(policy, flags).policy
        self._make = functools.partial(AsyncSandbox, policy, workspace, backend=backend, **flags)
        self._browser = browser
        self._warm: deque[AsyncSandbox] = deque()
        self._out: set[AsyncSandbox] = set()
        self._waiting: deque[asyncio.Future[AsyncSandbox]] = deque()
        self._starting: set[asyncio.Task[None]] = set()
        self._ending: set[asyncio.Task[None]] = set()
        self._home_loop: asyncio.AbstractEventLoop | None = None
        self._failure: FumehoodError | None = None
        self._closed = False

    @property
    def warm(self) -> int:
        return len(self._warm)

    @property
    def in_use(self) -> int:
        return len(self._out)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def start(self) -> None:
        """Returns once the pool is full. A sandbox that cannot start raises here."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._home_loop = loop
        await self._fill()

    @on_loop
    async def _fill(self) -> None:
        try:
            self._tend()
            while self._starting:
                await asyncio.wait(self._starting)
            if self._failure:
                raise self._failure
        except BaseException:
            await self._close()
            raise

    def _tend(self) -> None:
        """Serve those who wait, oldest first, and start what is then missing."""
        while self._waiting and self._warm and len(self._out) < self.limit:
            if not (waiter := self._waiting.popleft()).done():
                self._out.add(box := self._warm.popleft())
                waiter.set_result(box)
        wanted = self.size + min(len(self._waiting), self.limit - len(self._out)) - len(self._warm)
        while not (self._closed or self._failure) and len(self._starting) < min(wanted, _MOST_STARTING):
            self._starting.add(task := asyncio.create_task(self._warm_one()))
            task.add_done_callback(self._started)

    def _started(self, task: asyncio.Task[None]) -> None:
        self._starting.discard(task)
        if not task.cancelled() and (error := task.exception()):
            # Nothing more is started until somebody asks again, or a broken host would be tried without end.
            self._failure = (
                error if isinstance(error, FumehoodError) else SandboxError(f"a start failed: {error!r}")
            )
        if self._failure and not (self._starting or self._warm):
            self._turn_away(self._failure)
        self._tend()

    def _turn_away(self, error: FumehoodError) -> None:
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_exception(error)

    async def _warm_one(self) -> None:
        box = self._make()
        box._session.is_warm, box._session.home_loop = True, self._home_loop
        try:
            await box._start_once()
            await asyncio.gather(self._import(box), *[box.browser._warm()] if self._browser else [])
            box._session.check()
        except BaseException:
            await box._close()
            raise
        self._warm.append(box)
        box._session.guest.at_end(lambda: self._ended(box))

    async def _import(self, box: AsyncSandbox) -> None:
        code = f"[*map(__import__, {self._preload})] and None"
        if self._preload and (error := (await box.python(code)).error):
            raise SandboxError(
                f"preload failed: {error.name}: {error.message}; install it inside, as by a template"
            )

    def _ended(self, box: AsyncSandbox) -> None:
        self._out.discard(box)
        if box in self._warm:  # by `stop --all`, or a fault; it is replaced once one is asked for
            self._warm.remove(box)
        else:
            self._loop.call_soon(self._tend)
        self._ending.add(task := asyncio.create_task(self._wound_up(box)))
        task.add_done_callback(self._ending.discard)

    async def _wound_up(self, box: AsyncSandbox) -> None:
        with contextlib.suppress(FumehoodError):  # whoever closes it is told
            await box._session.close()

    async def _next(self) -> AsyncSandbox:
        if self._warm and len(self._out) < self.limit and not self._waiting:
            self._out.add(box := self._warm.popleft())
            self._loop.call_later(_REFILL_SECONDS, self._tend)
            return box
        if len(self._waiting) >= self._queue and len(self._out) >= self.limit:
            raise PoolFullError(
                f"all {self.limit} sandboxes are in use and {self._queue} callers wait; try again later"
            )
        waiter: asyncio.Future[AsyncSandbox] = self._loop.create_future()
        self._waiting.append(waiter)
        self._tend()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                self._out.discard(box := waiter.result())
                self._warm.extendleft([box] * box.is_open)
                self._tend()
            raise

    async def _fresh(self) -> AsyncSandbox:
        """One over a project that has changed since it started is no use."""
        while True:
            box = await self._next()
            survey = box._session.workspace.survey
            try:
                if box.is_open and (not survey or await offload(survey.is_current)):
                    return box
            except BaseException:
                box._session.stop("it was not needed", revoke=False)
                raise
            for stale in (box, *self._warm):
                stale._session.stop("the project has changed", revoke=False)

    def acquire(
        self,
        *,
        files: Contents | None = None,
        snapshot: Snapshot | str | None = None,
        tenant: str | None = None,
        title: str | None = None,
        timeout: float | str | None = 30,
    ) -> Acquiring:
        """A sandbox with these `files`, and this `snapshot` of a folder, in its workspace. Close it when done.

        If none is free within `timeout` seconds, raises PoolFullError.
        """
        return Acquiring(
            self._acquire(files=files, snapshot=snapshot, tenant=tenant, title=title, timeout=timeout)
        )

    @on_loop
    async def _acquire(
        self,
        *,
        files: Contents | None = None,
        snapshot: Snapshot | str | None = None,
        tenant: str | None = None,
        title: str | None = None,
        timeout: float | str | None = 30,
    ) -> AsyncSandbox:
        if self._closed:
            raise SandboxError("the pool is closed; start a new one")
        if not isinstance(files := files or {}, Mapping):
            raise UsageError('files maps paths inside to their content, as in {"data.csv": b"..."}')
        tenant = tenant if tenant is None else check_name(tenant, "tenant")
        try:
            seconds = Wait.parse("none" if timeout is None else timeout)
        except ValueError as error:
            raise UsageError(f"timeout: {error}") from None
        self._failure = None
        try:
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                box = await self._fresh()
        except PoolFullError:
            raise
        except TimeoutError:
            raise PoolFullError(
                f"no sandbox became free within {float(seconds):g} s: {self.in_use} of {self.limit} are in use, and "
                f"{self.waiting} more callers wait; try again later, or raise the pool's limit"
            ) from None
        try:
            box._session.wake(tenant, title, holds_files=bool(files))
            if snapshot:
                await box.mount(snapshot)
            for path, content in files.items():
                await (
                    box.files.upload(content, path)
                    if isinstance(content, os.PathLike)
                    else box.files.write(path, content)
                )
        except BaseException:
            await box._close()
            raise
        return box

    async def close(self) -> None:
        """End every sandbox, also those in use. Safe to repeat."""
        if not self._is_inherited:
            await self._close()

    @on_loop
    async def _close(self) -> None:
        self._closed = True
        self._turn_away(SandboxError("the pool was closed"))
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*self._starting, return_exceptions=True)
        await asyncio.gather(*(box._close() for box in (*self._warm, *self._out)))
        await asyncio.gather(*self._ending)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
