"""`fumehood runs`: the record."""

import io
import shlex
import sys
from pathlib import Path

import click
import msgspec

from fumehood.cli import summary
from fumehood.cli.app import NO
from fumehood.cli.output import say, show, show_json, table, when
from fumehood.errors import RecordError, UsageError
from fumehood.record.refusals import refusals_of
from fumehood.record.store import Run
from fumehood.sandbox.runs import open_store
from fumehood.text import count, harmless, one_line
from fumehood.workspace.kept import Kept

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_run_argument = click.argument("run", default="last")
_MOST_COMMANDS = 20


def _outcome(run: Run) -> str:
    return run.status + ("" if run.exit_code is None else f", exit {run.exit_code}")


def _public(run: Run) -> dict[str, object]:
    return {name: value for name, value in msgspec.structs.asdict(run).items() if name != "number"}


@click.group("runs")
def runs_command() -> None:
    """Read, check, export and remove the record of runs."""


@runs_command.command("list")
@_json_flag
@click.option("--tenant", metavar="NAME", help="This tenant's alone.")
def list_runs(as_json: bool, tenant: str | None) -> None:
    """List runs, newest first."""
    runs = open_store().runs(tenant)
    if as_json:
        return show_json([_public(run) for run in runs])
    if not runs:
        return say("there are no runs yet; start one with `fumehood exec`")
    return table(
        ("RUN", "STARTED", "STATUS", "CHANGES", "PROJECT", "COMMAND"),
        (
            (
                run.id,
                when(run.started),
                _outcome(run),
                "" if run.changes == "none" else f"{run.changed_files} {run.changes}",
                Path(run.project or "").name,
                one_line(run.title, 50),
            )
            for run in runs
        ),
    )


@runs_command.command("show")
@_run_argument
@_json_flag
def show_run(run: str, as_json: bool) -> None:
    """Show what a run was given, did and was refused."""
    store = open_store()
    found = store.find(run)
    start = next(store.events(found, "run.start"), {})
    commands = [event["argv"] for event in store.events(found, "command.start")]
    if as_json:
        given = {key: start.get(key) for key in ("policy", "mounts", "limits", "enforcement", "withheld")}
        return show_json(
            _public(found) | given | {"commands": commands, "refusals": refusals_of(store, found)}
        )
    show(f"run      {found.id}\nstarted  {when(found.started)}\nstatus   {_outcome(found)}")
    show(f"project  {one_line(found.project or 'none')}")
    for name, how in start.get("enforcement", {}).items():
        if value := start["limits"][name]:
            show(f"limit    {name} {value} ({how})")
    for argv in commands[:_MOST_COMMANDS]:
        show(f"command  {one_line(shlex.join(argv))}")
    if len(commands) > _MOST_COMMANDS:
        show(f"command  and {len(commands) - _MOST_COMMANDS:,} more")
    for line in (*summary.withheld(start.get("withheld", {})), *summary.after(store, found)):
        show(line)
    return None


@runs_command.command("events")
@_run_argument
def events(run: str) -> None:
    """Print a run's events, one JSON object a line."""
    store = open_store()
    for line in store.lines(store.find(run)):
        if sys.stdout.isatty():
            click.echo(harmless(line.decode(errors="replace")))
        else:
            sys.stdout.buffer.write(line + b"\n")


@runs_command.command("verify")
@_run_argument
def verify(run: str) -> int:
    """Check a run's record and kept changes for edits and truncation."""
    store = open_store()
    found = store.find(run)
    try:
        if not (problem := store.verify(found)) and found.ended:
            Kept(store, found).verify()
    except RecordError as error:
        problem = str(error)
    if problem:
        say(f"the record of run {found.id} is not intact: {problem}")
        return NO
    show(f"run {found.id} is intact: {count(found.events, 'event')}, head {found.head}")
    return 0


@runs_command.command("export")
@_run_argument
@click.option("-o", "--output", metavar="FILE", help="Default: RUN.tar.gz.")
def export(run: str, output: str | None) -> None:
    """Write a run's summary, events and patch to a tar.gz file."""
    import tarfile
    import tempfile

    store = open_store()
    found = store.find(run)
    has_patch = found.changes in ("pending", "applied")
    members = {
        "run.json": [msgspec.json.encode(_public(found) | {"project": harmless(found.project or "")})],
        "events.jsonl": (line + b"\n" for line in store.lines(found)),
        "changes.patch": Kept(store, found).patch() if has_patch else [],
    }
    output = output or f"{found.id}.tar.gz"
    with tarfile.open(output, "x:gz") as archive:
        for name, pieces in members.items():
            with tempfile.TemporaryFile(dir=store.home) as file:
                file.writelines(pieces)
                member = tarfile.TarInfo(f"{found.id}/{name}")
                member.size, member.mtime = file.tell(), int(found.started)
                file.seek(0, io.SEEK_SET)
                archive.addfile(member, file)
    say(f"wrote {output}")


@runs_command.command("rm")
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--tenant", metavar="NAME", help="Erase all that is stored of this tenant, in place of some runs."
)
@click.option("--force", is_flag=True, help="Also if its changes were neither applied nor discarded.")
def remove(runs: tuple[str, ...], tenant: str | None, force: bool) -> None:
    """Remove runs from the record."""
    if bool(runs) == (tenant is not None):
        raise UsageError("name the runs to remove, or one --tenant")
    store = open_store()
    if tenant is not None:
        from fumehood.sandbox.erasure import erase

        erased = erase(store, tenant, force=force)
        return say(f"erased {', '.join(count(number, noun) for noun, number in erased.items())} of {tenant}")
    found = [store.find(name) for name in runs]
    for run in found:
        if run.ended is None:
            raise UsageError(f"run {run.id} is still going; remove it once it has ended")
        if store.has_waiting_changes(run) and not force:
            raise UsageError(f"run {run.id} has changes waiting; apply or discard them, or use --force")
    for run in found:
        store.remove(run)
    return say(f"removed {count(len(found), 'run')}")
