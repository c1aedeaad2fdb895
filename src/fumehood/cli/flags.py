"""The flags that every command which starts a sandbox shares."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from fumehood.errors import UsageError
from fumehood.policy.model import Policy
from fumehood.record.store import Store
from fumehood.record.trust import trusted_policy

_POLICY_FLAGS = (
    click.option("--policy", metavar="FILE", help="Use and trust this file in place of fumehood.toml."),
    click.option("--workspace", metavar="DIR", help="The project. Default: the current folder."),
    click.option("--allow", metavar="HOST", multiple=True, help="Let the sandbox read from a host."),
    click.option(
        "--allow-write", metavar="HOST", multiple=True, help="Let it read from and write to a host."
    ),
    click.option(
        "--preset", metavar="NAME", multiple=True, help="Let it install: python, node, rust, go, github."
    ),
    click.option(
        "--host-port", metavar="PORT", type=int, multiple=True, help="Let it reach this machine's port."
    ),
)
_SANDBOX_FLAGS = (
    click.option(
        "--publish", metavar="[HOST_PORT:]PORT", multiple=True, help="Reach a port inside from here."
    ),
    click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or pass yours."),
    click.option("--memory", metavar="SIZE", help="The memory limit, such as 4GiB."),
    click.option("--timeout", metavar="SECONDS", help="The time limit; also 10m, 2h or none."),
    click.option("--dry-run", is_flag=True, help="Record each write to the outside, and send none."),
    click.option("--supervised", is_flag=True, help="Ask before each write to the outside."),
    click.option("--template", metavar="NAME", help="Start from a stored template."),
    click.option("--snapshot", metavar="ID", help="Start from a snapshot."),
    click.option("--named-workspace", metavar="NAME", help="Work in a folder that outlives the run."),
    click.option("--resume", metavar="RUN", help="Go on from a run's files, dependencies and HOME."),
    click.option("--tenant", metavar="NAME", help="Whose run, logins, snapshots and workspaces these are."),
    click.option("--isolation", metavar="TIER", help="The wall: process, gvisor or vm."),
)
dashboard_flag = click.option("--dashboard", is_flag=True, help="Watch, approve and stop it in your browser.")


def open_dashboard(flags: dict[str, Any]) -> None:
    """Takes --dashboard out of the flags. Call it once they have their approver."""
    if flags.pop("dashboard"):
        from fumehood.cli.dashboard import beside_this_command

        beside_this_command()
        flags["approver"] = flags.get("approver") or (lambda _: "later")


def policy_flags[F: Callable[..., Any]](command: F) -> F:
    for flag in reversed(_POLICY_FLAGS):
        command = flag(command)
    return command


def sandbox_flags[F: Callable[..., Any]](command: F) -> F:
    for flag in reversed(_SANDBOX_FLAGS):
        command = flag(command)
    return policy_flags(command)


def project_folder(workspace: str | None) -> str:
    try:
        return os.path.abspath(workspace or ".")
    except FileNotFoundError:
        raise UsageError("the current folder no longer exists; go to one that does") from None


def project_for(workspace: str | None, flags: Mapping[str, Any]) -> str | None:
    """A snapshot, a named workspace or a run brings its own files; then the current folder is not the project."""
    has_own = (
        flags.get("snapshot") or flags.get("named_workspace") or flags.get("resume") not in (None, "last")
    )
    return None if has_own and workspace is None else project_folder(workspace)


def chosen_policy(file: str | None, folder: str) -> Policy:
    return trusted_policy(Store(), folder) if file is None else Policy.load(file)


upload_flag = click.option(
    "--upload", is_flag=True, help="Send the masked run to the server that `fumehood connect` has named."
)


def uploader(flags: dict[str, Any]) -> Callable[[str], None]:
    """Takes --upload out of the flags. The function is for a run that has ended."""
    if not flags.pop("upload"):
        return lambda _: None
    from fumehood.cli.connect import target

    return target(local_only=bool(flags.get("local_only"))).send_after
