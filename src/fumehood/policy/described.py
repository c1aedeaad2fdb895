"""The action that a request would be, from its method and address alone."""

import os

import msgspec

from fumehood.errors import UsageError
from fumehood.policy import hosts
from fumehood.policy.actions import Action
from fumehood.policy.decide import is_tunnelled
from fumehood.policy.model import Policy
from fumehood.policy.payload import Payload


def action_of(policy: Policy, method: str, url: str, body: str) -> Action:
    scheme, found, rest = url.partition("://")
    scheme, rest = (scheme.lower(), rest) if found else ("https", url)
    place, target = (
        (rest + "/")[: (end := min(f"{rest}/?".index(mark) for mark in "/?"))],
        rest[end:].partition("#")[0],
    )
    upgrade, scheme = scheme in ("ws", "wss"), scheme.replace("ws", "http")
    try:
        if not method.isalpha() or (method != "CONNECT" and scheme not in hosts.WEB_PORTS):
            raise ValueError(
                "give a method and a URL, as in: GET https://example.com/, or CONNECT db.example:5432"
            )
        host, port = hosts.parse_authority(place.rpartition("@")[2], hosts.WEB_PORTS.get(scheme, 443))
    except ValueError as error:
        raise UsageError(str(error)) from None
    named = policy.service_at(host, port)
    if hosts.is_localhost(host) and not named:
        return Action(kind="host_port", host="localhost", port=port)
    raw = Action(
        kind="tunnel", host=named[1].url.host if named else host, port=port, address=policy.network.pin(host)
    )
    if method == "CONNECT" or is_tunnelled([policy], host, port):
        return raw
    target, kind = target if target.startswith("/") else f"/{target}", "application/json"
    payload = Payload(target.partition("?")[2], kind, os.fsencode(body))
    return msgspec.structs.replace(
        raw,
        kind="http",
        scheme=scheme,
        method=method,
        target=target,
        upgrade=upgrade,
        has_body=bool(body),
        content_type=kind,
        payload=payload,
    )
