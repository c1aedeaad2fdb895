"""Fleet: the way in."""

import asyncio
import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, Self, Unpack, cast

from fumehood.agents.outcome import RunResult
from fumehood.agents.plan import Plan
from fumehood.agents.runner import Manner
from fumehood.errors import FumehoodError, SandboxError, UsageError
from fumehood.fleet import cluster, erasure, suites
from fumehood.fleet.building import Lookout
from fumehood.fleet.link import Line, Link
from fumehood.fleet.messages import Erasure
from fumehood.fleet.sandbox import FleetSandbox
from fumehood.fleet.shelf import Shelf
from fumehood.policy.model import Policy
from fumehood.policy.units import Duration, Wait
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.bridge import Bound
from fumehood.sandbox.erasure import check_erasable
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options
from fumehood.sandbox.remote import wire
from fumehood.sandbox.runs import open_store
from fumehood.threads import call_back, offload

_LEAST_LEASE = 3  # a renewal takes up to a second


class Fleet(Bound):
    """A Ray cluster, by its head's address. This machine must be one of its nodes.

    `wait` is how long a sandbox may wait for room, and `lease` how long it outlives its contact with this process.
    Each node keeps `warm` sandboxes ready of a kind that is asked for again.
    """

    def __init__(
        self,
        address: str,
        *,
        store: str | os.PathLike[str] | None = None,
        wait: float | str = "10m",
        lease: float | str = "20s",
        warm: int = 2,
    ) -> None:
        super().__init__()
        try:
            self.wait, self._lease = float(Wait.parse(wait)), float(Duration.parse(lease))
        except ValueError as error:
            raise UsageError(f"wait and lease are durations: {error}") from None
        if not _LEAST_LEASE <= self._lease < math.inf or not isinstance(warm, int) or not 0 <= warm <= 64:
            raise UsageError(f"lease is {_LEAST_LEASE} s or more, and warm a number from 0 to 64")
        self.warm, self.shelf, self.store = warm, Shelf(store), open_store()
        self.lookout = Lookout()
        self.boxes: set[FleetSandbox] = set()
        self._links: dict[str, Link] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._is_closed = False
        self.address = str(address)
        cluster.connect(self.address)

    def async_sandbox(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        browser: bool = False,
        **flags: Unpack[Options],
    ) -> FleetSandbox:
        """An `AsyncSandbox`. With `browser`, it goes to a node that has one."""
        return FleetSandbox(self, policy, workspace, browser, flags)

    def sandbox(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        browser: bool = False,
        **flags: Unpack[Options],
    ) -> Sandbox:
        """A `Sandbox`, started at once. If no node has room within `wait`, raises QuotaError."""
        box = Sandbox.__new__(Sandbox)
        box._core = self.async_sandbox(policy, workspace, browser=browser, **flags)
        box._start()
        return box._adopt(box._core)

    async def carry_out(self, plan: Plan, manner: Manner, flags: dict[str, Any]) -> RunResult:
        """For `run_tests(..., elsewhere=fleet.carry_out)`. The steps are told once their test has ended."""
        body = wire.dumps(suites.assignment(plan, manner))
        async with self.async_sandbox(plan.policy, browser=plan.needs_browser, **cast(Options, flags)) as box:
            if manner.on_start:
                manner.on_start(box)
            asking = box.connection.ask("POST", f"/sandboxes/{box.id}/test", body, RunResult)
            result: RunResult = suites.masked(await asyncio.wrap_future(self._submit(asking)), plan)
            await box.close(exit_code=result.exit_code)
        for step in result.steps if manner.on_step else ():
            await call_back(cast(Any, manner.on_step), box._line.home_loop, step)
        return result

    async def _erase_on(self, node: str, tenant: str, stamp: str) -> None:
        async with self.link_to(node) as link:
            line = Line().aim(link, tenant)
            try:
                await line.ask("POST", "/erase", wire.dumps(Erasure(stamp)))
            finally:
                await line.retire()

    async def _erase_on_nodes(self, tenant: str, stamp: str) -> None:
        asked = (self._erase_on(node, tenant, stamp) for node in await offload(cluster.hosts))
        for failure in filter(None, await asyncio.gather(*asked, return_exceptions=True)):
            raise failure

    def erase_tenant(self, tenant: str, *, force: bool = False) -> dict[str, int]:
        """Erase a tenant from every node, from the store and from this machine. Returns what the store had."""
        self.check_open()
        check_erasable(self.store, tenant, force=force)
        stamp = os.urandom(8).hex()
        self._submit(self._erase_on_nodes(tenant, stamp)).result()
        return erasure.on_shelf_and_here(self.shelf, self.store, self.address, tenant, stamp, force=force)

    def check_open(self) -> None:
        if self._is_closed:
            raise SandboxError("the fleet is closed; open a new one")

    @contextlib.asynccontextmanager
    async def link_to(self, node: str) -> AsyncIterator[Link]:
        async with self._turns[node]:
            if not (link := self._links.get(node)) or link.lost:
                card = await cluster.card_of(node)
                if card.store != self.shelf.place:
                    raise UsageError(f"the node's store is {card.store}, and not {self.shelf.place}; use one")
                self._links[node] = link = Link(card, self.store.home, self._lease)
        link.users += 1
        try:
            yield link
        finally:
            link.users, link.used = link.users - 1, time.monotonic()

    async def _close(self) -> None:
        self._is_closed = True
        ends = await asyncio.gather(*(box._close() for box in list(self.boxes)), return_exceptions=True)
        for link in self._links.values():
            link.task.cancel()
        await asyncio.gather(*(link.task for link in self._links.values()), return_exceptions=True)
        if failure := next((each for each in ends if isinstance(each, FumehoodError)), None):
            raise failure

    def close(self) -> None:
        """End every sandbox that this has started. Safe to repeat."""
        if not self._is_inherited:
            self._submit(self._close()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
