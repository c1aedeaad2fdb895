"""The protocol's side of the tools, for every revision and transport."""

import asyncio
import contextlib
from importlib.metadata import version
from typing import Any

import mcp.types as types
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from fumehood.errors import UsageError
from fumehood.mcp.attendance import Attendance, Context, Result, result_of
from fumehood.mcp.bench import Bench
from fumehood.mcp.calls import GRACE_SECONDS, Call, Calls, fingerprint
from fumehood.workflows.toolkit.definition import failure
from fumehood.workflows.tools import Tool

BROKEN = "fumehood.broken"  # in an HTTP request's scope: an Event, set if its client has gone


def listed(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(read_only_hint=True) if tool.read_only else None
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.schema, annotations=hints
    )


def _name_of(context: Context) -> str:
    """What tells one HTTP request from all others. Without a session, ids do not: each client counts from one."""
    headers = context.request.headers if context.request else {}
    if key := headers.get("idempotency-key"):
        return f"key {key}"
    return f"session {session} {context.request_id!r}" if (session := headers.get("mcp-session-id")) else ""


def _is_broken(context: Context) -> bool:
    return bool(context.request and context.request.scope[BROKEN].is_set())


class Service:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._calls = Calls()
        self.server: Server[Any] = Server(
            "fumehood",
            version=version("fumehood"),
            instructions=bench.instructions,
            on_list_tools=self._list,
            on_call_tool=self._call,
            get_tool_input_schema=lambda _: None,  # no argument travels in a header
        )
        self.server.middleware.clear()  # its one entry is telemetry

    async def _list(self, context: Context, _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[listed(each) for each in self._bench.toolbox.tools.values()])

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> Result:
        try:
            tool = self._bench.toolbox.named(params.name)
        except UsageError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        try:
            call = self._find(context, params)
        except UsageError as error:
            return result_of(failure(error))
        may_break = bool(context.request and not tool.read_only)
        attendance, stop_after = Attendance(context, call, self._bench), None
        call.owed = may_break  # the client may know of a break before we do
        call.join()
        try:
            await self._bench.answer(call, params.input_responses or {})
            result = await attendance.wait()
            call.owed = True
            call.delivered |= attendance.delivers and not (may_break and _is_broken(context))
            return result
        except asyncio.CancelledError:
            call.owed = may_break and _is_broken(context)
            stop_after = GRACE_SECONDS * call.owed
            self._bench.ask_again(call)
            raise
        finally:
            call.leave(stop_after)
            if attendance.delivers and not (may_break or call.rounds):
                self._calls.forget(call)

    def _find(self, context: Context, params: types.CallToolRequestParams) -> Call:
        """The call that this request starts, goes on with, or repeats."""
        arguments, name = params.arguments or {}, _name_of(context)
        key = fingerprint(params.name, arguments)
        if params.request_state is not None:
            if call := self._calls.named(key, params.request_state):
                return call
            raise UsageError("this continues a call that is not known here, so nothing ran; send it anew")
        if call := self._calls.named(key, name):
            self._bench.ask_again(call)
            return call
        if not name.startswith("key ") and (call := self._calls.owed(key)):
            call.resent = True
            self._bench.ask_again(call)
        else:
            call = self._calls.start(key, lambda call: self._bench.run(call, params.name, arguments))
        call.names |= {name} - {""}
        return call

    async def aclose(self) -> None:
        await self._calls.close()


def serving(bench: Bench) -> contextlib.aclosing[Service]:
    return contextlib.aclosing(Service(bench))
