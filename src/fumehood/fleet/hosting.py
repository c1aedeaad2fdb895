"""A node's sandboxes. Each lives for as long as its owner renews a lease."""

import asyncio
import contextlib
import hmac
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from fumehood.errors import QuotaError, RecordError, SandboxError, UsageError
from fumehood.fleet import erasure, records, stock
from fumehood.fleet.archive import Archive
from fumehood.fleet.custody import Lent
from fumehood.fleet.messages import Beat, Caps, Piece, Presence, Ticket
from fumehood.fleet.shelf import Shelf
from fumehood.fleet.warmth import Warmth
from fumehood.policy.model import Policy
from fumehood.policy.units import Duration, Size
from fumehood.record.freeze import is_frozen, set_frozen
from fumehood.record.tenants import check_name
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.pool import AsyncPool
from fumehood.sandbox.remote.calls import Call
from fumehood.sandbox.remote.problems import TokenError
from fumehood.sandbox.remote.wire import Order
from fumehood.server.narrowing import check_command
from fumehood.server.performing import Performer
from fumehood.server.registry import Hosted
from fumehood.server.service import Service
from fumehood.server.settings import File, Settings, Tenant
from fumehood.server.tokens import Caller, Tokens
from fumehood.threads import offload

_MANY = 1_000_000  # Ray bounds a node's sandboxes, and `serve --fleet` a tenant's
_NEWS_SECONDS = 0.2
_NEWS_ROUNDS = 5
_MOST_STARTING = 2 * len(os.sched_getaffinity(0))  # more would only keep the leases' renewals waiting
_MOST_NEWS_BYTES = 16 << 20


def _check_mounts(policy: Policy, machines_home: Path) -> None:
    """A sandbox hides only the node's state folder, which lies in the machine's."""
    for mount in policy.workspace.mounts:
        source = Path(os.path.realpath(policy.path(mount.source)))
        if source.is_relative_to(machines_home) or machines_home.is_relative_to(source):
            raise UsageError(f"the mount {source} would show the node's state folder; mount another")


class _Unbounded(Settings):
    def tenant(self, name: str) -> Tenant:
        return Tenant(
            max_sandboxes=_MANY, max_requests=_MANY, max_snapshots=_MANY, max_buffered=Size(4 << 30)
        )


class _Key(Tokens):
    """Whoever has Ray's token can run anything here, so one key serves, and names the tenant that it acts for."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()

    def identify(self, token: str | None) -> Caller:
        key, _, tenant = (token or "").partition(".")
        if not hmac.compare_digest(key.encode(errors="replace"), self._key):
            raise TokenError("this is a fleet's node; reach it through fumehood.fleet.Fleet")
        return Caller("of the fleet", check_name(tenant, "tenant"), ("run", "approve"))

    def still_stands(self, caller: Caller) -> bool:
        return True


class _Performer(Performer):
    """Snapshots go by the shelf, and the caps are this sandbox's own."""

    def __init__(self, host: Host, hosted: Hosted, caps: Caps | None) -> None:
        super().__init__(host.registry, hosted)
        self._shelf, self._home, self._caps = host.shelf, host.home, caps

    def _checked(self, call: Call, arguments: Any) -> Any:
        if self._caps and call.kind is AsyncSandbox and call.name in ("exec", "spawn", "python"):
            limits = self._box._limits(arguments.timeout, getattr(arguments, "limits", None))
            check_command(Policy(limits={"command": self._caps.commands}), limits)
        return arguments

    async def _check_room(self, most: int, *, taken: int) -> None:
        if len(await offload(stock.snapshot_ids, self._shelf, self._tenant)) - taken >= most:
            raise QuotaError(f"{self._tenant} has its quota of {most} snapshots; remove one, then try again")

    async def perform(self, call: Call, handle: str, arguments: Any) -> Any:
        shelf, home, tenant = self._shelf, self._home, self._tenant
        if call.name == "save_login":  # it would lie on this node, where nobody could use or remove it
            raise UsageError(
                "a fleet's server saves no login; save it on that machine, with `fumehood profile save`"
            )
        if call.method in (AsyncSandbox.rollback, AsyncSandbox.mount):
            arguments.snapshot = await offload(
                stock.get_snapshot, shelf, home, tenant, arguments.snapshot, not self._caps
            )
        if call.method is not AsyncSandbox.snapshot:
            return await super().perform(call, handle, arguments)
        if self._caps:
            await self._check_room(self._caps.snapshots, taken=0)
        reply = await super().perform(call, handle, arguments)
        try:
            await offload(stock.put_snapshot, shelf, home, reply.result)
            if self._caps:  # another node may have taken the last place meanwhile
                await self._check_room(self._caps.snapshots, taken=1)
        except BaseException as error:
            await offload(reply.result.remove)
            if isinstance(error, QuotaError):
                await offload(stock.remove_snapshot, shelf, tenant, reply.result.id)
            raise
        return reply


class _Owner:
    def __init__(self) -> None:
        self.boxes: set[AsyncSandbox] = set()
        self.warmth = Warmth()
        self.has_news = asyncio.Event()
        self.is_frozen = False
        self.timer: asyncio.TimerHandle | None = None
        self.until = -math.inf


class Host(Service):
    def __init__(self, shelf: Shelf, key: str, address: str) -> None:
        super().__init__(_Unbounded(File(max_sandboxes=_MANY, idle=Duration(math.inf))), key)
        self.tokens = _Key(key)
        self.shelf = shelf
        erasure.catch_up(shelf, self.store)
        self.archive = Archive(shelf, self.store)
        self._address = address
        self._owners: dict[str, _Owner] = {}
        self._met: set[str] = set()
        self._meeting = asyncio.Lock()
        self._starts = asyncio.Semaphore(_MOST_STARTING)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_frozen = is_frozen(self.home)  # a process that was killed may have left it so
        self._reader = ThreadPoolExecutor(1, "news")  # the usual threads may all be ending sandboxes

    @property
    def is_busy(self) -> bool:
        return bool(self._owners or self._tasks or self.archive.is_behind)

    def _follow_freezes(self) -> None:
        if (wanted := any(each.is_frozen for each in self._owners.values())) != self._is_frozen:
            set_frozen(self.home, wanted)
            self._is_frozen = wanted

    def _renew(self, presence: Presence, late: float = 0) -> _Owner:
        owner, loop = self._owners.setdefault(presence.owner, _Owner()), asyncio.get_running_loop()
        if (until := loop.time() + presence.lease - late) > owner.until:
            if owner.timer:
                owner.timer.cancel()
            owner.timer, owner.until = loop.call_at(until, self._evict, presence), until
        owner.is_frozen = presence.frozen
        self._follow_freezes()
        return owner

    def _evict(self, presence: Presence) -> None:
        owner = self._owners.pop(presence.owner)
        silence = f"its owner was gone or cut off for {presence.lease:g} s"
        for box in owner.boxes:
            box._session.abort(SandboxError(f"the node {self._address} ended the sandbox: {silence}"))
        owner.warmth.close()
        self._follow_freezes()

    async def _box(self, owner: _Owner, tenant: str, ticket: Ticket) -> AsyncSandbox:
        flags, policy = dict(ticket.flags), ticket.policy.policy()
        _check_mounts(policy, self.home.parent)
        if name := flags.get("snapshot"):
            flags["snapshot"] = await offload(
                stock.get_snapshot, self.shelf, self.home, tenant, name, not ticket.caps
            )
        if name := flags.get("template"):
            flags["template"] = await offload(
                stock.get_template, self.shelf, self.home, name, ticket.template
            )
        flags |= {"tenant": tenant, "narrow": [each.policy() for each in ticket.narrow]}
        flags["approver"] = (lambda _: "later") if ticket.attended else None
        # A warm sandbox would keep a secret here, or a snapshot in use, with nobody needing it.
        is_its_own = ticket.secrets or ticket.login or ticket.project or ticket.legacy
        if ticket.warm and not (is_its_own or flags.get("snapshot")):
            kind = (
                ticket.policy,
                ticket.narrow,
                ticket.flags,
                ticket.attended,
                flags.get("template"),
            )
            box = await owner.warmth.take(
                (tenant, msgspec.json.encode(kind)),
                ticket.title,
                lambda: AsyncPool(policy, size=ticket.warm, limit=sys.maxsize, **flags),
            )
            if box:
                return box
        box = AsyncSandbox(policy, title=ticket.title, secrets=ticket.secrets, **flags)
        box.job.state.holds_files, box.browser._lent = ticket.project, ticket.login
        box._session.lands_in = ticket.lands_in
        if ticket.legacy:
            ticket.legacy.bequeath(box.job.state)
        return box

    async def _meet(self, tenant: str) -> None:
        """Before its first run here, or this node's next process would take an old erasure for one that it missed."""
        async with self._meeting:
            if tenant not in self._met:
                with contextlib.suppress(RecordError):
                    await offload(erasure.obey, self.shelf, self.store, tenant)
                self._met.add(tenant)

    async def open(self, tenant: str, ticket: Ticket) -> Piece:
        owner, ticket.secrets = self._renew(ticket.presence), Lent(ticket.secrets)
        if tenant not in self._met:
            await self._meet(tenant)
        owner.boxes.add(box := await self._box(owner, tenant, ticket))
        try:
            async with contextlib.nullcontext() if box._starting else self._starts:
                if self._owners.get(ticket.presence.owner) is not owner:
                    raise SandboxError("the lease ran out while the sandbox waited to start; start another")
                order = Order(title=ticket.title, idle=ticket.idle)
                hosted = await self.registry.create(tenant, order, box=box)
        except BaseException:
            owner.boxes.discard(box)
            await box.close()
            raise
        hosted.extras |= {"performer": _Performer(self, hosted, ticket.caps), "secrets": ticket.secrets}
        hosted.extras["endpoints"] = {}  # by port, the browser
        hosted.extras["longest idle"] = ticket.caps.idle if ticket.caps else math.inf
        self.archive.begin(box.id)
        self._tasks.add(task := asyncio.create_task(self._see_out(owner, hosted)))
        task.add_done_callback(self._tasks.discard)
        if box.is_open:
            box._session.recorder.commit("fleet.node", address=self._address)
            if ticket.recovery:
                box._session.recorder.commit("recovery.start", **ticket.recovery)
        return records.piece_of(self.store, msgspec.structs.replace(self.store.find(box.id), ended=None), 0)

    async def _see_out(self, owner: _Owner, hosted: Hosted) -> None:
        await hosted.closed.wait()
        owner.boxes.discard(hosted.box)
        await self.archive.finish(hosted.id)
        owner.has_news.set()

    async def erase(self, tenant: str, stamp: str) -> None:
        ended = self.registry.every(tenant, ended=True)
        if self.registry.places[tenant] or any(each.id in self.archive.unfinished for each in ended):
            raise UsageError(f"{tenant} has runs that are still going on {self._address}; stop them first")
        for each in ended:  # with their last output
            del self.registry._hosted[each.id]
        for owner in list(self._owners.values()):
            await owner.warmth.drop(tenant)
        await offload(erasure.on_node, self.store, tenant, stamp)

    def _news(self, have: dict[str, int]) -> list[Piece]:
        pieces, size = [], 0
        for run in records.grown(self.store, have):
            if size < _MOST_NEWS_BYTES and not (run.ended and run.id in self.archive.unfinished):
                pieces.append(records.piece_of(self.store, run, have[run.id]))
                size += sum(map(len, pieces[-1].lines))
        return pieces

    async def beat(self, beat: Beat) -> list[Piece]:
        """Answers when there is news, and otherwise within a second."""
        owner = self._renew(beat.presence, beat.late)
        for _ in range(_NEWS_ROUNDS):
            is_due = owner.has_news.is_set()
            owner.has_news.clear()
            reading = asyncio.get_running_loop().run_in_executor(self._reader, self._news, beat.have)
            try:
                pieces = await asyncio.wait_for(reading, beat.presence.lease / 4)
            except TimeoutError:  # a busy record must not cost the owner its lease
                break
            if pieces or is_due:
                return pieces
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(owner.has_news.wait(), _NEWS_SECONDS)
        return []
