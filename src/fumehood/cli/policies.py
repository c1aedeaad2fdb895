"""`fumehood init`, `trust` and `policy`."""

import os
from typing import Any

import click

from fumehood.cli import drafts, starter, terminal
from fumehood.cli.app import NO
from fumehood.cli.flags import policy_flags, project_folder
from fumehood.cli.output import say, show, show_json
from fumehood.errors import PolicyError, UsageError
from fumehood.gateway.upstream import Upstream
from fumehood.policy.actions import State
from fumehood.policy.decide import decide
from fumehood.policy.described import action_of
from fumehood.policy.grants import grants
from fumehood.policy.model import FILE_NAME, Policy
from fumehood.record.freeze import is_frozen
from fumehood.record.store import Store
from fumehood.record.trust import find_policy, is_trusted, trust
from fumehood.sandbox.options import settings
from fumehood.workspace.copy import shared_volumes


def _show_grants(policy: Policy) -> None:
    for line in grants(policy) or [
        "do nothing beyond the defaults: no network, and a private copy of the project"
    ]:
        show(f"  - {line}")


def _named_or_found(path: str) -> Policy:
    policy = find_policy(os.path.abspath(path)) if os.path.isdir(path) else Policy.load(os.path.abspath(path))
    if policy is None:
        raise PolicyError(f"there is no {FILE_NAME} in {os.path.abspath(path)}; `fumehood init` writes one")
    Upstream([policy])  # reads the files that it names
    shared_volumes(policy, None, Store().home)
    return policy


@click.command("init")
@click.option("--postgres/--no-postgres", default=None, help="Give each sandbox a throwaway PostgreSQL.")
@click.option("--dump", metavar="FILE", help="Seed that database from this dump.")
def init_command(postgres: bool | None, dump: str | None) -> None:
    """Write a fumehood.toml that fits this project, and trust it."""
    if postgres is None and not dump and not os.path.lexists(FILE_NAME) and starter.uses_postgres():
        offer = (
            "This project uses PostgreSQL. Each sandbox can have a throwaway one, in place of a port to yours"
        )
        if not terminal.is_interactive():
            say(f"{offer}: remove {FILE_NAME}, and run `fumehood init --postgres [--dump FILE]`")
        elif postgres := click.confirm(f"{offer}. Set that up?", default=True, err=True):
            dump = click.prompt("A dump to seed it from, if any", default="", show_default=False, err=True)
    text = starter.starter(postgres=bool(postgres or dump), dump=dump)
    try:
        with open(FILE_NAME, "x") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{FILE_NAME} exists already; edit it, then run `fumehood trust`") from None
    trust(Store(), policy := _named_or_found("."))
    show(f"Wrote and trusted {FILE_NAME}. It lets a sandbox:")
    _show_grants(policy)


@click.command("trust")
@click.argument("path", required=False)
def trust_command(path: str | None) -> None:
    """Accept a project's fumehood.toml, as it is now and where it is now.

    Given a Markdown test or a folder, also accept the origins that its tests and variable files name.
    """
    place = path or "."
    has_policy = find_policy(os.path.abspath(place)) if os.path.isdir(place) else not place.endswith(".md")
    tests = {}
    if (path and os.path.isdir(place)) or not has_policy:
        from fumehood.agents.plan import trust_path

        tests = trust_path(place)
    for name, claims in tests.items():
        show(f"Trusted {name}. It may:")
        for claim in claims or ["reach only what the command line and the policy name"]:
            show(f"  - {claim}")
    if has_policy or not tests:
        trust(Store(), policy := _named_or_found(place))
        show(f"Trusted {policy.source}. It lets a sandbox:")
        _show_grants(policy)


@click.group("policy")
def policy_command() -> None:
    """Check a policy, and ask what it would decide."""


policy_command.add_command(drafts.suggest)
policy_command.add_command(drafts.from_openapi)


@policy_command.command("check")
@click.argument("path", default=".")
@click.option("--policy", "named", metavar="FILE", help="The same as PATH.")
def check(path: str, named: str | None) -> None:
    """Check a policy file, and list what it grants."""
    policy = _named_or_found(named or path)
    trusted = "trusted" if is_trusted(Store(), policy) else "not trusted"
    show(f"{policy.source} is valid, and {trusted}. It lets a sandbox:")
    _show_grants(policy)


@policy_command.command("explain")
@click.argument("method")
@click.argument("url")
@policy_flags
@click.option("--body", metavar="JSON", default="", help="The request's body.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def explain(
    method: str, url: str, body: str, policy: str | None, workspace: str | None, as_json: bool, **flags: Any
) -> int:
    """Say what the gateway would decide about a request, and why. Nothing is sent or looked up."""
    folder = project_folder(workspace)
    found = find_policy(folder) if policy is None else Policy.load(policy)
    if found and policy is None and not is_trusted(Store(), found):
        say(f"{found.source} is not trusted yet, so no run would use it; see `fumehood trust`")
    whole = settings(found, flags).policy  # type: ignore[arg-type]
    action = action_of(whole, method.upper(), url, body)
    decision = decide(
        [whole], State(holds_files=bool(os.listdir(folder)), frozen=is_frozen(Store().home)), action
    )
    if as_json:
        answer = {"decision": decision.verdict, "rule": decision.rule, "reason": decision.reason}
        show_json(answer | {"host": action.host, "remedy": decision.remedy})
    else:
        show(f"{decision.verdict}: {action}\n  rule: {decision.rule}\n  reason: {decision.reason}")
        if decision.remedy:
            show(f"  to allow it: {decision.remedy}")
    return 0 if decision.allowed else NO
