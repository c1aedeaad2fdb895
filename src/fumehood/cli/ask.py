"""`fumehood ask`."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from fumehood.agents.blocking import blocking
from fumehood.agents.conversation import Conversation, Event
from fumehood.cli import summary
from fumehood.cli.flags import chosen_policy, dashboard_flag, open_dashboard, project_folder, sandbox_flags
from fumehood.cli.output import say, show
from fumehood.cli.prompt import Console
from fumehood.cli.run import model_flags
from fumehood.cli.terminal import is_interactive
from fumehood.errors import UsageError
from fumehood.record.store import Store
from fumehood.text import one_line


def _typed() -> Iterator[str]:
    say("ask about the policy's services; an empty line ends the conversation")
    with contextlib.suppress(EOFError):
        while question := input("> ").strip():
            yield question


def _tell(event: Event) -> None:
    """Only the answer goes to standard output. No line of the model's can pass for an approval's."""
    if event.type == "answer":
        show(event.text)
    elif event.type == "call":
        about = [str(event.arguments.get(key) or "") for key in ("service", "operation", "name", "url")]
        say(one_line(" ".join([event.tool, *filter(None, about)])))
    elif event.type in ("model", "text"):
        say(f"{'model' if event.type == 'model' else 'the model says'}: {one_line(event.text, 400)}")
    elif event.type == "approval" and event.approval and not os.isatty(2):
        say(f"{event.text} waits for `fumehood approve {event.approval.id}`")
    elif event.type == "error":
        say(event.text)


async def _turn(chat: Conversation, question: str, agent: bool) -> bool:
    async for event in chat.ask(question):
        if agent:
            click.echo(json.dumps(msgspec.to_builtins(event)))
        else:
            _tell(event)
    return event.type == "answer"


@click.command("ask")
@click.argument("question", required=False)
@click.option("--max-steps", metavar="N", type=int, help="The model's turns for each question. Default: 30.")
@click.option("--agent", is_flag=True, help="Print each event as a line of JSON.")
@model_flags
@dashboard_flag
@sandbox_flags
def ask_command(
    question: str | None, agent: bool, policy: str | None, workspace: str | None, **flags: Any
) -> int:
    """Have a model answer with the policy's services and the saved tools. With no QUESTION, hold a conversation.

    Exit codes: 0 answered, 2 error. The time limit is 300 s for each question unless given.
    """
    import asyncio

    if question is None and not is_interactive():
        raise UsageError('there is no terminal to talk at; give the question: fumehood ask "QUESTION"')
    chosen, console = chosen_policy(policy, project_folder(workspace)), Console.if_there()
    flags["approver"] = console.ask if console else None
    open_dashboard(flags)
    chat = Conversation(chosen, progress=say, **flags)
    if console:
        console.pending = blocking(chat.box.approvals)
    code = 2
    blocking(chat.start)()
    try:
        for each in _typed() if question is None else [question]:
            code = 0 if asyncio.run(_turn(chat, each, agent)) else 2
            if not chat.box.is_open:
                break
        else:
            code = 0 if question is None else code
    finally:
        blocking(chat.close)(exit_code=code)
    for line in summary.after(store := Store(), store.find(chat.id)):
        say(line)
    return code
