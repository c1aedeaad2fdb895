"""The bodies of the API that are not a call's arguments, and how any body is written and read."""

import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from fumehood.gateway.approvals import Approval
from fumehood.sandbox.remote.problems import Problem

_T = TypeVar("_T")
Name = Annotated[str, msgspec.Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$")]
Right = Literal["run", "approve", "metrics"]
LARGEST_BODY = 64 << 20  # of JSON; files and projects are streamed


def dumps(value: object) -> bytes:
    """By the standard library, which can spell a file's name that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def loads(body: bytes | bytearray, kind: type[_T]) -> _T:
    """Raises ValueError."""
    try:
        return msgspec.convert(json.loads(body), kind)
    except (RecursionError, OverflowError):
        raise ValueError("it is nested too deeply, or holds a huge number") from None


class Order(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A new sandbox. `policy` has a policy file's sections, and can only narrow the tenant's."""

    policy: dict[str, Any] = {}
    env: dict[str, str] = {}
    title: Annotated[str, msgspec.Meta(max_length=4096)] = ""
    dry_run: bool = False
    supervised: bool = False
    record: bool = False
    viewport: Annotated[str, msgspec.Meta(pattern="^[1-9][0-9]{2,3}x[1-9][0-9]{2,3}$")] | None = None
    profile: Name | None = None
    snapshot: Name | None = None
    template: Name | None = None
    named_workspace: Name | None = None
    project: bool = False  # one will be sent, so the workspace counts as holding files
    idle: Annotated[float, msgspec.Meta(ge=1)] | None = None  # seconds without a request that end it


class Status(msgspec.Struct):
    """A sandbox. `ended` says why it has ended, if it has."""

    id: str
    title: str
    ended: Problem | None
    private: list[str]
    approvals: list[Approval]


class Identity(msgspec.Struct):
    tenant: str
    rights: list[Right]
    expires: float | None
