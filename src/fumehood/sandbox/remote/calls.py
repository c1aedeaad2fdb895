"""The one table of calls. Routes, their description and the client's methods all come from it.

A call's arguments and result are read from its method's signature, so the interface is written once.
"""

import base64
import functools
import inspect
import json
import operator
import os
import types
import typing
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from fumehood.browser.acting import Point
from fumehood.browser.controls import Control
from fumehood.browser.downloads import Download
from fumehood.browser.observation import Match, Observation
from fumehood.errors import UsageError
from fumehood.lookup.results import Hit, Inspection, Mode
from fumehood.lookup.skills import Skill
from fumehood.sandbox import options
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.browsing import AsyncBrowser
from fumehood.sandbox.files import AsyncFiles
from fumehood.sandbox.page import AsyncMouse, AsyncPage
from fumehood.sandbox.process import AsyncOutput, AsyncProcess
from fumehood.sandbox.remote.wire import Binary, PageHandle, ProcessHandle, State
from fumehood.sandbox.skills import AsyncSkills
from fumehood.saved.snapshots import Snapshot

# By place below a sandbox's address. A method that takes a path or a port of the host must never be listed.
_TABLE: dict[str, tuple[type, str]] = {
    "": (
        AsyncSandbox,
        "exec spawn python interrupt search inspect wait_for_port snapshot rollback mount pause resume",
    ),
    "/files": (AsyncFiles, "list stat exists mkdir remove"),
    "/skills": (AsyncSkills, "list problems load save remove"),
    "/processes/{handle}": (AsyncProcess, "wait kill signal write close_stdin resize"),
    "/processes/{handle}/stdout": (AsyncOutput, "read"),
    "/processes/{handle}/stderr": (AsyncOutput, "read"),
    "/browser": (AsyncBrowser, "open pages downloads save_login"),
    "/pages/{handle}": (
        AsyncPage,
        """goto back observe find controls problems screenshot click fill type select check press hover
        scroll drag upload download wait evaluate read_clipboard write_clipboard close""",
    ),
    "/pages/{handle}/mouse": (AsyncMouse, "click move down up wheel"),
}
# What the methods name in quotes, to keep their own imports light.
_NOT_IMPORTED: dict[str, Any] = {"Point": Point, "Mode": Mode} | {
    kind.__name__: kind for kind in (Control, Download, Hit, Inspection, Match, Observation, Skill)
}
_HANDLES: dict[Any, Any] = {AsyncProcess: ProcessHandle, AsyncPage: PageHandle}


def _travelling(hint: Any) -> Any:
    """The type in which a value of this type is sent."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint == options.Environment | None:  # a name alone must never be looked up on the server
        return dict[str, str] | None
    if origin in (typing.Union, types.UnionType):
        kept = (each for each in parts if each is not Snapshot and typing.get_origin(each) is not os.PathLike)
        return functools.reduce(
            operator.or_, (Binary if each is bytes else _travelling(each) for each in kept)
        )
    if origin and origin not in (typing.Literal, typing.Annotated):
        return origin[tuple(map(_travelling, parts))]
    return _HANDLES.get(hint, hint)


def _sendable(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Snapshot):
        return value.id
    if isinstance(value, Iterable):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


def sendable(given: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(given, default=_sendable).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"this cannot be sent to a server: {error}; use text, numbers and lists") from None


def _received(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item.base64 if isinstance(item, Binary) else item for key, item in value.items()}
    return value.base64 if isinstance(value, Binary) else value


class Call:
    def __init__(self, place: str, kind: type, name: str) -> None:
        self.place = place
        self.kind = kind
        self.name = name
        self.method: Callable[..., Any] = getattr(kind, name)
        self.title = kind.__name__.removeprefix("Async") + name.title().replace("_", "")
        self._signature = inspect.signature(self.method, annotation_format=Format.STRING)
        self._parameters = list(self._signature.parameters.values())[1:]

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.method, localns=_NOT_IMPORTED, format=Format.FORWARDREF)
        return {name: _travelling(hint) for name, hint in hints.items()}

    @functools.cached_property
    def arguments(self) -> type[msgspec.Struct]:
        fields: list[tuple[str, Any, Any]] = [
            (each.name, types.GenericAlias(list, self._hints[each.name]), [])
            if each.kind is each.VAR_POSITIONAL
            else (
                each.name,
                self._hints[each.name],
                msgspec.NODEFAULT if each.default is each.empty else each.default,
            )
            for each in self._parameters
        ]
        return msgspec.defstruct(self.title, fields, kw_only=True, forbid_unknown_fields=True)

    @functools.cached_property
    def reply(self) -> Any:
        return msgspec.defstruct(f"{self.title}Reply", [("result", self._hints["return"]), ("state", State)])

    def pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        given = dict(list(self._signature.bind(None, *args, **kwargs).arguments.items())[1:])
        if "env" in given:
            given["env"] = options.environment(given["env"])
        return sendable(given)

    async def perform(self, target: object, arguments: msgspec.Struct) -> Any:
        given = {name: _received(value) for name, value in msgspec.structs.asdict(arguments).items()}
        bound = inspect.BoundArguments(self._signature, {"self": target} | given)
        return await self.method(*bound.args, **bound.kwargs)


CALLS = [Call(place, kind, name) for place, (kind, names) in _TABLE.items() for name in names.split()]
