"""`fumehood snapshot`, `template` and `workspace`: the files that outlive a run."""

import math
from collections.abc import Callable
from typing import Any

import click

from fumehood.cli.flags import chosen_policy, project_folder, project_for, sandbox_flags
from fumehood.cli.output import say, show, show_json, table, when
from fumehood.errors import RecordError, UsageError
from fumehood.policy.units import Duration, Size
from fumehood.record.home import tree_size
from fumehood.record.tenants import OWNER, check_name
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.runs import open_store
from fumehood.saved import named, snapshots
from fumehood.saved.templates import Templates
from fumehood.text import count

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_filter_flag = click.option("--tenant", metavar="NAME", help="This tenant's alone.")
_tenant_flag = click.option("--tenant", metavar="NAME", default=OWNER, help="Whose it is.")
_SHOWN: dict[str, Callable[[Any], object]] = {
    "size": Size,
    "limit": Size,
    "keep": Duration,
    "names": ", ".join,
    "created": when,
    "used": when,
}


def _listing(rows: list[dict[str, Any]], damaged: list[RecordError], as_json: bool, if_none: str) -> int:
    if as_json:
        show_json(rows)
    elif rows:
        cells = (
            [_SHOWN.get(key, str)("" if value is None else value) for key, value in row.items()]
            for row in rows
        )
        table([key.upper() for key in rows[0]], cells)
    elif not damaged:
        say(if_none)
    for problem in damaged:
        say(str(problem))
    return int(bool(damaged))


@click.group("snapshot")
def snapshot_command() -> None:
    """Make, list and remove snapshots."""


@snapshot_command.command("create", context_settings={"allow_interspersed_args": False})
@sandbox_flags
@click.option("--folder", metavar="PATH", help="Of this folder alone.")
@click.argument("command", nargs=-1, metavar="[--] [COMMAND]...")
def create(
    command: tuple[str, ...], folder: str | None, policy: str | None, workspace: str | None, **flags: Any
) -> int:
    """Start a sandbox, run COMMAND if there is one, and print the id of a snapshot. Try --resume RUN."""
    chosen, project = chosen_policy(policy, project_folder(workspace)), project_for(workspace, flags)
    with Sandbox(chosen, project, title="snapshot", progress=say, **flags) as box:
        if command and (result := box.exec(command)).exit_code:
            say(f"no snapshot: the command ended with exit code {result.exit_code}\n{result.stderr[-2000:]}")
            return 1
        show(box.snapshot(folder).id)
        if project and not folder:
            box.discard()  # the snapshot has the changes
    return 0


@snapshot_command.command("list")
@_json_flag
@_filter_flag
def list_snapshots(as_json: bool, tenant: str | None) -> int:
    """List snapshots, newest first."""
    import msgspec

    damaged: list[RecordError] = []
    found = snapshots.every(open_store().home, tenant and check_name(tenant, "tenant"), damaged.append)
    rows = [msgspec.structs.asdict(each.public) for each in found]
    return _listing(
        rows,
        damaged,
        as_json,
        "there are no snapshots; make one with `fumehood snapshot create`, or box.snapshot()",
    )


@snapshot_command.command("rm")
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
def remove_snapshots(ids: tuple[str, ...]) -> None:
    """Remove snapshots."""
    home = open_store().home
    found = {snapshots.folder_of(home, each, None) for each in ids}
    for folder in found:
        snapshots.remove(folder)
    say(f"removed {count(len(found), 'snapshot')}")


@click.group("template")
def template_command() -> None:
    """Build, list and remove templates."""


@template_command.command("build")
@click.argument("name", required=False)
@click.option("--policy", metavar="FILE", help="Use and trust this file in place of fumehood.toml.")
@click.option("--workspace", metavar="DIR", help="The project. Default: the current folder.")
def build(name: str | None, policy: str | None, workspace: str | None) -> None:
    """Build the policy's [template] unless it is built, and check that its services start. NAME is for --template."""
    chosen = chosen_policy(policy, folder := project_folder(workspace))
    if not chosen.template:
        raise UsageError(f"{chosen.source} has no [template]; add one, with setup = [...]")
    chosen = chosen.widened({"template": {"name": check_name(name, "template")}} if name else {})
    with Sandbox(chosen, folder, title="check the template", progress=say) as box:
        source = box._core._session.start.source
        box.discard()
    assert source
    show(source.about.id)


@template_command.command("list")
@_json_flag
def list_templates(as_json: bool) -> int:
    """List the built templates, newest first."""
    store = Templates(open_store().home)
    names = store.names()
    damaged: list[RecordError] = []
    rows = [
        {"id": about.id, "names": [name for name, target in names.items() if target.key == about.id]}
        | {"created": about.created, "size": about.size, "run": about.run}
        for about in (each.about for each in store.every(damaged.append))
    ]
    return _listing(
        rows,
        damaged,
        as_json,
        "there are no templates; add [template] to the policy, then run `fumehood template build`",
    )


@template_command.command("rm")
@click.argument("names", nargs=-1, required=True, metavar="NAME|ID...")
def remove_templates(names: tuple[str, ...]) -> None:
    """Remove templates. One that a policy describes is built afresh at its next use."""
    for name in dict.fromkeys(names):
        Templates(open_store().home).remove(name)
    say(f"removed {count(len(set(names)), 'template')}")


@click.group("workspace")
def workspace_command() -> None:
    """List, limit and remove named workspaces."""


@workspace_command.command("list")
@_json_flag
@_filter_flag
def list_workspaces(as_json: bool, tenant: str | None) -> int:
    """List named workspaces."""
    named.sweep(home := open_store().home, now=True)
    rows, damaged = [], []
    for each in named.every(home, tenant):
        try:
            terms = each.terms
        except RecordError as error:
            damaged.append(error)
            continue
        rows.append(
            {"name": each.name, "tenant": each.tenant, "size": tree_size(each.files), "limit": terms.size}
            | {"used": terms.used, "keep": terms.keep, "run": terms.writer}
        )
    return _listing(
        rows,
        damaged,
        as_json,
        "there are no named workspaces; make one with --named-workspace NAME",
    )


@workspace_command.command("set")
@click.argument("name")
@_tenant_flag
@click.option("--size", metavar="SIZE", type=Size.parse, help="The most that it may hold.")
@click.option(
    "--keep", metavar="TIME", type=Duration.parse, help="How long it stays after its last use, or none."
)
@click.option("--forget-planted", is_flag=True, help="Stop holding its runs for earlier planted credentials.")
def set_terms(name: str, tenant: str, size: Size | None, keep: Duration | None, forget_planted: bool) -> None:
    """Change a named workspace's size limit or retention."""
    workspace = named.Named(open_store().home, tenant, name)
    with workspace.lock():
        workspace.set_terms(size, keep)
        workspace.update(planted=[] if forget_planted else None)
    kept = "until it is removed" if math.isinf(left := workspace.terms.keep) else f"for {Duration(left)}"
    say(f"{name} may hold {Size(workspace.terms.size)}, and is kept {kept}")


@workspace_command.command("rm")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@_tenant_flag
def remove_workspaces(names: tuple[str, ...], tenant: str) -> None:
    """Remove named workspaces, with all their files."""
    for name in dict.fromkeys(names):
        named.Named(open_store().home, tenant, name).remove()
    say(f"removed {count(len(set(names)), 'workspace')}")
