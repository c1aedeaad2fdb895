"""Tells the owner that an approval waits: by their callback, their command or their webhook."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from fumehood.errors import ApprovalError, SecretError
from fumehood.gateway import client
from fumehood.gateway.approvals import Answer, Approval, Approver, Desk
from fumehood.gateway.commands import HostCommands
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy.services import Url
from fumehood.record.recorder import Recorder
from fumehood.threads import call_back


async def answer_of(
    approver: Approver,
    home: asyncio.AbstractEventLoop | None,
    approval: Approval,
    on_failure: Callable[[str], object],
) -> Answer | None:
    """Only a plain yes is a yes. "later" leaves the approval waiting."""
    try:
        answer = await call_back(approver, home, approval)
    except Exception as error:  # noqa: BLE001 - fail closed, whatever the owner's code did
        on_failure(f"the approver raised {type(error).__name__}, which counts as no")
        answer = False
    word = answer if isinstance(answer, str) else "yes" if answer is True else "no"
    if word == "later":
        return None
    return "run" if word == "run" and approval.for_run else "yes" if word in ("yes", "run") else "no"


async def consult(
    approver: Approver,
    home: asyncio.AbstractEventLoop | None,
    desk: Desk,
    recorder: Recorder,
    approval: Approval,
) -> None:
    answer = await answer_of(approver, home, approval, lambda reason: recorder.note("failure", reason=reason))
    with contextlib.suppress(ApprovalError):  # it has lapsed meanwhile
        if answer:
            desk.answer(approval.id, answer, "approver")


async def notify(
    how: str | tuple[str, ...],
    commands: HostCommands,
    upstream: Upstream,
    recorder: Recorder,
    approval: Approval,
) -> None:
    """Of what the sandbox wrote, only the host's name goes out: a path could carry data, or markup."""
    what = (
        f"a call of the tool {approval.host}"
        if approval.kind in ("tool", "saved_tool")
        else f"{approval.method or 'a connection'} to {approval.host}"
    )
    text = f"Run {approval.run} waits for approval {approval.id}: {what}. See: fumehood approvals"
    facts = msgspec.json.encode({"text": text, "id": approval.id, "run": approval.run, "host": approval.host})
    try:
        if isinstance(how, str):
            status, _ = await client.post(
                upstream, Url.parse(how), [(b"Content-Type", b"application/json")], facts
            )
            if status >= 300:
                raise Unreachable(f"the webhook answered with status {status}")
        else:
            await call_back(commands.run, None, how, text, stdin=facts)
    except (Unreachable, SecretError) as error:
        recorder.note("failure", reason=f"notify failed: {error}")
