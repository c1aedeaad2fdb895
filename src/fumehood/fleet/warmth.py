"""A node's warm pools: one for each kind of sandbox that an owner has asked for twice."""

import asyncio
import contextlib
from collections.abc import Callable

from fumehood.errors import FumehoodError
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.pool import AsyncPool

Kind = tuple[str, bytes]  # a tenant, and all else that its sandboxes must have in common
_MOST_KINDS = 4  # for each owner; Ray does not know of the memory that they take


class Warmth:
    def __init__(self) -> None:
        self._pools: dict[Kind, AsyncPool | None] = {}  # the last used comes last
        self._tasks: set[asyncio.Task[None]] = set()

    def _spawn(self, pool: AsyncPool, *, fill: bool) -> None:
        async def work() -> None:
            with contextlib.suppress(FumehoodError):  # a cold start then says what is wrong
                if fill:
                    await pool.start()
                else:
                    pool._out.clear()  # those in use are the registry's
                    await pool.close()

        self._tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._tasks.discard)

    async def take(self, kind: Kind, title: str, make: Callable[[], AsyncPool]) -> AsyncSandbox | None:
        is_known, pool = kind in self._pools, self._pools.pop(kind, None)
        if is_known and not pool:
            self._spawn(pool := make(), fill=True)
        self._pools[kind] = pool
        if len(self._pools) > _MOST_KINDS and (oldest := self._pools.pop(next(iter(self._pools)))):
            self._spawn(oldest, fill=False)
        return await pool.acquire(title=title) if pool and pool.warm else None

    async def drop(self, tenant: str) -> None:
        for kind in [each for each in self._pools if each[0] == tenant]:
            if pool := self._pools.pop(kind):
                self._spawn(pool, fill=False)
        if self._tasks:
            await asyncio.wait(self._tasks)

    def close(self) -> None:
        while self._pools:
            if pool := self._pools.popitem()[1]:
                self._spawn(pool, fill=False)
