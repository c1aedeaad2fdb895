"""What `decide` is asked, and what it answers."""

from typing import Literal

import msgspec

from fumehood.policy import hosts
from fumehood.policy.presets import Endpoint

Compartment = Literal["code", "browser"]
Verdict = Literal["allow", "ask", "deny"]


class Action(msgspec.Struct, frozen=True, kw_only=True):
    """One effect on the outside. `host` is in canonical form."""

    kind: Literal["http", "tunnel", "host_port"]
    compartment: Compartment = "code"
    host: str
    port: int
    scheme: str = ""
    method: str = ""
    target: str = ""  # the path and the query
    carries_more: bool = False  # a body, an upgrade, or a header that overrides the method
    other_name: str | None = None  # a TLS name or Host header that differs from what was dialled
    address: str | None = None  # known once the name is allowed and resolved
    own_address: bool = False  # the address is this machine's

    @property
    def is_read(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS") and not self.carries_more

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def origin(self) -> str:
        port = None if self.port == hosts.WEB_PORTS.get(self.scheme) else self.port
        return (f"{self.scheme}://" if self.scheme else "") + hosts.authority(self.host, port)

    def __str__(self) -> str:
        return f"{self.method} {self.origin}{self.path}" if self.method else f"connect {self.origin}"


class State(msgspec.Struct, frozen=True, kw_only=True):
    """What a job has done so far that bears on its next action."""

    holds_files: bool = False


class Remedy(msgspec.Struct, frozen=True):
    """The narrowest addition to a policy that would allow an action."""

    key: str  # such as network.allow
    value: str | int | bool

    def __str__(self) -> str:
        section, _, key = self.key.rpartition(".")
        value = msgspec.json.encode(self.value if isinstance(self.value, bool) else [self.value]).decode()
        line = f"{key} = {value} under [{section}]"
        flag = _FLAGS.get(self.key)
        return f"{flag} {self.value}, or {line}" if flag else line


_FLAGS = {
    "network.allow": "--allow",
    "network.write": "--allow-write",
    "network.host_ports": "--host-port",
    "network.presets": "--preset",
}


class Decision(msgspec.Struct, frozen=True):
    verdict: Verdict
    rule: str
    reason: str
    remedy: Remedy | None = None
    scrub: Endpoint | None = None  # the request goes only with this preset's headers and queries

    @property
    def allowed(self) -> bool:
        return self.verdict == "allow"
