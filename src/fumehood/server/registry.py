"""The server's sandboxes: started under a tenant's policy and quota, found by that tenant alone, and ended."""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from fumehood.errors import AccessError, FumehoodError, PolicyError, QuotaError, ServerError, UsageError
from fumehood.gateway.job import Job
from fumehood.policy.units import Duration
from fumehood.record.store import Store
from fumehood.record.tenants import OWNER
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.sandbox.remote.wire import Order
from fumehood.saved import named, snapshots
from fumehood.server.narrowing import narrowed
from fumehood.server.settings import Settings
from fumehood.server.tokens import Caller
from fumehood.text import one_line
from fumehood.threads import offload

_LINGER_SECONDS = 300  # an ended sandbox still says why, and gives its last output
_MOST_LINGERING = 64  # for each tenant


class Hosted:
    """A sandbox of the server's. It is ended once it has not been `in_use` for `idle` seconds."""

    def __init__(self, box: AsyncSandbox, tenant: str, title: str, idle: float) -> None:
        self.box = box
        self.id = box.id
        self.tenant = tenant
        self.title = title
        self.idle = idle
        self.extras: dict[str, Any] = {}  # what each front keeps with it
        self.callers: set[Caller] = set()  # whose tokens have used it; it ends with the last of them
        self.closed = asyncio.Event()  # its record is whole, and its place is free
        self._users = 0
        self._timer: asyncio.TimerHandle | None = None
        self._rest()

    def _rest(self) -> None:
        if not self._users and self.box.is_open and not math.isinf(self.idle):
            reason = f"the server ended the sandbox after {Duration(self.idle)} without a request"
            self._timer = asyncio.get_running_loop().call_later(self.idle, self.end, reason)

    def end(self, reason: str) -> None:
        self.box._session.stop(reason, revoke=False)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if self._timer:
            self._timer.cancel()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._rest()


class Registry:
    """Lives on the sandboxes' own loop, as the whole server does."""

    def __init__(self, settings: Settings, home: Path) -> None:
        self.settings = settings
        self.home = home
        self.is_closing = False
        self.places: Counter[str] = Counter()  # by tenant, taken or waited for
        self.queued = 0
        self.on_start: list[Callable[[Hosted], object]] = []
        self._free = asyncio.Semaphore(settings.file.max_sandboxes)
        self._hosted: dict[str, Hosted] = {}
        self._snapshotting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._keepers: set[asyncio.Task[None]] = set()

    def _check_open(self) -> None:
        if self.is_closing:
            raise ServerError("the server is shutting down; try again when it is back")

    async def _wait_in_queue(self) -> None:
        file = self.settings.file
        full = f"the server runs its most of {file.max_sandboxes} sandboxes"
        if self.queued >= file.queue:
            raise QuotaError(f"{full}, and its queue is full; try again soon")
        self.queued += 1
        try:
            async with asyncio.timeout(min(file.queue_wait, 1e9)):
                await self._free.acquire()
        except TimeoutError:
            raise QuotaError(f"{full}, and none ended within {file.queue_wait}; try again soon") from None
        finally:
            self.queued -= 1

    @contextlib.asynccontextmanager
    async def place(self, tenant: str) -> AsyncIterator[None]:
        """Room for one sandbox. `create` takes its own; this is for work that starts one by itself."""
        self._check_open()
        if self.places[tenant] >= (most := self.settings.tenant(tenant).max_sandboxes):
            raise QuotaError(f"{tenant} has its quota of {most} sandboxes; close one, then try again")
        self.places[tenant] += 1
        try:
            await (self._wait_in_queue() if self._free.locked() else self._free.acquire())
            try:
                self._check_open()
                yield
            finally:
                self._free.release()
        finally:
            self.places[tenant] -= 1

    @contextlib.asynccontextmanager
    async def snapshot_room(self, tenant: str) -> AsyncIterator[None]:
        """One at a time, since a snapshot is counted only once it is stored."""
        async with self._snapshotting[tenant]:
            most = self.settings.tenant(tenant).max_snapshots
            if len(await offload(snapshots.every, self.home, tenant)) >= most:
                raise QuotaError(f"{tenant} has its quota of {most} snapshots; remove one, then try again")
            yield

    def snapshot(self, tenant: str, name: str) -> snapshots.Stored:
        """By id or unique prefix. Unlike on the command line, a tenant does not have the owner's too."""
        own = [each for each in snapshots.every(self.home, tenant) if each.about.id.startswith(name)]
        if len(own) != 1 or not name:
            raise NotFoundError(f"there is no snapshot {one_line(name, 80)!r} of yours; give its whole id")
        return own[0]

    def _check(self, tenant: str, order: Order) -> None:
        terms = self.settings.tenant(tenant)
        if order.template and tenant != OWNER and order.template not in terms.templates:
            raise AccessError(
                f"{tenant} has no template {order.template!r}; the server's owner lists them under templates"
            )
        if order.named_workspace:
            names = {each.name for each in named.every(self.home, tenant)}
            if order.named_workspace not in names and len(names) >= terms.max_workspaces:
                raise QuotaError(f"{tenant} has its quota of {terms.max_workspaces} named workspaces")

    def _build(self, tenant: str, order: Order) -> AsyncSandbox:
        policy, narrow = narrowed(self.settings.policy(tenant), order.policy)
        self._check(tenant, order)
        job = Job()
        job.state.holds_files = order.project
        snapshot = self.snapshot(tenant, order.snapshot).about.id if order.snapshot else None
        try:
            return AsyncSandbox(
                policy,
                narrow=narrow,
                tenant=tenant,
                job=job,
                approver=(lambda _: "later") if order.attended else None,
                env=order.env,
                title=order.title,
                dry_run=order.dry_run,
                supervised=order.supervised,
                record=order.record,
                viewport=order.viewport,
                profile=order.profile,
                snapshot=snapshot,
                template=order.template,
                named_workspace=order.named_workspace,
            )
        except UsageError as error:
            raise PolicyError(str(error)) from None

    async def create(
        self, tenant: str, order: Order, *, idle: float | None = None, box: AsyncSandbox | None = None
    ) -> Hosted:
        """Raises QuotaError if there is no room. `idle` is for a front that keeps its own clock."""
        box = box or self._build(tenant, order)
        async with contextlib.AsyncExitStack() as held:
            await held.enter_async_context(self.place(tenant))
            held.push_async_callback(box.close)
            await box.start()
            await offload(Store(self.home).mark_served, box.id)
            self._check_open()
            idle = idle or min(order.idle or math.inf, self.settings.file.idle)
            self._hosted[box.id] = hosted = Hosted(box, tenant, one_line(order.title), idle)
            self._keepers.add(keeper := asyncio.create_task(self._keep(hosted, held.pop_all())))
        keeper.add_done_callback(self._keepers.discard)
        for listener in self.on_start:
            listener(hosted)
        return hosted

    async def _keep(self, hosted: Hosted, held: contextlib.AsyncExitStack) -> None:
        with contextlib.suppress(FumehoodError):  # whoever closes it is told
            async with held:
                await hosted.box._session.dead.wait()
        hosted.closed.set()
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._hosted.pop, hosted.id, None)
        ended = [each for each in self.every(hosted.tenant, ended=True) if each.closed.is_set()]
        for each in [each for each in ended if each is not hosted][:-_MOST_LINGERING]:
            del self._hosted[each.id]

    def every(self, tenant: str, *, ended: bool = False) -> list[Hosted]:
        """Oldest first. With `ended`, also those that have ended lately."""
        own = (each for each in self._hosted.values() if each.tenant == tenant)
        return [each for each in own if ended or each.box.is_open]

    def find(self, tenant: str, name: str) -> Hosted:
        """One that has ended lately is still found; see `box.is_open`."""
        hosted = self._hosted.get(name)
        if hosted is None or hosted.tenant != tenant:
            raise NotFoundError(
                f"there is no sandbox {one_line(name, 80)!r}, or it is closed; start a new one"
            )
        return hosted

    async def end(self, hosted: Hosted, exit_code: int | None = None) -> None:
        """When this returns, its place is free."""
        await hosted.box.close(exit_code=exit_code)
        await hosted.closed.wait()

    async def close(self) -> list[Hosted]:
        """Returns those that this has ended."""
        self.is_closing = True
        ended = [each for each in self._hosted.values() if each.box.is_open]
        for hosted in ended:
            hosted.end("the server was shut down")
        while self._keepers:
            await asyncio.wait(self._keepers)
        return ended
