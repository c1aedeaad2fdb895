"""The sandboxes of a run or a suite. Each is used for one plan, with a job of its own, and then destroyed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fumehood.agents.plan import Plan
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.pool import AsyncPool


def _flags(plan: Plan, flags: dict[str, Any]) -> dict[str, Any]:
    secrets = {**flags.get("secrets", {}), **plan.secrets}
    return flags | {"secrets": secrets, "profile": plan.profile or flags.get("profile")}


def _title(plan: Plan, flags: dict[str, Any]) -> str:
    return flags.get("title") or (f"testmd {plan.test}" if plan.test else f"run {plan.title}")


def flags_for(plan: Plan, flags: dict[str, Any]) -> dict[str, Any]:
    return _flags(plan, flags | {"title": _title(plan, flags)})


def alone(plan: Plan, flags: dict[str, Any]) -> AsyncSandbox:
    return AsyncSandbox(plan.policy, **flags_for(plan, flags))


def kind_of(plan: Plan) -> str:
    """Plans of one kind have the same authority, so they can share a pool."""
    return repr((plan.policy, plan.secrets, plan.profile, plan.needs_browser))


class Supply:
    """Warm sandboxes for plans of one kind. It starts with the first, and never warms more than are left."""

    def __init__(self, plans: Iterable[Plan], flags: dict[str, Any], at_once: int) -> None:
        self._unstarted = self._unfinished = len(list(plans))
        self._flags = flags
        self._size = min(at_once, self._unstarted)
        self._pool: AsyncPool | None = None
        self._starting = asyncio.Lock()

    async def _acquire(self, plan: Plan) -> AsyncSandbox:
        async with self._starting:
            if self._pool is None:
                warms = plan.needs_browser and not self._flags.get("cdp_endpoint")
                pool = AsyncPool(plan.policy, size=self._size, browser=warms, **_flags(plan, self._flags))
                await pool.start()
                self._pool = pool
        self._unstarted -= 1
        self._pool.size = min(self._size, self._unstarted)
        return await self._pool.acquire(title=_title(plan, self._flags), timeout=None)

    @contextlib.asynccontextmanager
    async def box(self, plan: Plan) -> AsyncIterator[AsyncSandbox]:
        try:
            is_only = self._pool is None and self._unfinished == 1
            async with alone(plan, self._flags) if is_only else await self._acquire(plan) as box:
                yield box
        finally:
            self._unfinished -= 1
            if not self._unfinished:
                await self.close()

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()
