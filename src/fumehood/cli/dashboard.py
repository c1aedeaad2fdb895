"""`fumehood dashboard`, and `--dashboard`."""

import signal
import threading
from typing import Any

import click

from fumehood.cli.flags import chosen_policy, project_folder
from fumehood.cli.output import say
from fumehood.errors import UsageError

PORT = 4477


@click.command("dashboard")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=PORT, help=f"Default: {PORT}. 0 takes a free one."
)
@click.option("--policy", metavar="FILE", help="For the chat, in place of fumehood.toml.")
@click.option(
    "--model", metavar="NAME", help="For the chat: auto (the default), ollama/NAME, anthropic/NAME, ..."
)
@click.option("--local-only", is_flag=True, help="Forbid the chat hosted models.")
def dashboard_command(port: int, policy: str | None, **flags: Any) -> None:
    """Watch, approve and stop every run of yours, in your browser."""
    from fumehood.dashboard.app import Dashboard
    from fumehood.dashboard.chat import chat_routes

    folder = project_folder(None)
    chat = chat_routes(lambda: chosen_policy(policy, folder), flags)
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: stopped.set())
    with Dashboard(port, [chat]) as dashboard:
        say(f"the dashboard is at {dashboard.link()}")
        say("whoever has that link can approve. Ctrl-C ends the dashboard, and leaves other runs going")
        stopped.wait()


def beside_this_command() -> None:
    """Until the command ends."""
    from fumehood.dashboard.app import Dashboard

    try:
        dashboard = Dashboard(PORT)
    except UsageError:
        dashboard = Dashboard()
    context = click.get_current_context()
    context.with_resource(dashboard)
    context.call_on_close(dashboard.linger)
    say(f"watch this run at {dashboard.link('this')}")
