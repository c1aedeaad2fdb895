"""Host tools: the owner's Python functions, which code inside calls over HTTP."""

import asyncio
import contextlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import PolicyError, ToolError, UsageError
from fumehood.gateway.messages import BadMessage
from fumehood.policy.actions import REQUEST_SOURCE, Action
from fumehood.policy.model import Policy
from fumehood.policy.payload import Payload
from fumehood.threads import call_back

if TYPE_CHECKING:
    from fumehood.gateway.judge import Judge

Function = Callable[..., Any]
_MOST_RUNNING = 16


class _Tool:
    def __init__(self, name: str, function: Function) -> None:
        if (
            not isinstance(name, str)
            or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII)
            or not callable(function)
        ):
            raise UsageError(
                f"{name!r} cannot be a tool; give named functions, or a dict of functions by name"
            )
        self.function = function
        fields: list[Any] = []
        try:
            for each in inspect.signature(function, eval_str=True).parameters.values():
                if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                    raise TypeError(f"{each} cannot be given by name")
                kind = Any if each.annotation is each.empty else each.annotation
                default = msgspec.field(default_factory=lambda value=each.default: value)  # type: ignore[misc]
                fields.append((each.name, kind) if each.default is each.empty else (each.name, kind, default))
            self.arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
            self.schema = msgspec.json.schema(self.arguments)
        except (TypeError, NameError, ValueError) as error:
            raise UsageError(f"the tool {name} needs arguments that JSON can carry: {error}") from None
        self.names = {field[0] for field in fields}


class Tools:
    def __init__(self, functions: Mapping[str, Function] | Sequence[Function], policy: Policy) -> None:
        if not isinstance(functions, Mapping):
            functions = {getattr(each, "__name__", repr(each)): each for each in functions}
        self._tools = {name: _Tool(name, function) for name, function in functions.items()}
        self._policy = policy
        self._sources: dict[
            str, list[tuple[str, str]]
        ] = {}  # by tool: each source that it feeds, and the field
        self._running = asyncio.Semaphore(_MOST_RUNNING)
        self.home: asyncio.AbstractEventLoop | None = None
        for name in self._tools.keys() & policy.tools.keys():
            for alternative in policy.tools[name].alternatives():
                for argument, condition in alternative.items():
                    self._check(name, argument, condition.sources)

    def __bool__(self) -> bool:
        return bool(self._tools)

    def _check(self, name: str, argument: str, sources: list[str]) -> None:
        place = f"{self._policy.source}: tools.{name}"
        if argument not in self._tools[name].names:
            raise PolicyError(
                f"{place}: it has no argument {argument!r}, only {', '.join(sorted(self._tools[name].names))}"
            )
        for source in set(sources) - {REQUEST_SOURCE}:
            tool, _, field = source.partition(".")
            if tool not in self._tools:
                raise PolicyError(f'{place}: {source!r} is neither "request" nor one of the tools')
            self._sources.setdefault(tool, []).append((source, field))

    def describe(self) -> dict[str, Any]:
        return {
            name: {"description": inspect.getdoc(tool.function) or "", "arguments": tool.schema}
            for name, tool in self._tools.items()
        }

    async def call(
        self, judge: Judge, request: Action, gone: asyncio.Future[None]
    ) -> tuple[int, dict[str, Any]]:
        """The status and the JSON of the reply."""
        from fumehood.gateway.writes import Write

        name = request.path.removeprefix("/")
        if name not in self._tools or request.method != "POST" or request.payload is None:
            raise BadMessage("there is no such tool; GET / lists them, and POST /NAME calls one")
        tool = self._tools[name]
        try:
            arguments = msgspec.json.decode(request.payload.body or b"{}", type=tool.arguments)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(f"the arguments do not fit the tool {name}: {error}") from None
        plain = msgspec.json.encode(arguments, enc_hook=str, order="sorted")
        payload = Payload("", "application/json", plain)
        action = Action(
            kind="tool", compartment=request.compartment, host=name, arguments=payload.json, payload=payload
        )
        async with contextlib.AsyncExitStack() as stack:
            passage = await judge.permit(action, gone, known=[])
            await stack.enter_async_context(self._running)
            await passage.sending(len(plain))
            write = stack.enter_context(Write(judge, passage)) if passage.decision.writes else None
            status, reply = await self._run(judge, action, msgspec.structs.asdict(arguments))
            if write and not gone.done():
                write.answered(status)
        if name in self._policy.tools and self._policy.tools[name].private:
            judge.mark_private(action.origin)
        for source, field in self._sources.get(name, ()):
            judge.job.remember(source, field, reply.get("result"))
        passage.receiving(len(msgspec.json.encode(reply)))
        return status, judge.job.masker.value(reply)

    async def _run(
        self, judge: Judge, action: Action, arguments: dict[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        try:
            result = await call_back(self._tools[action.host].function, self.home, **arguments)
            return 200, {"result": msgspec.json.decode(msgspec.json.encode(result))}
        except ToolError as error:
            return 422, {"error": str(error).encode(errors="replace").decode()}
        except Exception as error:  # noqa: BLE001 - the owner's code; its message may hold what the sandbox must not see
            judge.report("failure", action, reason=f"{action.origin} raised {error!r}"[:1000])
            return 500, {"error": f"{action.origin} failed with {type(error).__name__}"}
