"""Erases all that is stored of one tenant."""

from pathlib import Path

from fumehood.errors import UsageError
from fumehood.record.home import discard_folder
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


def fleets_of(store: Store, tenant: str) -> Path:
    """A folder with a file for each fleet on which this machine has run the tenant's work, named by its address."""
    return store.home / "fleets" / check_name(tenant, "tenant")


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
    if fleet := min(fleets_of(store, tenant).glob("*"), default=None):
        raise UsageError(
            f"{tenant} is erased on this machine, but has also run on a fleet; "
            f"`fumehood fleet erase {fleet.name} {tenant}` erases it from that one's store and nodes"
        )
    return erased


def erase_tenant(tenant: str) -> dict[str, int]:
    """Erase a tenant's runs, changes, snapshots, named workspaces and logins. Returns how many of each."""
    return erase(open_store(), tenant, force=False)
