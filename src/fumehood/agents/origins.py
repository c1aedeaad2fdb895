"""Which origins a text names, and what naming them grants."""

import re
from collections.abc import Iterable
from typing import Any

from fumehood.policy import hosts
from fumehood.policy.actions import Action, State
from fumehood.policy.decide import decide
from fumehood.policy.model import Policy
from fumehood.policy.services import Url

_REST = r"[^\s'\"`<>\u2018\u2019\u201c\u201d]"
_LOCAL = r"(?:localhost|127\.0\.0\.1):\d+"
# A name with no scheme counts only where it is opened: elsewhere it may be a file's, or part of an address.
_OPENED = r"(?:open|visit|(?:go|navigate|browse) to)\s+((?:[a-z0-9-]+\.)+[a-z]{2,}(?::\d+)?(?![\w@-]|\.\w)"
_NAMED = re.compile(rf"(?i)\b(https?://{_REST}+|(?<![\w./@-]){_LOCAL}{_REST}*)|\b{_OPENED}(?:/{_REST}*)?)")
FILE = re.compile(r"(?i)[^/]*\.(md|py|sh|rs|js|zip|mov|pdf|txt|csv|json|html?|png|jpe?g|docx?|xlsx?)")


def with_scheme(address: str) -> str:
    if "://" in address or address.startswith("/"):
        return address
    return ("http://" if re.match(r"localhost\b|127\.|\[::1\]", address) else "https://") + address


def addresses_in(text: str) -> list[str]:
    found = (whole or opened for whole, opened in _NAMED.findall(text) if not FILE.fullmatch(opened))
    return [with_scheme(_trimmed(each)) for each in found]


def _trimmed(address: str) -> str:
    """Without the sentence's own marks."""
    address = address.rstrip(".,;:!?")
    return address.rstrip(").,;:!?") if "(" not in address else address


def origin_of(address: str) -> Url | None:
    """In one spelling. None if it has none, or one that a value still has to complete."""
    if not (match := re.match(r"(?i)(https?://)(?:[^/?#\\]*@)?([^/?#\\]+)", address)):
        return None
    try:
        url = Url.parse(match[1] + match[2])
    except ValueError:
        return None
    return Url.parse(_reading(url).origin)


def origins_of(addresses: Iterable[str]) -> list[Url]:
    return list(dict.fromkeys(filter(None, map(origin_of, addresses))))


def _reading(url: Url) -> Action:
    kind: Any = "host_port" if url.is_local else "http"
    place: dict[str, Any] = {"scheme": url.scheme, "host": url.host, "port": url.port}
    return Action(kind=kind, compartment="browser", method="GET", target="/", **place)


def may_read(policy: Policy, url: Url) -> bool:
    return bool(policy.service_at(url.host, url.port)) or decide([policy], State(), _reading(url)).allowed


def grants(policy: Policy, own: Iterable[Url]) -> dict[str, Any]:
    """Reading and submitting. A name gets no private address, since its owner could point it at any."""
    listed = [url for url in own if not policy.service_at(url.host, url.port)]  # a service keeps its list
    outside = [url for url in listed if not url.is_local]
    ports = [url.port for url in listed if url.is_local]
    network: dict[str, list[Any]] = {
        "write": [hosts.short_authority(url.host, url.port) for url in outside],
        "internal": [hosts.authority(url.host, url.port) for url in outside if hosts.is_address(url.host)],
        "host_ports": ports,
    }
    shared = [hosts.authority(url.host, url.port) for url in listed] + [f"localhost:{port}" for port in ports]
    return {"network": network, "flow": {"share_with": list(dict.fromkeys(shared + network["write"]))}}


def for_secrets(policy: Policy, own: Iterable[Url]) -> list[str]:
    """Where a secret would cross a network in the clear, it is bound to the same site's HTTPS alone."""

    def safe(url: Url) -> str | None:
        if url.scheme == "https" or hosts.is_localhost(policy.network.pin(url.host) or url.host):
            return str(url)
        return f"https://{hosts.authority(url.host, None)}" if url.port == 80 else None

    return list(dict.fromkeys(filter(None, map(safe, own))))
