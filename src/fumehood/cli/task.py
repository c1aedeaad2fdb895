"""`fumehood task`."""

from typing import IO, Any

import click

from fumehood.agents.blocking import blocking
from fumehood.agents.tasks import TaskResult, run_task
from fumehood.cli import summary
from fumehood.cli.flags import chosen_policy, project_folder, sandbox_flags, upload_flag, uploader
from fumehood.cli.output import say, show, show_json
from fumehood.cli.prompt import Console
from fumehood.cli.run import model_flags
from fumehood.errors import UsageError
from fumehood.record.store import Store
from fumehood.sandbox.asynchronous import AsyncSandbox

_LARGEST_ISSUE = 1 << 20


def _issue(file: IO[bytes] | None) -> str:
    data = file.read(_LARGEST_ISSUE + 1) if file else b""
    try:
        if len(data) <= _LARGEST_ISSUE and b"\0" not in data:
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise UsageError("--issue takes UTF-8 text of at most 1 MiB; save the file as that")


def _asking() -> dict[str, Any]:
    if not (console := Console.if_there()):
        return {}
    boxes: list[AsyncSandbox] = []
    console.pending = lambda: [each for box in boxes if box.is_open for each in blocking(box.approvals)()]
    return {"approver": console.ask, "on_start": boxes.append}


def _sum_up(result: TaskResult) -> None:
    store = Store()
    for line in summary.after(store, store.find(result.run)):
        say(line)
    if result.held and not result.pull_request:
        say(f"the review holds these changes; see `fumehood review {result.run} --quick`")
    if result.pull_request:
        say(f"the pull request is at {result.pull_request}")
    say(f"{result.status.upper()}: {result.summary}")


@click.command("task")
@click.argument("request")
@click.option("--verify", metavar="CMD", multiple=True, help="It must succeed in a fresh sandbox.")
@click.option(
    "--setup", metavar="CMD", multiple=True, help="It runs there first, as to install dependencies."
)
@click.option(
    "--verify-test", metavar="PATH", multiple=True, help="A Markdown test that must pass there too."
)
@click.option("--url", metavar="URL", help="Where those tests start. localhost is the sandbox.")
@click.option("--variables", metavar="JSON", help="Values for their {{name}}.")
@click.option(
    "--protect", metavar="GLOB", multiple=True, help="More paths to put back first; !GLOB for fewer."
)
@click.option("--baseline/--no-baseline", default=True, help="Compare with the checks without the patch.")
@click.option(
    "--issue", metavar="FILE", type=click.File("rb"), help="Somebody else's text, as data; - for stdin."
)
@click.option(
    "--harness", metavar="NAME", help="Have this agent do the work: claude, codex, opencode or cursor."
)
@click.option("--subscription", is_flag=True, help="Use the harness's sign-in on this machine.")
@click.option("--max-steps", metavar="N", type=int, help="The built-in agent's actions. Default: 200.")
@click.option("--vision", is_flag=True, help="Let the model see screenshots and plots.")
@click.option("--pr", is_flag=True, help="Open a pull request, if the checks pass and nothing is held.")
@click.option("--name", metavar="NAME", help="If the task is killed, the same command goes on with it.")
@click.option("--artifacts", metavar="DIR", help="Write the report, the patch and the video there.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, in place of the report.")
@upload_flag
@model_flags
@sandbox_flags
def task_command(
    request: str, policy: str | None, workspace: str | None, subscription: bool, as_json: bool, **flags: Any
) -> int:
    """Have an agent change the project, check its patch in a fresh sandbox, and print a report.

    Exit codes: 0 passed, 1 failed, 2 error, 3 timeout. The agent has 30 minutes unless --timeout is given.
    """
    upload = uploader(flags)
    chosen = chosen_policy(policy, project := project_folder(workspace))
    flags["issue"] = _issue(flags["issue"])
    if flags["harness"]:
        from fumehood.harness import Harness

        if flags["max_steps"] or flags["max_cost"]:
            raise UsageError(
                "--max-steps and --max-cost cannot bind a harness; use --max-tokens or --timeout"
            )
        choices = {"subscription": subscription, "max_tokens": flags["max_tokens"]}
        flags["harness"] = Harness(flags["harness"], chosen, project, **choices)
        for caveat in flags["harness"].caveats:
            say(caveat)
    elif subscription:
        raise UsageError("--subscription is a harness's sign-in; name one with --harness")
    flags |= _asking() | {"progress": say, "on_choice": lambda choice: say(f"model: {choice}")}
    result = run_task(request, chosen, project, **flags)
    show_json(result) if as_json else show(result.report.rstrip())
    _sum_up(result)
    upload(result.run)
    return result.exit_code
