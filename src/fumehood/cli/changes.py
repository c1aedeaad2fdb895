"""`fumehood diff`, `apply` and `discard`."""

import sys
from pathlib import Path
from typing import Unpack

import click

from fumehood.cli import summary
from fumehood.cli.output import say, show
from fumehood.errors import UsageError
from fumehood.sandbox.changes import ApplyOptions, apply_run
from fumehood.sandbox.runs import open_store
from fumehood.text import count, harmless, one_line
from fumehood.workspace.kept import Kept

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_run_argument = click.argument("run", default="last")


def _kept(name: str) -> Kept:
    """Here `last` is this project's last run, so that a slip cannot apply another project's."""
    store, here = open_store(), Path.cwd()
    if name != "last":
        return Kept(store, store.find(name))
    if own := next((run for run in store.runs() if run.project and here.is_relative_to(run.project)), None):
        return Kept(store, own)
    run = store.find(name)
    if run.project and not Path(run.project).is_relative_to(here) and (here / ".git").exists():
        raise UsageError(
            f"this project has no run; the last is {run.id}, in {one_line(run.project)}. Name it by its id"
        )
    return Kept(store, run)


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
@click.argument("run")
@click.option("--include", metavar="PATH", multiple=True, help="Also bring the ignored files at this path.")
@click.option("--skip", metavar="PATH", multiple=True, help="Leave the changes at this path waiting.")
def apply_command(run: str, **options: Unpack[ApplyOptions]) -> None:
    """Bring a run's file changes into the project. If you changed one of them too, nothing is written."""
    kept = _kept(run)
    if files := apply_run(kept, **options).files:
        say(f"applied changes to {count(len(files), 'file')} in {one_line(kept.run.project or '')}")
    else:
        say(f"run {kept.run.id} has no file changes waiting")
    for line in summary.beside_the_files(kept.store, kept.run, ignored=not options.get("include")):
        say(line)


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
