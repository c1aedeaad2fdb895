"""E2B's network rules, as one more policy beside the tenant's. So they can only narrow it."""

from typing import Annotated, Any

import msgspec

from fumehood.policy.hosts import HostPattern
from fumehood.server.e2b.wire import Json, Message, Refusal, unsupported

_EVERYTHING = ("0.0.0.0/0", "::/0")
_MOST_RULES = 10_000


class Rules(Message):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")
    allow_public_traffic: bool | None = None
    mask_request_host: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9.:${}_-]{1,255}\Z")] | None = None
    rules: Any = None
    egress_proxy: Any = None
    dns_servers: Any = None
    https_ports: Any = None
    expose_localhost_ports: bool | None = None

    def network(self) -> Json:
        """As a client's policy says it. Neither key grants anything."""
        self._check()
        allowed, denied = self.allow_out or [], self.deny_out or []
        is_closed = self.allow_internet_access is False or any(each in _EVERYTHING for each in denied)
        only, deny = _hosts(allowed), _hosts(denied)
        is_open = any(each in _EVERYTHING for each in allowed) or not allowed
        return ({"deny": deny} if deny else {}) | ({} if is_open and not is_closed else {"only": only})

    def _check(self) -> None:
        if len(self.allow_out or []) + len(self.deny_out or []) > _MOST_RULES:
            raise Refusal(400, f"there are over {_MOST_RULES:,} network rules; use patterns such as *.a.test")
        if self.rules:
            raise unsupported("take a client's request transforms", "add a service to the tenant's policy")
        if self.egress_proxy or self.dns_servers:
            raise unsupported(
                "take a client's proxy or DNS servers", "the server's owner chooses the way out"
            )
        if self.https_ports:
            raise unsupported("speak TLS to a port inside", "serve plain HTTP there")
        if self.expose_localhost_ports is False:
            raise unsupported("hide only the ports that listen on loopback", "turn allow_public_traffic off")

    def shown(self) -> Json:
        names = ("allowOut", "denyOut", "allowPublicTraffic", "maskRequestHost")
        return {k: v for k, v in msgspec.to_builtins(self).items() if k in names and v is not None}


def _hosts(entries: list[str]) -> list[str]:
    found = []
    for entry in (each for each in entries if each not in _EVERYTHING):
        host = entry.removesuffix("/128" if ":" in entry else "/32")
        if "/" in host:
            raise unsupported(
                f"filter by the range {entry[:80]!r}", "name hosts, single addresses or 0.0.0.0/0"
            )
        try:
            found.append(str(HostPattern.parse(host)))
        except ValueError as error:
            raise Refusal(400, f"network: {error}") from None
    return found
