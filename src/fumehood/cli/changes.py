"""`fumehood diff`, `apply` and `discard`."""

import sys

import click

from fumehood.cli.output import say, show
from fumehood.sandbox.runs import open_store
from fumehood.text import count, harmless, one_line
from fumehood.workspace.kept import Kept

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_run_argument = click.argument("run", default="last")


def _kept(name: str) -> Kept:
    store = open_store()
    return Kept(store, store.find(name))


@click.command("diff")
@_run_argument
@click.option("--stat", is_flag=True, help="List the files alone.")
def diff_command(run: str, stat: bool) -> None:
    """Show a run's file changes as a patch. RUN is an id, a unique prefix, or last."""
    kept = _kept(run)
    files = kept.changes().files
    if not files:
        say(f"run {kept.run.id} changed no files")
    elif stat:
        for change in files:
            show(f"{change.kind:8}  {one_line(change.path, 4096)}")
    elif sys.stdout.isatty():
        for piece in kept.patch():
            text = harmless(piece.decode(errors="backslashreplace"))
            heading = text.startswith("diff ") or text.count("\n+++ ") == 1
            click.secho(text, nl=False, bold=heading, fg=None if heading else _COLOURS.get(text[0]))
    else:
        sys.stdout.buffer.writelines(kept.patch())


@click.command("apply")
@_run_argument
def apply_command(run: str) -> None:
    """Bring a run's file changes into the project. If you changed one of them too, nothing is written."""
    kept = _kept(run)
    if kept.run.changes == "applied":
        return say(f"the changes of run {kept.run.id} are applied already")
    if files := kept.apply().files:
        return say(f"applied changes to {count(len(files), 'file')} in {one_line(kept.run.project or '')}")
    return say(f"run {kept.run.id} changed no files")


@click.command("discard")
@click.argument("run")
def discard_command(run: str) -> None:
    """Drop a run's file changes. Its record stays."""
    kept = _kept(run)
    kept.discard()
    if kept.run.changes == "pending":
        say(f"discarded changes to {count(kept.run.changed_files, 'file')}")
    else:
        say(f"run {kept.run.id} has no changes waiting")
