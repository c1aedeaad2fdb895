"""A request's head, as the action that the policy judges."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fumehood.gateway.messages import BadMessage, Head
from fumehood.policy import hosts
from fumehood.policy.actions import Action, Compartment
from fumehood.policy.model import Policy
from fumehood.policy.payload import Payload
from fumehood.policy.services import Service

_ABSOLUTE = re.compile(r"(https?)://([^/?#@]+)([^#]*)", re.IGNORECASE)
# Some servers take an underscore for a hyphen.
_OVERRIDE = re.compile(
    rb"x[-_](http[-_]method([-_]override)?|method[-_]override|(original|rewrite|override|forwarded)[-_](ur[il]|path|prefix|method|host))"
)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


def service_at(policies: Sequence[Policy], host: str, port: int) -> Service | None:
    named = (policy.service_at(host, port) for policy in policies if policy.services)
    return next((each[1] for each in named if each), None)


def action_of(
    head: Head, policies: Sequence[Policy], compartment: Compartment, origin: Origin | None
) -> Action:
    """With no `origin`, the request names its own."""
    target = head.target.decode("latin-1")
    named = []
    try:
        if match := _ABSOLUTE.fullmatch(target):
            scheme = match[1].lower()
            named.append(hosts.parse_authority(match[2], hosts.WEB_PORTS[scheme]))
            origin = origin or Origin(scheme, *named[0])
            target = match[3] if match[3].startswith("/") else "/" + match[3]
        # TRACE would echo the headers that the gateway adds.
        if origin is None or not target.startswith("/") or "#" in target or head.method == "TRACE":
            raise BadMessage("its method or target is not one that the gateway passes")
        if b"host" in head.values:
            named.append(hosts.parse_authority(head.values[b"host"].decode("latin-1"), origin.port))
    except ValueError as error:
        raise BadMessage(str(error)) from None
    is_local = hosts.is_localhost(origin.host)
    service = service_at(policies, origin.host, origin.port) if is_local else None
    others = (name for name in named if name != origin[1:] and not (service and service.url.governs(*name)))
    query = target.partition("?")[2]
    return Action(
        kind="host_port" if is_local and not service else "http",
        compartment=compartment,
        scheme=origin.scheme,
        host=service.url.host if service else origin.host,
        port=origin.port,
        method=head.method,
        target=target,
        headers=tuple(head.passed_on()),
        has_body=bool(head.length(0)),
        content_type=head.values.get(b"content-type", b"").decode("latin-1"),
        upgrade=head.wants_websocket,
        overridden=any(map(_OVERRIDE.fullmatch, head.values))
        or (
            ("ethod" in query.lower() or "%" in query)
            and Payload(query, "", b"").overrides_method(in_body=False)
        ),
        other_name=next((hosts.authority(*name) for name in others), None),
    )
