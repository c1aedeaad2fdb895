"""`fumehood fleet`."""

from typing import Any

import click

from fumehood.cli.output import say
from fumehood.errors import RecordError, ServerError, UsageError
from fumehood.policy.units import Size
from fumehood.sandbox.runs import open_store
from fumehood.text import count, one_line, some

_store = click.option(
    "--store", metavar="PLACE", help="s3://BUCKET/PREFIX, or a shared folder. Default: $FUMEHOOD_FLEET_STORE."
)


@click.group("fleet")
def fleet_command() -> None:
    """Sandboxes on many machines, placed by Ray."""


@fleet_command.command()
@click.argument("address")
@click.option("--join", metavar="HEAD:PORT", help="Without it, this machine is the head, on port 6379.")
@_store
@click.option(
    "--sandboxes", type=click.IntRange(0, 100_000), help="The most at once. Default: 1000, and 0 on the head."
)
@click.option(
    "--tier",
    "tiers",
    type=click.Choice(["process", "gvisor", "vm"]),
    multiple=True,
    default=["process"],
    show_default=True,
    help="One that this machine offers; repeatable.",
)
@click.option("--browser/--no-browser", default=True, help="Offer the browser, if it is installed.")
@click.option("--memory", metavar="SIZE", help="What sandboxes may reserve. Default: most of the machine's.")
@click.option("--cpus", type=click.IntRange(1), help="The same for CPUs. Default: all.")
@click.option("--open-ports", metavar="LOW-HIGH", default="", help="Of its loopback, for policies to allow.")
def start(address: str, join: str | None, sandboxes: int | None, memory: str | None, **flags: Any) -> None:
    """Make this machine a node, until it is ended. ADDRESS is the IP address at which the others reach it."""
    from fumehood.fleet import launch

    try:
        size = None if memory is None else int(Size.parse(memory))
    except ValueError as error:
        raise UsageError(f"--memory: {error}") from None
    most = 1000 * bool(join) if sandboxes is None else sandboxes
    launch.start(address, join, sandboxes=most, memory=size, **flags)


@fleet_command.command()
@click.argument("run")
@_store
def fetch(run: str, store: str | None) -> None:
    """Copy a run's record from the fleet's store to this machine, and the changes that its owner missed."""
    from fumehood.fleet import rescue
    from fumehood.fleet.shelf import Shelf

    shelf, here = Shelf(store), open_store()
    found = rescue.fetch(shelf, here, run)
    say(f"run {found.id} is here, {found.status}; `fumehood runs show {found.id}` shows it")
    if kept := rescue.changes(shelf, here, found):
        say(f"so are its changes; `fumehood diff {kept}` shows them")


@fleet_command.command()
@click.argument("address")
@click.argument("tenant")
@_store
@click.option("--gone", is_flag=True, help="Its head is gone for good: erase the store, and no node.")
@click.option("--force", is_flag=True, help="Also if the tenant is `default`, which is all of your own work.")
def erase(address: str, tenant: str, store: str | None, gone: bool, force: bool) -> None:
    """Erase a tenant from every node, from the fleet's store and from this machine. ADDRESS is the head's."""
    from fumehood.fleet import Fleet, cluster, erasure
    from fumehood.fleet.shelf import Shelf

    try:
        cluster.own_address(address)
    except ServerError as error:
        if not gone:
            raise ServerError(f"nothing was erased: {error}. If it is gone for good, add --gone") from None
    else:
        if gone:
            raise UsageError(f"{address} answers, so its nodes can be erased too; leave out --gone")
    try:
        shelf = Shelf(store, create=False)
        if gone:
            erased = erasure.on_shelf_and_here(shelf, open_store(), address, tenant, force=force)
        else:
            with Fleet(address, store=store) as fleet:
                erased = fleet.erase_tenant(tenant, force=force)
    except RecordError as error:
        remedy = f". If the store is gone for good too, run `fumehood fleet forget {address}`"
        raise RecordError(f"{error}{remedy * gone}") from None
    numbers = ", ".join(count(number, noun) for noun, number in erased.items())
    say(f"erased {tenant} from {shelf.place} ({numbers}) and from this machine")
    if gone:
        say("no node was erased: its work stays on their disks until they are wiped, or join a fleet again")
    else:
        say("and from each node that is there; one that is away keeps its copy until it comes back")


@fleet_command.command()
@click.argument("address")
@click.option(
    "--store", metavar="PLACE", help="Only the fleet that had this store, if the address is in use again."
)
def forget(address: str, store: str | None) -> None:
    """Stop counting a fleet that is gone for good, with its store, when tenants are erased. It erases nothing."""
    from fumehood.sandbox.erasure import uses_of_fleets

    here = open_store()
    uses = [each for each in uses_of_fleets(here) if each.address == address and store in (None, each.shelf)]
    if not uses:
        raise UsageError(f"this machine has run nothing on such a fleet at {one_line(address)}; check it")
    for each in uses:
        each.forget(here)
    tenants, shelves = sorted({each.tenant for each in uses}), sorted({each.shelf for each in uses})
    say(
        f"forgot {address}, and erased nothing: work of {some(tenants)} may be on its nodes and in {some(shelves)}"
    )
