"""Puts approvals to the person at the client. The desk holds them, and takes one answer for each."""

import contextlib
from collections.abc import Iterable

import mcp.types as types
import msgspec

from fumehood.errors import ApprovalError
from fumehood.gateway.approvals import Answer, Approval, described
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import on_loop
from fumehood.text import count, one_line

_ANSWERS: dict[str, Answer] = {"no": "no", "yes, once": "yes", "yes, for the rest of the run": "run"}


def can_elicit(client: types.ClientCapabilities | None) -> bool:
    modes = client.elicitation if client else None
    return modes is not None and (modes.form is not None or modes.url is None)


def form(approval: Approval) -> types.ElicitRequestFormParams:
    """It has a field and no default, because some clients accept an empty form by themselves."""
    choices = [words for words, meaning in _ANSWERS.items() if meaning != "run" or approval.for_run]
    # Some clients show three lines and fold the rest.
    top = [
        f"The sandbox waits for your approval: {one_line(approval.action, 300)}",
        f"It has {count(len(approval.fields), 'field')}. If they are cut here, `fumehood approvals` shows them.",
    ]
    return types.ElicitRequestFormParams(
        message="\n".join([*top, *described(msgspec.to_builtins(approval))]),
        requested_schema={
            "type": "object",
            "properties": {"allow": {"type": "string", "title": "Allow it?", "enum": choices}},
            "required": ["allow"],
        },
    )


@on_loop
async def answer(box: AsyncSandbox, approval: str, result: object) -> None:
    """A form that was dismissed, or left empty, answers nothing: `fumehood approve` still can."""
    if not isinstance(result, types.ElicitResult) or result.action == "cancel":
        return
    meaning = _ANSWERS.get("no" if result.action == "decline" else str((result.content or {}).get("allow")))
    if meaning:
        with contextlib.suppress(ApprovalError):  # it is another sandbox's, was answered, or has lapsed
            box._session.boundary.desk.answer(approval, meaning, "MCP client")


def _briefly(approval: Approval) -> str:
    host = one_line(approval.host, 260)
    return f"a request to {host}" if approval.method else f"an action on {host}"


def waiting(approvals: Iterable[Approval]) -> str:
    """Of what the sandbox wrote, this has only the host's name."""
    return "\n".join(
        f"Waiting for the user's approval of {_briefly(each)}. They can see it with `fumehood approvals`, "
        f"and answer with `fumehood approve {each.id}` or `fumehood deny {each.id}`."
        for each in approvals
    )
