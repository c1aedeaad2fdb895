"""What `fleet.sandbox(...)` makes: a server's sandbox whose server Ray chooses."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from fumehood.browser import logins
from fumehood.errors import FumehoodError, PolicyError, RecordError, SandboxError, UsageError
from fumehood.fleet import building, cluster, parts, stock
from fumehood.fleet.custody import Custody
from fumehood.fleet.link import Line, Link, NodeLostError
from fumehood.fleet.messages import Caps, Legacy, Piece, Terms, Ticket
from fumehood.fleet.shadow import Shadow
from fumehood.gateway.secrets import Secrets
from fumehood.policy.model import Policy
from fumehood.record.control import is_watched, stop_all_marker
from fumehood.record.refusals import Refusal, refusals_of
from fumehood.record.store import Run
from fumehood.record.tenants import OWNER
from fumehood.sandbox import asynchronous, options, ports
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.changes import ApplyOptions
from fumehood.sandbox.control import STOPPED
from fumehood.sandbox.erasure import Use
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options
from fumehood.sandbox.recovery import Recovery
from fumehood.sandbox.remote import proxy, wire
from fumehood.sandbox.remote.calls import sendable
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.sandbox.remote.sandbox import RemoteSandbox, RemoteSnapshot
from fumehood.sandbox.results import Applied, Changes
from fumehood.saved.snapshots import Snapshot
from fumehood.saved.templates import Name, Templates
from fumehood.server.runs import RunInfo
from fumehood.threads import offload
from fumehood.workspace.copy import _secret_files

if TYPE_CHECKING:
    from fumehood.fleet.owner import Fleet

USUAL_MEMORY = "2GiB"  # one machine's default is most of the machine, which no two sandboxes could reserve
_AS_GIVEN = ("dry_run", "supervised", "record", "viewport", "profile", "template", "services", "files_only")
_OF_ONE_MACHINE = ("tools", "job", "named_workspace", "resume", "cdp_endpoint")


def _check(policy: Policy, flags: Options, *, has_project: bool) -> None:
    if refused := [name for name in _OF_ONE_MACHINE if flags.get(name)]:
        raise UsageError(f"{refused[0]} belongs to one machine; leave it out, or use a local sandbox")
    is_whole = isinstance(snapshot := flags.get("snapshot"), Snapshot) and snapshot.folder is None
    if has_project and (is_whole or policy.workspace.mode != "copy"):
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
        self.secrets: Secrets | None = None
        self.replaces: FleetSandbox | None = None
        self.legacy: Legacy | None = None  # of the one that it replaces
        self.made_with = policy, browser, flags
        self.connection = Line()
        self._login: logins.Login | None = None
        self._at_end: list[Callable[[], object]] = []
        self._visits: set[asyncio.Task[None]] = set()
        self._fleet, self._flags, self._needs = (
            fleet,
            flags,
            cluster.needs_of(whole, browser=browser or bool(flags.get("profile"))),
        )
        self._created_ns = time.time_ns()
        self._template: Name | None = None
        self._severed: str | None = None  # the project that its snapshot was taken of
        self._origin = settings.origin if workspace is None else settings.origin._replace(snapshot=None)
        self._following: asyncio.Task[None] | None = None
        self._join(proxy.Line(self.connection, whole), workspace)
        self._keeping.tenant, self._keeping.is_on_fleet = self.tenant, True
        self.browser = parts.FleetBrowser(self)

    def _ticket(self, link: Link, custody: Custody) -> bytes:
        settings, given, fleet = self._settings, dict(self._flags), self._fleet
        flags: dict[str, Any] = {name: given[name] for name in _AS_GIVEN if name in given}
        flags["env"] = settings.env | custody.secrets.placeholders
        if snapshot := self._origin.snapshot:
            flags["snapshot"] = snapshot.id if isinstance(snapshot, Snapshot) else str(snapshot)
        if self._template:
            flags["template"] = given.get("template") or "own"
        if self._keeping.folder is not None:  # they start once the project is there
            flags["services"] = False
        recovery = None
        if (old := self.replaces) and old.secrets:
            recovery = {"replaces": old.id, "reissued": custody.secrets.newer_than(old.secrets)}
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
            [] if self._keeping.folder is None else [os.path.realpath(self._keeping.folder)],
            self._login,
            recovery,
            self.legacy,
        )
        return sendable(msgspec.to_builtins(ticket, enc_hook=os.fspath))

    def _prepare(self) -> Custody:
        shelf, home = self._fleet.shelf, self._fleet.store.home
        Use(self.tenant, self._fleet.address, shelf.place).note(self._fleet.store)
        if name := self._flags.get("template"):
            named = stock.put_template(shelf, home, name)
            self._template = self._template or named
        if self._template and (stored := Templates(home).built(self._template.key)):
            stock.put_built(shelf, stored)
            self._keeping.template = stored
        if snapshot := self._flags.get("snapshot"):
            self._severed = stock.project_of(shelf, self.tenant, snapshot)
        if name := self._flags.get("profile"):
            self._login = logins.load(home, self.tenant, name)
        folder = self._keeping.folder and os.path.realpath(self._keeping.folder)
        return Custody(self.policy, folder, self._settings.owner.secrets, self.job.masker)

    async def _create(self) -> None:
        fleet, template, origin = self._fleet, self.policy.template, self._origin
        if template and not origin.snapshot and origin.template in (None, template.name):
            settings = self._settings._replace(origin=origin)
            self._template = await building.built(
                settings, self._keeping.folder, fleet.lookout, self._line.home_loop
            )
        custody = await offload(self._prepare)
        self.secrets = self._keeping.secrets = custody.secrets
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

    async def _start(self) -> None:
        await super()._start()
        try:
            if self._keeping.folder is not None:
                await self._follow_project()
            for port, host_port in self._settings.publish:
                await self.publish(port, host_port)
        except BaseException as error:
            failure = error if isinstance(error, FumehoodError) else SandboxError("the start failed")
            self._line.error = self._line.error or failure
            with contextlib.suppress(FumehoodError):
                await self._close()
            raise

    async def _follow_project(self) -> None:
        """What a local sandbox does once its project is in place."""
        if snapshot := self._flags.get("snapshot"):
            await self.mount(snapshot)
        if self._settings.services and (self._template or self._origin.template):
            await self.tell_node("services", {})

    async def tell_node(self, what: str, body: dict[str, Any], kind: Any = None) -> Any:
        self._line.check()
        return await self._ask("POST", f"{self._address}/{what}", wire.dumps(body), kind)

    def at_end(self, work: Callable[[], object]) -> None:
        if self._line.error:
            work()
        else:
            self._at_end.append(work)

    def while_open(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._visits.add(task := asyncio.create_task(work))
        task.add_done_callback(self._visits.discard)
        if self._line.error:
            task.cancel()
        return task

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
        for task in self._visits:
            task.cancel()
        while self._at_end:
            self._at_end.pop(0)()
        if self._creating and not self.node:  # it only waits for room
            self._creating.cancel()
        try:
            await super()._wind_up(exit_code, is_closed=is_closed)
        except NodeLostError as error:
            if mirror := self._keeping.mirror:
                await offload(mirror.end, "killed", None, str(error), self.job)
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
    async def publish(self, port: int, host_port: int = 0) -> int:
        self._line.check()
        inside, outside = options.port(port), host_port and options.port(host_port)
        server = await ports.listen(parts.visitors(self, inside), inside, outside)
        chosen: int = server.sockets[0].getsockname()[1]
        try:
            await self.tell_node("publish", {"port": inside, "host_port": chosen})
        except BaseException:
            server.close()
            raise
        self.at_end(server.close)
        self.published[inside] = chosen
        return chosen

    def _check_has_changes(self) -> None:
        """Locally it would have them, so an empty answer would be taken for the truth."""
        if self._severed:
            raise UsageError(
                f"on a fleet, a sandbox that starts from a snapshot has no changes to {self._severed}; "
                "download its files while it is open, or roll the first sandbox back instead"
            )

    @on_loop
    async def changes(self) -> Changes:
        self._check_has_changes()
        return await super().changes()

    @on_loop
    async def apply(self, **choices: Unpack[ApplyOptions]) -> Applied:
        self._check_has_changes()
        return await super().apply(**choices)

    @on_loop
    async def fork(self, **flags: Unpack[Options]) -> AsyncSandbox:
        return await parts.fork(self, flags)

    @on_loop
    async def recover(self, **flags: Unpack[Options]) -> Recovery[AsyncSandbox]:
        self._line.check_started()
        return await parts.recover(self, flags)

    async def record_so_far(self) -> Run:
        """The copy here, once that has caught up."""
        self._line.check_started()
        assert self.shadow
        with contextlib.suppress(NodeLostError, NotFoundError):
            if not self.shadow.ended.is_set():
                await self.shadow.reach((await self._ask("GET", f"/runs/{self.id}", kind=RunInfo)).events)
        return self.shadow.run

    @on_loop
    async def refusals(self) -> list[Refusal]:
        """From the record here, so they outlast the node."""
        return await offload(refusals_of, self._fleet.store, await self.record_so_far())

    @on_loop
    async def snapshot(self, folder: StrPath | None = None, *, memory: bool = False) -> Snapshot:
        taken, shelf = await self._call("snapshot", folder, memory=memory), self._fleet.shelf
        if folder is None and (project := self._severed or self._keeping.folder) is not None:
            taken = msgspec.structs.replace(taken, project=os.path.abspath(project))
            await offload(stock.describe, shelf, taken)
        return RemoteSnapshot(
            **msgspec.structs.asdict(taken),
            remover=lambda: stock.remove_snapshot(shelf, taken.tenant, taken.id),
        )
