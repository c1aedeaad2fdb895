"""A tool, and a set of tools at work on one sandbox."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast, get_type_hints

import msgspec

from fumehood.errors import BrowserError, FumehoodError, UsageError
from fumehood.text import one_line
from fumehood.workflows.toolkit.output import Reply, joined, labelled

if TYPE_CHECKING:
    from fumehood.sandbox.asynchronous import AsyncSandbox

Function = Callable[..., Awaitable[Reply]]
Progress = Callable[[str], object]
_LONGEST_ERROR = 1000
_MOST_REFUSALS = 5
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


class Tool:
    """Named, described and typed by its function, whose first parameter takes the `Toolbox`."""

    def __init__(self, function: Function, *, read_only: bool = False) -> None:
        self.function = function
        self.name = function.__name__
        self.description = " ".join((function.__doc__ or "").split())
        self.read_only = read_only

    @cached_property
    def arguments(self) -> type[msgspec.Struct]:
        hints = get_type_hints(self.function, include_extras=True)
        fields = [
            (each.name, hints[each.name], msgspec.NODEFAULT if each.default is each.empty else each.default)
            for each in list(inspect.signature(self.function).parameters.values())[1:]
        ]
        return msgspec.defstruct(self.name, fields, kw_only=True, forbid_unknown_fields=True)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """A model reads this on every turn, so it holds only what the model cannot guess."""
        whole = msgspec.json.schema(self.arguments)["$defs"][self.name]
        properties = {name: _compact(each) for name, each in whole["properties"].items()}
        required = {"required": whole["required"]} if whole["required"] else {}
        return {"type": "object", "properties": properties, **required}

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Models write null for what they leave out, and "5" for 5."""
        present = {name: value for name, value in given.items() if value is not None}
        try:
            parsed = msgspec.json.decode(msgspec.json.encode(present), type=self.arguments, strict=False)
            return msgspec.structs.asdict(parsed)
        except UnicodeEncodeError:
            raise UsageError("the text holds half of a surrogate pair; send whole characters") from None
        except msgspec.ValidationError as error:
            problem = str(error).replace("Object ", "the call ").replace("$.", "")
            takes = ", ".join(self.schema["properties"]) or "no arguments"
            raise UsageError(f"{problem}. {self.name} takes {takes}; see its schema") from None


def _compact(schema: dict[str, Any]) -> dict[str, Any]:
    kinds = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    if len(kinds) == 1:
        schema = kinds[0] | {key: value for key, value in schema.items() if key != "anyOf"}
    if "enum" in schema and all(isinstance(each, str) for each in schema["enum"]):
        schema = {"type": "string"} | schema  # some providers refuse a property that has no type
    dropped = (
        "minimum",
        "maximum",
        "exclusiveMinimum",
        "minLength",
        *["default"] * (not schema.get("default")),
    )
    return {key: value for key, value in schema.items() if key not in dropped}


def tool(*, read_only: bool = False) -> Callable[[Function], Tool]:
    return lambda function: Tool(function, read_only=read_only)


def report(status: str) -> None:
    """Say how the present call is getting on, to whoever has asked."""
    if listener := _progress.get():
        listener(one_line(status))


class Toolbox:
    """These tools and no others, over a sandbox that the caller starts and closes."""

    def __init__(self, box: AsyncSandbox, tools: Iterable[Tool]) -> None:
        self.box = box
        self.tools = {each.name: each for each in tools}
        self.others: set[AsyncSandbox] = set()  # that its tools have started for the calls under way
        self._kept: dict[object, object] = {}
        self._denials = box.job.denials
        self._refusals: dict[tuple[str, str], int] = {}

    def kept[T](self, make: Callable[[Toolbox], T]) -> T:
        """What tools keep from call to call: `make(toolbox)`, made once."""
        if make not in self._kept:
            self._kept[make] = make(self)
        return cast(T, self._kept[make])

    def named(self, name: str) -> Tool:
        if name not in self.tools:
            raise UsageError(f"there is no tool {name[:80]!r}; the tools are {', '.join(self.tools)}")
        return self.tools[name]

    async def call(self, name: str, arguments: Mapping[str, Any], progress: Progress | None = None) -> Reply:
        """What goes wrong is a reply too, which says what to try. Cancelling this ends the work."""
        listening = _progress.set(progress)
        try:
            chosen = self.named(name)
            reply = await chosen.function(self, **chosen.checked(arguments))
        except FumehoodError as error:
            reply = failure(error, self.box.job.masker.text(str(error)))
        finally:
            _progress.reset(listening)
        return msgspec.structs.replace(reply, text=joined(reply.text, await self._newly_refused()))

    async def _newly_refused(self) -> str:
        """Installers and pages hide the gateway's own explanation, and a model would only try again."""
        if self._denials == self.box.job.denials or not self.box.is_open:
            return ""
        self._denials, lines = self.box.job.denials, []
        for each in await asyncio.shield(self.box.refusals()):
            if each.count > self._refusals.get(key := (each.action, each.reason), 0):
                self._refusals[key] = each.count
                remedy = f" (to allow it: {each.remedy})" if each.remedy else ""
                lines.append(one_line(f"{each.action[:120]}: {each.reason}{remedy}", 500))
        told = labelled("\n".join(lines[-_MOST_REFUSALS:]), "the refused requests")
        return f"The policy refused these. Only the user can allow them: ask, or do without.\n{told}" * bool(
            lines
        )


def failure(error: FumehoodError, message: str = "") -> Reply:
    text = one_line(message or str(error), _LONGEST_ERROR)
    if isinstance(error, BrowserError):  # it may quote the page
        return Reply(f"The browser could not do that:\n{labelled(text, 'the browser')}", failed=True)
    return Reply(f"Error: {text}", failed=True)
