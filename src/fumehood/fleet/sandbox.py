"""What `fleet.sandbox(...)` makes: a server's sandbox whose server Ray chooses."""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import FumehoodError, PolicyError, RecordError, SandboxError, UsageError
from fumehood.fleet import cluster, stock
from fumehood.fleet.custody import Custody
from fumehood.fleet.link import Line, Link, NodeLostError
from fumehood.fleet.messages import Caps, Piece, Terms, Ticket
from fumehood.fleet.shadow import Shadow
from fumehood.policy.model import Policy
from fumehood.record.control import is_watched, stop_all_marker
from fumehood.record.refusals import Refusal, refusals_of
from fumehood.record.tenants import OWNER
from fumehood.sandbox import asynchronous, options
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.control import STOPPED
from fumehood.sandbox.erasure import Use
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options
from fumehood.sandbox.remote import proxy, wire
from fumehood.sandbox.remote.calls import sendable
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.sandbox.remote.sandbox import RemoteSandbox, RemoteSnapshot
from fumehood.saved.snapshots import Snapshot
from fumehood.saved.templates import Name
from fumehood.server.runs import RunInfo
from fumehood.threads import offload
from fumehood.workspace.copy import _secret_files

if TYPE_CHECKING:
    from fumehood.fleet.owner import Fleet

USUAL_MEMORY = "2GiB"  # one machine's default is most of the machine, which no two sandboxes could reserve
_AS_GIVEN = ("dry_run", "supervised", "record", "viewport", "template", "services", "files_only")
_OF_ONE_MACHINE = ("publish", "tools", "job", "profile", "named_workspace", "resume", "cdp_endpoint")


def _check(policy: Policy, flags: Options, *, has_project: bool) -> None:
    if refused := [name for name in _OF_ONE_MACHINE if flags.get(name)]:
        raise UsageError(f"{refused[0]} belongs to one machine; leave it out, or use a local sandbox")
    if has_project and (flags.get("snapshot") or policy.workspace.mode != "copy"):
        raise UsageError(
            "a node gets a copy of the project, in an empty workspace; "
            "leave out snapshot and the workspace's mode, or the project"
        )
    for mount in policy.workspace.mounts:  # the node may be this machine, and is not told of these files
        source = os.path.realpath(policy.path(mount.source))
        if any(Path(file).is_relative_to(source) for file in _secret_files(policy)):
            raise PolicyError(
                f"the mount {source} holds a secret's file, which no sandbox may see; mount another"
            )
    if policy.template and not (flags.get("template") or flags.get("snapshot")):
        raise UsageError(
            "a node does not build a template; run `fumehood template build`, and pass template=NAME"
        )


class FleetSandbox(RemoteSandbox):
    """`node` is the address of its machine, and `queued` the seconds that it waited for room."""

    def __init__(
        self, fleet: Fleet, policy: Policy | None, workspace: StrPath | None, browser: bool, flags: Options
    ) -> None:
        self._settings = settings = options.settings(policy, flags)
        whole = settings.policy
        whole = whole if whole.limits.memory else whole.widened({"limits": {"memory": USUAL_MEMORY}})
        _check(whole, flags, has_project=workspace is not None)
        self.node, self.queued = "", 0.0
        self.tenant = settings.origin.tenant or getattr(flags.get("snapshot"), "tenant", OWNER)
        self.caps: Caps | None = None
        self.idle: float | None = None
        self.is_attended = bool(settings.owner.approver)
        self.expects_project = workspace is not None
        self.shadow: Shadow | None = None
        self.connection = Line()
        self._fleet, self._flags, self._needs = fleet, flags, cluster.needs_of(whole, browser=browser)
        self._created_ns = time.time_ns()
        self._template: Name | None = None
        self._following: asyncio.Task[None] | None = None
        self._join(proxy.Line(self.connection, whole), workspace)
        self._keeping.tenant, self._keeping.is_on_fleet = self.tenant, True

    def _ticket(self, link: Link, custody: Custody) -> bytes:
        settings, given, fleet = self._settings, dict(self._flags), self._fleet
        flags: dict[str, Any] = {name: given[name] for name in _AS_GIVEN if name in given}
        flags["env"] = settings.env | custody.secrets.placeholders
        if snapshot := given.get("snapshot"):
            flags["snapshot"] = snapshot.id if isinstance(snapshot, Snapshot) else str(snapshot)
        ticket = Ticket(
            link.presence(),
            custody.terms(),
            [Terms.of(each) for each in settings.owner.narrow],
            flags,
            custody.values(),
            settings.title,
            self.is_attended or is_watched(fleet.store.home),
            self.expects_project,
            fleet.warm,
            self.idle,
            self.caps,
            self._template,
        )
        return sendable(msgspec.to_builtins(ticket, enc_hook=os.fspath))

    def _prepare(self) -> Custody:
        Use(self.tenant, self._fleet.address, self._fleet.shelf.place).note(self._fleet.store)
        if name := self._flags.get("template"):
            self._template = stock.put_template(self._fleet.shelf, self._fleet.store.home, name)
        folder = self._keeping.folder and os.path.realpath(self._keeping.folder)
        return Custody(self.policy, folder, self._settings.owner.secrets, self.job.masker)

    async def _create(self) -> None:
        fleet, custody = self._fleet, await offload(self._prepare)
        self._keeping.secrets = custody.secrets
        fleet.check_open()
        async with contextlib.AsyncExitStack() as held:
            fleet.boxes.add(self)
            held.callback(fleet.boxes.discard, self)
            began = time.monotonic()
            node = await held.enter_async_context(cluster.room(self._needs, fleet.wait))
            self.queued = time.monotonic() - began
            link = await held.enter_async_context(fleet.link_to(node))
            self.node = self.connection.aim(link, self.tenant).url.host
            if custody.renewal and time.monotonic() - began > custody.renewal:
                await offload(custody.renewed)
            first = await self._ask("POST", "/sandboxes", self._ticket(link, custody), Piece)
            self._line.id = first.run.id
            keep = self.policy.record.keep
            self.shadow = shadow = await offload(
                Shadow, fleet.store, fleet.shelf, first, keep, custody.secrets.revoke, self.job.masker
            )
            link.shadows[self.id] = shadow
            held.callback(link.shadows.pop, self.id)
            if link.lost:
                shadow.receive(link.lost)
            if custody.renewal:
                held.callback(self._line.background(self._renew(custody)).cancel)
            self._following = self._line.background(self._follow(shadow, held.pop_all()))
        asynchronous._open.add(self)
        with contextlib.suppress(FileNotFoundError):
            if stop_all_marker(fleet.store.home).stat().st_mtime_ns >= self._created_ns:
                await self._ask("POST", f"/runs/{self.id}/stop", b"{}")
                raise SandboxError(STOPPED)

    async def _follow(self, shadow: Shadow, held: contextlib.AsyncExitStack) -> None:
        async with held:
            try:
                await shadow.follow(self.connection)
            except (FumehoodError, OSError) as error:  # without its copy here, `stop` would not find it
                self._line.error = self._line.error or RecordError(f"the run's record failed here: {error}")
                with contextlib.suppress(FumehoodError):
                    await self._ask("POST", f"/runs/{self.id}/stop", b"{}")

    async def _renew(self, custody: Custody) -> None:
        while custody.renewal:
            await asyncio.sleep(custody.renewal)
            with contextlib.suppress(FumehoodError):  # the node keeps the last value until the next try
                body = wire.dumps({"secrets": await offload(custody.renewed)})
                await self._ask("POST", f"/sandboxes/{self.id}/secrets", body)

    async def _news(self, known: list[str]) -> wire.Status:
        if self.idle is None:
            return await super()._news(known)
        await self.until_ended()  # its client is elsewhere, and watches by itself
        raise SandboxError("the sandbox has ended")

    async def until_ended(self) -> None:
        """Its record is whole, and its room is given back."""
        if self._following:
            await asyncio.wait([self._following])

    async def _wind_up(self, exit_code: int | None, *, is_closed: bool) -> None:
        if self._creating and not self.node:  # it only waits for room
            self._creating.cancel()
        try:
            await super()._wind_up(exit_code, is_closed=is_closed)
        except NodeLostError as error:
            if mirror := self._keeping.mirror:
                await offload(mirror.end, "killed", None, str(error), self.job.private)
                self._keeping._has_ended = True
                if is_closed:  # or the caller has been told already
                    raise
        finally:
            await self.until_ended()

    @on_loop
    async def stop(self, *, revoke: bool = True) -> None:
        if self.shadow and self.is_open:
            self.shadow.is_stopping, self.shadow.revokes = True, revoke
        with contextlib.suppress(
            NodeLostError
        ):  # then it has ended, and its secrets are revoked all the same
            await super().stop(revoke=revoke)
        await self.until_ended()

    @on_loop
    async def refusals(self) -> list[Refusal]:
        """From the record here, once that has caught up; so they outlast the node."""
        self._line.check_started()
        assert self.shadow
        with contextlib.suppress(NodeLostError, NotFoundError):
            if not self.shadow.ended.is_set():
                await self.shadow.reach((await self._ask("GET", f"/runs/{self.id}", kind=RunInfo)).events)
        return await offload(refusals_of, self._fleet.store, self.shadow.run)

    @on_loop
    async def snapshot(self, folder: StrPath | None = None, *, memory: bool = False) -> Snapshot:
        taken, shelf = await self._call("snapshot", folder, memory=memory), self._fleet.shelf
        return RemoteSnapshot(
            **msgspec.structs.asdict(taken),
            remover=lambda: stock.remove_snapshot(shelf, taken.tenant, taken.id),
        )
