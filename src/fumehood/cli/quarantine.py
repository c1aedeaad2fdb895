"""`fumehood quarantine`: media that a model had seen when it was denied something."""

import click
import msgspec

from fumehood.cli.output import say, show_json, table
from fumehood.media.quarantine import Quarantine
from fumehood.record.home import state_home
from fumehood.text import count


@click.group("quarantine")
def quarantine_command() -> None:
    """List and release media tied to a denied action."""


@quarantine_command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each item's folder.")
def list_held(as_json: bool) -> None:
    """List what is held, newest first."""
    quarantine = Quarantine(state_home())
    held = quarantine.all()
    if as_json:
        return show_json(
            [
                msgspec.structs.asdict(each)
                | {"id": each.id, "path": str(quarantine.place(each.tenant, each.id))}
                for each in held
            ]
        )
    if not held:
        return say("nothing is in quarantine")
    return table(
        ("ID", "RUN", "TENANT", "SOURCE", "DENIED"),
        ((e.id, e.run, e.tenant, e.source, e.action) for e in held),
    )


@quarantine_command.command("release")
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
def release(ids: tuple[str, ...]) -> None:
    """Let these be attached again, and delete the held copies."""
    quarantine = Quarantine(state_home())
    found = {quarantine.find(prefix) for prefix in ids}
    for held in found:
        quarantine.remove(held)
    say(f"released {count(len(found), 'item')}")
