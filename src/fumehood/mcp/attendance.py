"""One request's wait for its call: progress, approvals, and the reply."""

import asyncio
import base64
import contextlib
import time
from typing import Any

import mcp.types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from fumehood.gateway.approvals import Approval
from fumehood.mcp import questions
from fumehood.mcp.bench import Bench
from fumehood.mcp.calls import Call
from fumehood.workflows.toolkit.output import joined
from fumehood.workflows.tools import Reply

Context = ServerRequestContext[Any]
Result = types.CallToolResult | types.InputRequiredResult
_TICK, _PROGRESS_SECONDS = 0.1, 1.0
_MOST_ROUNDS = 8  # clients give up on a call after ten rounds of questions
# With no form on their screen, the user learns of an approval from the model. Clients wait 60 s for a reply.
PATIENCE_SECONDS = 25.0
_GOES_ON = "The call goes on. Tell the user, then send the same call again for its result."
_RESENT = (
    "This is the result of the same call, sent earlier; it did not run again. Send it once more to run it."
)


def result_of(reply: Reply, *notes: str) -> types.CallToolResult:
    pictures = [
        types.ImageContent(data=base64.b64encode(each).decode(), mime_type="image/png")
        for each in reply.images
    ]
    text = types.TextContent(text=joined(reply.text, *notes))
    return types.CallToolResult(content=[text, *pictures], is_error=reply.failed)


class Attendance:
    def __init__(self, context: Context, call: Call, bench: Bench) -> None:
        self.delivers = False  # whether what `wait` returned is the call's own reply
        self._context = context
        self._call = call
        self._bench = bench
        self._elicits = bench.elicits and questions.can_elicit(context.session.client_capabilities)
        self._forms: dict[str, asyncio.Task[None]] = {}  # open at the client, by approval
        self._began = self._reported = self._unheld = time.monotonic()

    async def wait(self) -> Result:
        try:
            while True:
                await asyncio.wait([self._call.task], timeout=_TICK)
                if result := await self._look():
                    return result
                if self._call.task.done():  # only a form is left to wait for
                    await asyncio.sleep(_TICK)
        finally:
            for each in self._forms.values():
                each.cancel()

    async def _look(self) -> Result | None:
        call, pending, now = self._call, await self._bench.pending(), time.monotonic()
        if self._elicits and (asking := self._ask(pending)):
            return asking
        if call.task.done() and not self._forms:
            self.delivers = True
            return result_of(call.reply(), _RESENT * call.resent, questions.waiting(pending))
        if self._forms or not pending:
            self._unheld = now
        elif now - self._unheld > PATIENCE_SECONDS:
            return result_of(Reply(questions.waiting(pending)), _GOES_ON)
        if now - self._reported >= _PROGRESS_SECONDS:
            self._reported, status = now, questions.waiting(pending[:1]) or call.status or "Running"
            await self._context.session.report_progress(round(now - self._began, 1), message=status)
        return None

    def _ask(self, pending: list[Approval]) -> types.InputRequiredResult | None:
        """Since 2026-07-28 a server sends no requests: it returns its questions, and the call comes again."""
        call, waiting = self._call, {each.id for each in pending}
        for name in [name for name, form in self._forms.items() if form.done() or name not in waiting]:
            self._forms.pop(name).cancel()
        fresh = self._bench.unasked(pending)
        if not fresh or call.rounds >= _MOST_ROUNDS:
            return None
        self._bench.mark_asked(call, fresh)
        if self._context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._forms |= {each.id: asyncio.create_task(self._elicit(each)) for each in fresh}
            return None
        call.rounds += 1
        forms: types.InputRequests = {
            each.id: types.ElicitRequest(params=questions.form(each)) for each in fresh
        }
        return types.InputRequiredResult(input_requests=forms, request_state=call.ticket)

    async def _elicit(self, approval: Approval) -> None:
        form, context = questions.form(approval), self._context
        with contextlib.suppress(MCPError, ValidationError):  # `fumehood approve` still works
            result = await context.session.elicit_form(
                form.message, form.requested_schema, context.request_id
            )
            await self._bench.answer(self._call, {approval.id: result})
