"""`fumehood tool`: the saved tools that agents write. Host tools are another thing, and have no command."""

import sys
from typing import Any

import click
import msgspec

from fumehood.cli import summary
from fumehood.cli.flags import chosen_policy, dashboard_flag, open_dashboard, project_folder, sandbox_flags
from fumehood.cli.output import say, show, show_json, table, when
from fumehood.cli.prompt import Console
from fumehood.errors import UsageError
from fumehood.record.store import Store
from fumehood.record.tenants import OWNER
from fumehood.text import one_line
from fumehood.workflows.saved_tools.library import ToolLibrary

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_tenant_flag = click.option("--tenant", metavar="NAME", default=OWNER, help="Whose it is.")
_LONGEST_FILE = 2 << 20  # above every limit, so that those give the message


def _read(file: str) -> str:
    try:
        with open(
            sys.stdin.fileno() if file == "-" else file, encoding="utf-8-sig", closefd=file != "-"
        ) as text:
            return text.read(_LONGEST_FILE)
    except UnicodeDecodeError:
        raise UsageError(f"{one_line(file)} is not UTF-8 text; save it as UTF-8") from None


@click.group("tool")
def tool_command() -> None:
    """Save, read, run and approve the JavaScript tools that agents write."""


@tool_command.command("list")
@_tenant_flag
@_json_flag
def list_tools(tenant: str, as_json: bool) -> None:
    """The newest version of each."""
    tools = ToolLibrary(tenant).list()
    if as_json:
        show_json(
            [
                {key: value for key, value in msgspec.to_builtins(each).items() if key != "code"}
                for each in tools
            ]
        )
    elif tools:
        rows = (
            (each.name, each.version, each.approved_version or "", when(each.saved), each.description)
            for each in tools
        )
        table(["NAME", "VERSION", "APPROVED", "SAVED", "DESCRIPTION"], rows)
    else:
        say("there are no saved tools; `fumehood tool save NAME FILE` makes one")


@tool_command.command("show")
@click.argument("name", metavar="NAME[@VERSION]")
@_tenant_flag
@_json_flag
def show_tool(name: str, tenant: str, as_json: bool) -> None:
    """Print a version's code."""
    tool = (library := ToolLibrary(tenant)).get(name)
    if as_json:
        return show_json(
            msgspec.to_builtins(tool) | {"sha256": tool.sha256, "versions": library.versions(name)}
        )
    by = f" by run {tool.run}" * bool(tool.run)
    say(f"{tool.label}, {'approved' if tool.approved else 'not approved'}, saved {when(tool.saved)}{by}")
    if tool.description:
        say(f"its description: {one_line(tool.description, len(tool.description))}")
    if tool.private and not tool.approved:
        say(f"that run held private data from {', '.join(tool.private)}")
    return show(tool.code.removesuffix("\n"))


@tool_command.command("save")
@click.argument("name")
@click.argument("file")
@click.option("--description", default="", metavar="TEXT", help="What it does, and its arguments.")
@_tenant_flag
def save_tool(name: str, file: str, description: str, tenant: str) -> None:
    """Save FILE, or - for standard input, as the next version. It is the body of an async function of args and api."""
    show(ToolLibrary(tenant).save(name, _read(file), description).label)


@tool_command.command("approve")
@click.argument("name", metavar="NAME@VERSION")
@click.option("--revoke", is_flag=True, help="Take the approval back.")
@_tenant_flag
def approve_tool(name: str, revoke: bool, tenant: str) -> None:
    """Let other tools call this version, and no other. Its requests are still decided one by one."""
    if revoke:
        ToolLibrary(tenant).revoke(name)
        say(f"no version of {name.partition('@')[0]} is approved now")
    else:
        say(f"{ToolLibrary(tenant).approve(name).label} is approved; no other version of it is")


@tool_command.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_tenant_flag
def remove_tools(names: tuple[str, ...], tenant: str) -> None:
    """Remove tools, with all their versions."""
    for name in names:
        ToolLibrary(tenant).remove(name)
        say(f"removed {name}")


@tool_command.command("run")
@click.argument("name", metavar="NAME[@VERSION]")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--runner-port", metavar="PORT", type=int, help="For the runner page. Default: a free one.")
@_json_flag
@dashboard_flag
@sandbox_flags
def run_tool(
    name: str,
    arguments: str,
    runner_port: int | None,
    as_json: bool,
    policy: str | None,
    workspace: str | None,
    **flags: Any,
) -> int:
    """Run a tool with these arguments, or - for standard input, and print its value.

    Exit codes: 0 done, 1 it did not finish or was refused, 2 error.
    """
    from fumehood.sandbox.blocking import Sandbox
    from fumehood.workflows.saved_tools.sdk import SavedTools

    try:
        args = msgspec.json.decode(_read("-") if arguments == "-" else arguments)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"""the arguments are not JSON: {one_line(str(error))}; write '{{"days": 7}}'"""
        ) from None
    label = ToolLibrary(flags["tenant"] or OWNER).get(name).label
    chosen, console = chosen_policy(policy, project_folder(workspace)), Console.if_there()
    flags["approver"] = console.ask if console else None
    open_dashboard(flags)
    with Sandbox(chosen, title=f"tool {label}", progress=say, **flags) as box:
        if console:
            console.pending = box.approvals
        if runner_port is not None:
            SavedTools(box).runner_url(runner_port)
        result = SavedTools(box).run(label, args)
        box.close(exit_code=int(not result.ok))
    if as_json:
        show_json(result)
    else:
        for line in result.logs:
            say(f"log: {one_line(line, len(line))}")
        for write in result.writes:
            say(f"wrote: {write}")
        if result.ok:
            show_json(result.value)
        else:
            say(f"{label} {result.status}: {one_line(result.error, 2000)}")
    for line in summary.after(store := Store(), store.find(box.id)):
        say(line)
    return int(not result.ok)
