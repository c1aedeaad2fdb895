"""The bodies of the API that are not a call's arguments, and how any body is written and read."""

import base64
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from fumehood.gateway.approvals import Answer, Approval
from fumehood.sandbox.remote.problems import Problem

Name = Annotated[str, msgspec.Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$")]
Right = Literal["run", "approve", "metrics"]
LARGEST_BODY = 64 << 20  # of JSON; files and projects are streamed
_PIECE = 3 << 18  # a multiple of three, so that its base64 needs no padding
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"  # for the description
_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}  # a timeout may be one; NaN is read as null


def pieces(value: object) -> Iterator[bytes]:
    """JSON by the standard library, which can spell a file's name that is not UTF-8.

    It is one piece unless it holds long bytes, as a command's output can be. Those are never spelled whole.
    """
    long: list[bytes] = []
    mark = os.urandom(16).hex()

    def spelled(data: bytes) -> str:
        if len(data) <= _PIECE:
            return base64.b64encode(data).decode()
        long.append(data)
        return mark

    plain = msgspec.to_builtins(value, builtin_types=(bytes,))
    first, *rest = json.dumps(plain, separators=(",", ":"), default=spelled).encode().split(mark.encode())
    yield first
    for data, after in zip(long, rest, strict=True):
        yield from (base64.b64encode(data[at : at + _PIECE]) for at in range(0, len(data), _PIECE))
        yield after


def dumps(value: object) -> bytes:
    return b"".join(pieces(value))


def whole_if_possible(text: str) -> float:
    """To JSON Schema 1.0 is an integer, and some languages cannot write it otherwise."""
    number = float(text)
    return int(number) if number.is_integer() else number


def loads[T](body: bytes | bytearray, kind: type[T], parse_float: Callable[[str], float] = float) -> T:
    """Raises ValueError."""
    try:
        return msgspec.convert(
            json.loads(body, parse_float=parse_float, parse_constant=_INFINITIES.get), kind
        )
    except RecursionError, OverflowError:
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
    attended: bool = False  # the client answers approvals, so they wait for it
    idle: Annotated[float, msgspec.Meta(ge=1)] | None = None  # seconds without a request that end it


class Status(msgspec.Struct):
    """A sandbox. `ended` says why it has ended, if it has."""

    id: str
    title: str
    ended: Problem | None
    private: list[str]
    approvals: list[Approval]
    nearby: list[str] = []  # what it has reached on the server's machine or private network


class Identity(msgspec.Struct):
    tenant: str
    rights: list[Right]
    expires: float | None


class Watch(msgspec.Struct, forbid_unknown_fields=True):
    """Wait up to `seconds` for the sandbox's end, or for an approval whose id is not in `known`."""

    seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0
    known: list[str] = []


class Closing(msgspec.Struct, forbid_unknown_fields=True):
    exit_code: Annotated[int, msgspec.Meta(ge=-255, le=255)] | None = None


class Stopping(msgspec.Struct, forbid_unknown_fields=True):
    revoke: bool = True


class Verdict(msgspec.Struct, forbid_unknown_fields=True):
    """With "run", others like it may go too."""

    answer: Answer


class Binary(msgspec.Struct, forbid_unknown_fields=True):
    """Bytes, where text could stand too."""

    base64: Annotated[bytes, msgspec.Meta(extra_json_schema={"pattern": _BASE64})]


class ProcessHandle(msgspec.Struct):
    handle: int


class PageHandle(msgspec.Struct):
    handle: int
    url: str
    status: int | None


class State(msgspec.Struct, omit_defaults=True):
    """What a call may have changed, beside its result."""

    ended: Problem | None = None
    page: PageHandle | None = None
    private: list[str] = []
    nearby: list[str] = []


class Failure(Problem, omit_defaults=True):
    """Why a request failed. `error` is for programs, and `message` for people."""

    state: State | None = None
