"""Erases all that is stored of one tenant."""

import contextlib
import hashlib
import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec

from fumehood.errors import UsageError
from fumehood.record.home import discard_folder, write_whole
from fumehood.record.store import Run, Store
from fumehood.record.tenants import OWNER, check_name
from fumehood.sandbox.runs import open_store
from fumehood.saved import named, snapshots
from fumehood.saved.templates import Templates
from fumehood.text import some
from fumehood.workspace.originals import Originals

# The state folder's parts that have a folder for each tenant.
_BY_TENANT = """deliveries embeddings evidence logins quarantine replays saved-tools sequences snapshots tokens
workspaces"""


class Use(NamedTuple):
    """This machine has run a tenant's work on a fleet, and has not seen it erased there."""

    tenant: str
    address: str
    shelf: str  # the place of the fleet's store

    def _file(self, store: Store) -> Path:
        name = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:16]
        return store.home / "fleets" / check_name(self.tenant, "tenant") / name

    def note(self, store: Store) -> None:
        if not (file := self._file(store)).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, msgspec.json.encode(self))

    def forget(self, store: Store) -> None:
        (file := self._file(store)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it has run on another fleet too
            file.parent.rmdir()


def uses_of_fleets(store: Store, tenant: str = "*") -> list[Use]:
    files = store.home.glob(f"fleets/{tenant}/[!.]*")
    return sorted(msgspec.json.decode(each.read_bytes(), type=Use) for each in files)


def check_erasable(store: Store, tenant: str, *, force: bool) -> list[Run]:
    runs = store.runs(check_name(tenant, "tenant"))
    if live := [run.id for run in runs if run.ended is None]:
        raise UsageError(f"{tenant} has runs that are still going: {some(live)}; stop them first")
    if tenant == OWNER and not force:
        raise UsageError(f"the tenant {OWNER} is all of your own work; to erase that, add --force")
    return runs


def erase_here(store: Store, tenant: str, *, force: bool) -> dict[str, int]:
    runs = check_erasable(store, tenant, force=force)
    stored, workspaces = list(store.home.glob(f"snapshots/{tenant}/*")), named.every(store.home, tenant)
    logins = list(store.home.glob(f"logins/{tenant}/*.json"))
    for folder in stored:
        snapshots.remove(folder)
    for workspace in workspaces:
        workspace.remove()
    Templates(store.home).erase(tenant)
    for kind in _BY_TENANT.split():
        if (folder := store.home / kind / tenant).exists():
            discard_folder(folder)
    for project in {run.project for run in runs if run.project}:
        Originals(store.home, project).erase()
    for run in runs:
        store.remove(run)
    store.database.forget_removed()
    return {"run": len(runs), "snapshot": len(stored), "workspace": len(workspaces), "login": len(logins)}


def erase(store: Store, tenant: str, *, force: bool) -> dict[str, int]:
    """It never reports a tenant as erased while a fleet still has its work."""
    erased = erase_here(store, tenant, force=force)
    if uses := uses_of_fleets(store, tenant):
        command = ["fumehood", "fleet", "erase", uses[0].address, tenant, "--store", uses[0].shelf]
        raise UsageError(
            f"{tenant} is erased on this machine, but has also run on a fleet; "
            f"`{shlex.join(command + ['--force'] * force)}` erases it from that one's store and nodes"
        )
    return erased


def erase_tenant(tenant: str) -> dict[str, int]:
    """Erase a tenant's runs, changes, snapshots, named workspaces and logins. Returns how many of each."""
    return erase(open_store(), tenant, force=False)
