"""Erases a tenant from the shelf, and from a node. Every function blocks."""

import contextlib
import hashlib
import os
from pathlib import Path

from fumehood.fleet import stock
from fumehood.fleet.shelf import Shelf
from fumehood.record.store import Store
from fumehood.sandbox.erasure import Use, check_erasable, erase, erase_here
from fumehood.saved.templates import Templates


def _notice(tenant: str) -> str:
    """Where the shelf tells the nodes that were away, and where each keeps the last notice that it has obeyed."""
    return f"erased/{hashlib.sha256(tenant.encode()).hexdigest()}"


def on_shelf(shelf: Shelf, tenant: str, stamp: str) -> dict[str, int]:
    shelf.put(_notice(tenant), stamp.encode())
    names = {Path(key).name for key in shelf.keys(f"tenants/{tenant}")}
    runs = {name for name in names if not name.startswith(stock.TEMPLATE)}
    stock.remove_unnamed(shelf, {name.removeprefix(stock.TEMPLATE) for name in names - runs})
    snapshots = stock.snapshot_ids(shelf, tenant)
    for run in runs:
        shelf.remove_folder(f"records/{run}")
    shelf.remove_folder(f"snapshots/{tenant}")
    shelf.remove_folder(f"tenants/{tenant}")  # last, so that a second try finds what the first has left
    return {"run": len(runs), "snapshot": len(snapshots)}


def on_shelf_and_here(
    shelf: Shelf, store: Store, address: str, tenant: str, stamp: str = "", *, force: bool
) -> dict[str, int]:
    """`stamp` is what the nodes were told. Without one, each of them finds the notice if it ever comes back."""
    check_erasable(store, tenant, force=force)
    erased = on_shelf(shelf, tenant, stamp or os.urandom(8).hex())
    Use(tenant, address, shelf.place).forget(store)
    erase(store, tenant, force=force)
    return erased


def on_node(store: Store, tenant: str, stamp: str) -> None:
    erase_here(store, tenant, force=True)
    stock.drop_templates(store.home, lambda each: each.about.tenant == tenant)
    (obeyed := store.home / _notice(tenant)).parent.mkdir(exist_ok=True)
    obeyed.write_text(stamp)


def obey(shelf: Shelf, store: Store, tenant: str) -> None:
    obeyed = store.home / _notice(tenant)
    if (stamp := shelf.get(_notice(tenant))) and not (obeyed.exists() and obeyed.read_bytes() == stamp):
        on_node(store, tenant, stamp.decode())


def catch_up(shelf: Shelf, store: Store) -> None:
    """Before a node takes its first sandbox."""
    tenants = {run.tenant for run in store.runs()}
    tenants |= {each.about.tenant for each in Templates(store.home).every(lambda _: None)}
    with contextlib.suppress(FileNotFoundError):
        tenants |= set(os.listdir(store.home / "snapshots"))
    for tenant in tenants:
        obey(shelf, store, tenant)
