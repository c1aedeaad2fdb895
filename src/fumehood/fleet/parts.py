"""What a fleet's sandbox can do beyond a server's, because its owner is trusted with the node."""

import asyncio
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import httpx2

from fumehood.browser import logins
from fumehood.browser.site_data import SiteData
from fumehood.errors import FumehoodError, UsageError
from fumehood.fleet import tunnel
from fumehood.fleet.messages import Legacy
from fumehood.gateway import own_ports
from fumehood.gateway.streams import Connection
from fumehood.sandbox import asynchronous, ports, recovery
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import on_loop
from fumehood.sandbox.options import Options
from fumehood.sandbox.remote.parts import RemoteBrowser
from fumehood.threads import offload
from fumehood.workspace.kept import Kept

if TYPE_CHECKING:
    from fumehood.fleet.sandbox import FleetSandbox


def visitors(box: FleetSandbox, port: int, *, is_endpoint: bool = False) -> type[Connection]:
    link = box.connection.link
    assert link
    door = tunnel.Door(link.card.token(box.tenant), box.id, port, is_endpoint)
    return ports.visitors(functools.partial(tunnel.visit, link, door), box.while_open)


class FleetBrowser(RemoteBrowser):
    def __init__(self, box: FleetSandbox) -> None:
        super().__init__(box._line, box._keeping.fetch)
        self._box = box

    @on_loop
    async def endpoint(self) -> str:
        address = httpx2.URL(await self._box.tell_node("endpoint", {}, str))
        own = own_ports.listen(0, remedy="try again")
        attend = visitors(self._box, address.port or 0, is_endpoint=True)
        server = await asyncio.get_running_loop().create_server(attend, sock=own)
        port = own.getsockname()[1]
        self._box.at_end(server.close)
        self._box.at_end(own.close)
        return str(address.copy_with(port=port))

    @on_loop
    async def save_login(self, name: str, origins: Sequence[str], *, expires: float | str = "7d") -> None:
        box = self._box
        data = await box.tell_node("site-data", {"origins": logins.check_origins(origins)}, SiteData)
        await offload(logins.save, box._fleet.store.home, box.tenant, name, origins, expires, data)


def _like(box: FleetSandbox, without: Sequence[str], flags: dict[str, Any]) -> FleetSandbox:
    policy, browser, given = box.made_with
    kept = {name: value for name, value in given.items() if name not in without}
    new = box._fleet.async_sandbox(
        policy, box._keeping.folder, browser=browser, **cast(Options, kept | flags)
    )
    new._line.home_loop = box._line.home_loop
    return new


async def fork(box: FleetSandbox, flags: Options) -> FleetSandbox:
    if box.expects_project:
        raise UsageError(
            "on a fleet, a fork's changes could not come home to the project; "
            "start from snapshot(memory=True), and download what you want"
        )
    snapshot = await box.snapshot(memory=True)
    try:
        new = _like(box, asynchronous._NOT_FOR_A_FORK, {**flags, "snapshot": snapshot, "tenant": box.tenant})
        await new._start_once()
    finally:
        await offload(snapshot.remove)  # its node keeps a copy for as long as it runs
    return new


def _seal(box: FleetSandbox) -> tuple[Kept, Path]:
    """The node's record, with a link to the run here that has the project's changes."""
    store = box._fleet.store
    kept = Kept(store, run := store.find(box.id))
    changes = recovery._seal(kept) if kept.run.id != run.id else None
    kept.run = run
    evidence = recovery._seal(kept)
    if changes and not (link := evidence / "project").is_symlink():
        link.symlink_to(f"../{changes.name}")
    return kept, evidence


def _marks(box: FleetSandbox) -> Legacy:
    run = (store := box._fleet.store).find(box.id)
    private, nearby = ({each["source"] for each in store.events(run, kind)} for kind in ("private", "nearby"))
    return Legacy(private | set(box.job.private), nearby)


async def _legacy(box: FleetSandbox) -> Legacy:
    try:
        legacy: Legacy = await box.connection.ask("GET", f"/sandboxes/{box.id}/legacy", kind=Legacy)
    except FumehoodError:  # its node is lost, or has forgotten it
        return await offload(_marks, box)
    return legacy


async def recover(box: FleetSandbox, changed: Options) -> recovery.Recovery[AsyncSandbox]:
    await box.stop()
    legacy = await _legacy(box)
    assert box.shadow and box.secrets
    outcomes = box.shadow.revoked or await offload(box.secrets.revoke)
    kept, evidence = await offload(_seal, box)

    async def replace() -> tuple[AsyncSandbox, list[str], Options]:
        new = _like(box, list(recovery._LEFT_OUT), {"tenant": box.tenant, **changed})
        new.replaces, new.legacy = box, legacy
        legacy.bequeath(new.job.state)
        await new._start_once()
        assert new.secrets and box.secrets
        return new, new.secrets.newer_than(box.secrets), new.made_with[2]

    return await recovery.start_clean(box, box.made_with[2], kept, evidence, outcomes, replace)
