"""What `decide` is asked, and what it answers."""

import re
from typing import Any, Literal

import msgspec

from fumehood.policy import hosts
from fumehood.policy.packages import Locked, Package
from fumehood.policy.payload import Payload
from fumehood.policy.presets import Endpoint

Compartment = Literal["code", "browser"]
Verdict = Literal["allow", "ask", "deny"]
WORKSPACE_SOURCE = "the workspace"
REQUEST_SOURCE = "request"


class PageContext(msgspec.Struct, frozen=True):
    """What the browser knows of an action."""

    origin: str  # the tab's
    frame_origin: str  # of the document that started it
    resource: str  # as Chromium names it: Document, Image, Fetch, Ping
    takes_payment: bool  # a card's details were typed into that frame
    login: str  # whose saved login the browser has
    tab: str
    screenshot: str = ""


class ModelCall(msgspec.Struct, frozen=True):
    name: str  # with its provider
    local: bool  # the prompt stays on this machine
    named: bool  # the owner chose it


class SavedCall(msgspec.Struct, frozen=True):
    version: int
    sha256: str
    approved: bool
    nested: bool  # another saved tool calls it


class Action(msgspec.Struct, frozen=True, kw_only=True):
    """One effect on the outside. `host` is in canonical form; for a host tool or a saved one it is the tool's name."""

    kind: Literal["http", "tunnel", "host_port", "tool", "browser", "model", "saved_tool"]
    compartment: Compartment = "code"
    host: str
    port: int = 0
    scheme: str = ""
    method: str = ""
    target: str = ""  # the path and the query
    headers: tuple[tuple[bytes, bytes], ...] = ()
    has_body: bool = False
    content_type: str = ""
    upgrade: bool = False
    overridden: bool = False  # a header or a query field names another method or path
    other_name: str | None = None  # a Host header that differs from what was dialled
    payload: Payload | None = None  # once the body has been read, if the decision needs it
    arguments: dict[str, Any] = {}  # a tool's, or a permission's
    permission: str = ""  # of a browser action that is no request
    page: PageContext | None = None
    model: ModelCall | None = None
    saved: SavedCall | None = None
    secrets: tuple[str, ...] = ()  # the typed secrets that a browser's request holds

    # Known later, when the same action is put to `decide` again.
    address: str | None = None
    own_address: bool = False  # the address is this machine's
    own_port: bool = False  # and fumehood itself listens on that port
    approved: frozenset[str] = frozenset()  # the reasons that the owner has said yes to
    under_way: bool = False  # it has been counted, and now more bytes want to pass
    reply_type: str | None = None

    @property
    def is_read(self) -> bool:
        """By its form. A service's list can say otherwise."""
        return self.method in ("GET", "HEAD", "OPTIONS") and not (
            self.has_body or self.upgrade or self.overridden
        )

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def origin(self) -> str:
        if self.kind == "tool":
            return f"the tool {self.host}"
        if self.saved:
            return f"the saved tool {self.host}@{self.saved.version}"
        port = None if self.port == hosts.WEB_PORTS.get(self.scheme) else self.port
        return (f"{self.scheme}://" if self.scheme else "") + hosts.authority(self.host, port)

    @property
    def line(self) -> str:
        """With the body's hash, this tells whether a write is the same one again."""
        return f"{self.method} {self.origin}{self.target}"

    def __str__(self) -> str:
        if self.method:
            return f"{self.method} {self.origin}{self.path}"
        if self.model:
            return f"a call of the model {self.model.name}"
        if self.saved:
            return f"a run of {self.origin}"
        if self.permission:
            return f"{self.permission} on {self.origin}"
        return f"a call of {self.origin}" if self.kind == "tool" else f"a connection to {self.origin}"


class Spent(msgspec.Struct):
    requests: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    tokens: int = 0
    calls: int = 0  # of a model, that are under way


class State(msgspec.Struct, kw_only=True):
    """What a job has done so far that bears on its next action. `decide` only reads it."""

    holds_files: bool = False
    private: set[str] = set()  # where private data has come from: origins, tools, the workspace
    nearby: set[str] = set()  # what it has reached on the owner's machine or private network
    grants: set[str] = set()
    spent: dict[str, Spent] = {}  # by a service's origin; "" has the job's total
    unknown: dict[
        str, dict[str, str]
    ] = {}  # writes of unknown outcome: line -> body's hash -> idempotency key
    signed_in: dict[str, set[str]] = {}  # origin -> the origins of the same login
    typed: dict[
        str, str
    ] = {}  # secret -> the origin at which it was typed, until a request has carried it there
    scripted: set[str] = set()  # origins on which the agent has run script
    locked: Locked = Locked()
    request: str = ""  # the user's own words
    given: dict[str, set[object]] = {}  # the values that tools have returned, by source
    frozen: bool = False
    dry_run: bool = False
    supervised: bool = False
    local_only: bool = False

    def vouched(self, source: str, value: object) -> bool:
        if source != REQUEST_SOURCE:
            return value in self.given.get(source, ())
        # As a whole word: neither bob@a.example nor a.example may pass for bob@a.example.org.
        text = str(value)
        pattern = rf"(?<![\w@.+/-]){re.escape(text)}(?![\w@+/-]|[.,]\w)"
        return bool(text.strip()) and text in self.request and bool(re.search(pattern, self.request))


class Remedy(msgspec.Struct, frozen=True, omit_defaults=True):
    """The narrowest addition to a list in the policy that would allow an action."""

    key: str  # such as network.allow
    value: Any
    also: Remedy | None = None

    def parts(self) -> list[Remedy]:
        return [Remedy(self.key, self.value), *(self.also.parts() if self.also else ())]

    def __str__(self) -> str:
        section, _, key = self.key.rpartition(".")
        line = f"{key} = [{toml(self.value)}] under [{section}]"
        flag = _FLAGS.get(self.key)
        return (f"{flag} {self.value}, or {line}" if flag else line) + (
            f"; and {self.also}" if self.also else ""
        )


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    return (
        f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else msgspec.json.encode(value).decode()
    )


_FLAGS = {
    "network.allow": "--allow",
    "network.write": "--allow-write",
    "network.host_ports": "--host-port",
    "network.presets": "--preset",
}


class Ask(msgspec.Struct, frozen=True):
    """One reason to ask. An action can have several, and a yes covers only those that were shown."""

    rule: str
    reason: str
    remedy: Remedy | None = None
    grant: str | None = None  # what a yes for the rest of the run would stand for, if one may be given


class Decision(msgspec.Struct, frozen=True):
    verdict: Verdict
    rule: str
    reason: str
    remedy: Remedy | None = None
    asks: tuple[Ask, ...] = ()
    writes: bool = False  # it may change something outside
    signs_in: bool = False
    package: Package | None = None
    scrub: Endpoint | None = None  # the request goes only with this preset's headers and queries

    @property
    def allowed(self) -> bool:
        return self.verdict == "allow"


def asking(ask: Ask, *, writes: bool) -> Decision:
    return Decision("ask", ask.rule, ask.reason, ask.remedy, (ask,), writes)
