"""`fumehood diff`, `apply` and `discard`."""

import math
import sys
from pathlib import Path
from typing import Unpack

import click

from fumehood.cli import summary
from fumehood.cli.output import say, show
from fumehood.errors import UsageError
from fumehood.record.store import STRANDED
from fumehood.sandbox.changes import ApplyOptions, apply_run, changed_files, undo_run
from fumehood.sandbox.results import Applied
from fumehood.sandbox.runs import open_store
from fumehood.text import count, harmless, one_line, some
from fumehood.workspace.kept import Kept

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_run_argument = click.argument("run", default="last")


def _kept(name: str) -> Kept:
    kept = _find(name)
    if (kept.store.artifacts(kept.run.id) / STRANDED).exists():
        remote = next(kept.store.events(kept.run, "run.start"))["remote_run"]
        say(
            f"its latest changes were left on a node; `fumehood fleet fetch {remote}` brings them, if it kept them"
        )
    return kept


def _find(name: str) -> Kept:
    """Here `last` is this project's last run, so that a slip cannot apply another project's."""
    store, here = open_store(), Path.cwd()
    if name != "last":
        return Kept(store, store.find(name))
    if own := next(
        (run for run in store.own_runs() if run.project and here.is_relative_to(run.project)), None
    ):
        return Kept(store, own)
    run = store.find(name)
    if run.project and not Path(run.project).is_relative_to(here):
        raise UsageError(
            f"this project has no run; the last is {run.id}, in {one_line(run.project)}. Name it by its id"
        )
    return Kept(store, run)


def _others_waiting(kept: Kept) -> str:
    """So that an empty `last` is not taken to mean that earlier work is lost."""
    runs = kept.store.own_runs()
    waiting = [run.id for run in runs if run.changes == "pending" and run.project == kept.run.project]
    return f"; changes wait in {some(waiting)}" if waiting and kept.run.id not in waiting else ""


@click.command("diff")
@_run_argument
@click.option("--stat", is_flag=True, help="List the files alone.")
def diff_command(run: str, stat: bool) -> None:
    """Show a run's file changes as a patch. RUN is an id, a unique prefix, or last."""
    show_diff(_kept(run), stat=stat)


def show_diff(kept: Kept, *, stat: bool = False) -> None:
    changes = kept.changes()
    if changes.unmasked and not stat:
        say(
            "the run's secrets were lost with its owner, so the files are only named. To read them masked, "
            f"run `fumehood exec --resume {kept.run.id} -- true` with its policy, then `fumehood diff last`"
        )
    if not changes.files:
        say(f"run {kept.run.id} changed no files{_others_waiting(kept)}")
    elif stat:
        for file in changed_files(changes, kept.blobs):
            show(
                f"{file.kind:8}  "
                + " -> ".join(one_line(each, 4096) for each in (file.source, file.path) if each)
            )
    elif sys.stdout.isatty():
        for piece in kept.patch(binary=0):
            text = harmless(piece.decode(errors="backslashreplace"))
            heading = text.startswith("diff ") or text.count("\n+++ ") == 1
            click.secho(text, nl=False, bold=heading, fg=None if heading else _COLOURS.get(text[0]))
    else:
        sys.stdout.buffer.writelines(kept.patch(binary=math.inf))


@click.command("apply")
@click.argument("run")
@click.option("--include", metavar="PATH", multiple=True, help="Also bring the ignored files at this path.")
@click.option("--skip", metavar="PATH", multiple=True, help="Leave the changes at this path waiting.")
@click.option("--commits/--no-commits", default=True, help="Bring the run's commits as a branch, or not.")
@click.option("--markers", is_flag=True, help="Write conflicts in text files between markers, as git does.")
@click.option("--undo", is_flag=True, help="Take the run's changes out again, and keep your edits.")
def apply_command(run: str, undo: bool, **options: Unpack[ApplyOptions]) -> None:
    """Bring a run's changes into the project, merged with your own edits: all of them, or none."""
    kept = _kept(run)
    if not undo:
        return apply_and_tell(kept, **options)
    skip = options.pop("skip", ())
    if not options.pop("commits", True) or any(options.values()):
        raise UsageError("--undo takes --skip and no other option")
    undone = undo_run(kept, skip)
    say(f"undid changes to {count(len(undone.files), 'file')} in {one_line(kept.run.project or '')}")
    if undone.branches:
        say(f"removed the branch {some(undone.branches)}")
    return _tell_details(undone)


def apply_and_tell(kept: Kept, **options: Unpack[ApplyOptions]) -> None:
    name = kept.run.id
    try:
        applied = apply_run(kept, **options)
    except KeyboardInterrupt:
        say(
            f"interrupted. An apply that had begun to write finishes all the same; see fumehood runs show {name}"
        )
        raise
    if applied.files:
        place = f"{count(len(applied.files), 'file')} in {one_line(kept.run.project or '')}"
        say(f"applied changes to {place}. To take them back: fumehood apply --undo {name}")
    elif not applied:
        say(f"run {name} has nothing new to apply{_others_waiting(kept)}")
    _tell_details(applied)
    for line in summary.beside_the_files(kept.store, kept.run, ignored=not options.get("include")):
        say(line)
    if kept.run.changes == "pending":
        say(f"the rest waits. Next: fumehood apply {name} or discard {name}")


def _tell_details(applied: Applied) -> None:
    if applied.merged:
        say(f"merged with your own edits: {some(applied.merged)}")
    if applied.followed:
        say(f"followed your renames: {some([f'{old} -> {new}' for old, new in applied.followed.items()])}")
    if applied.marked:
        say(f"resolve the conflicts between <<<<<<< and >>>>>>> in: {some(applied.marked, 100)}")
    for note in applied.notes:
        say(note)


@click.command("discard")
@click.argument("run")
def discard_command(run: str) -> None:
    """Drop a run's changes, and what it kept for --resume. Its record stays."""
    discard_and_tell(_kept(run))


def discard_and_tell(kept: Kept) -> None:
    was_waiting, files = kept.run.changes == "pending", count(kept.run.changed_files, "file")
    if not kept.discard():
        say(f"run {kept.run.id} has no changes waiting")
    elif not was_waiting:
        say(f"run {kept.run.id} had no changes waiting; dropped the rest that it kept")
    elif kept.receipts():
        say(f"discarded what was waiting; what was applied stays, until fumehood apply --undo {kept.run.id}")
    else:
        say(f"discarded changes to {files}")
