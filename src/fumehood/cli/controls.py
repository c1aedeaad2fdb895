"""`fumehood approvals`, `approve`, `deny`, `stop` and `freeze`. Light on imports, because `stop` is urgent."""

from typing import Any

import click

from fumehood.cli.app import NO
from fumehood.cli.output import say, show, show_json
from fumehood.errors import ApprovalError, SandboxError, UsageError
from fumehood.gateway.approvals import described
from fumehood.record.control import Call, end_by_force, live_runs, stop_all_marker
from fumehood.record.freeze import is_frozen, set_frozen
from fumehood.record.home import state_home
from fumehood.text import count, one_line


def _pending() -> list[dict[str, Any]]:
    home, found = state_home(), []
    for call in [Call(home, run, do="list") for run in live_runs(home)]:
        try:
            found += (call.reply() or {}).get("approvals", [])
        except SandboxError as error:
            say(str(error))
    return found


@click.command("approvals")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def approvals_command(as_json: bool) -> None:
    """Show the actions that wait for your answer, in every run."""
    pending = _pending()
    if as_json:
        return show_json(pending)
    for approval in pending:
        show("\n".join(described(approval)) + "\n")
    return say("answer with `fumehood approve ID` or `fumehood deny ID`" if pending else "nothing is waiting")


def _answer(name: str, answer: str) -> str:
    matching = [each for each in _pending() if name and each["id"].startswith(name)]
    if len(matching) != 1:
        problem = "more than one approval starts with" if matching else "no approval is waiting as"
        raise ApprovalError(f"{problem} {one_line(name)!r}; `fumehood approvals` shows them")
    reply = Call(state_home(), matching[0]["run"], do="answer", id=matching[0]["id"], answer=answer).reply()
    if reply is None or "error" in reply:
        raise ApprovalError(reply["error"] if reply else "its run has ended")
    return str(reply["approval"]["action"])


@click.command("approve")
@click.argument("approval", metavar="ID")
@click.option("--for-run", is_flag=True, help="Also others like it, for the rest of the run.")
def approve_command(approval: str, for_run: bool) -> None:
    """Let a waiting action go, once."""
    say(f"approved {_answer(approval, 'run' if for_run else 'yes')}{', and others like it' * for_run}")


@click.command("deny")
@click.argument("approval", metavar="ID")
def deny_command(approval: str) -> None:
    """Refuse a waiting action."""
    say(f"denied {_answer(approval, 'no')}")


def _named(name: str, live: list[str]) -> str:
    if len(matching := [run for run in live if name and run.startswith(name)]) == 1:
        return matching[0]
    from fumehood.record.store import Store

    return Store().find(name).id


@click.command("stop")
@click.argument("run", required=False)
@click.option("--all", "everything", is_flag=True, help="Every run of yours.")
def stop_command(run: str | None, everything: bool) -> int:
    """Cut a run off, end its processes and revoke its secrets. Its record and changes are kept."""
    if (run is not None) == everything:
        raise UsageError("name one run, or use --all")
    home, code = state_home(), 0
    if everything:
        stop_all_marker(home).touch()
    live = live_runs(home)
    calls = [Call(home, each, do="stop") for each in (live if run is None else [_named(run, live)])]
    for call in calls:
        call.wake_owner()
    stopped = []
    for call in calls:
        try:
            stopped += [call] if call.reply() else []
        except SandboxError as error:
            end_by_force(home, call.run)
            say(
                f"{error}. Its sandbox has been ended by force; its secrets are not revoked until the owner answers"
            )
            code = NO
    say(f"stopped {count(len(stopped), 'run')}" if stopped or everything else "that run is not going")
    for call in stopped:
        for name, problem in (call.reply(patiently=True) or {}).get("revoked", {}).items():
            say(f"{name} was NOT revoked: {problem}" if problem else f"revoked {name}")
            code = NO if problem else code
    return code if stopped or everything else NO


@click.command("freeze")
@click.option("--lift", is_flag=True, help="End the freeze.")
@click.option("--status", is_flag=True, help="Only say whether there is one.")
def freeze_command(lift: bool, status: bool) -> int:
    """Deny writes, tunnels and host ports in every run, now and later, until it is lifted."""
    home = state_home()
    if not status:
        set_frozen(home, not lift)
    frozen = is_frozen(home)
    say(
        "writes are frozen in every run; `fumehood freeze --lift` ends that"
        if frozen
        else "writes are not frozen"
    )
    return NO if status and not frozen else 0
