"""Proxy settings that keep an outside browser from what interception never sees.

That is WebSockets and prefetches. They are sent to a proxy that cannot exist.
"""

from collections.abc import Iterator, Sequence

from fumehood.policy import hosts
from fumehood.policy.model import Policy
from fumehood.policy.services import Url

_NOWHERE = "socks5://no-way-out.invalid:1"
_EVEN_LOOPBACK = "<-loopback>"
_LOCAL_NAMES = ("localhost", "*.localhost", "127.0.0.1", "::1")


def _places(policy: Policy) -> Iterator[tuple[str, int]]:
    """Each host and port at which a rule could let a request of the browser's go."""
    network, rules = policy.network, policy.browser
    for pattern in (*network.allow, *network.write):
        for port in [pattern.port] if pattern.port else hosts.WEB_PORTS.values():
            yield pattern.host, port
    urls = [each.url for each in (*rules.sign_in, *rules.submit, *rules.pay, *rules.upload, *rules.download)]
    urls += [service.url for service in policy.services.values()]
    urls += [Url.parse(origin) for secret in policy.secrets.values() for origin in secret.origins]
    yield from ((url.host, url.port) for url in urls)
    for port in (*network.host_ports, *(url.port for url in urls if url.is_local)):
        yield from ((name, port) for name in _LOCAL_NAMES)


def proxy_settings(policies: Sequence[Policy]) -> dict[str, str]:
    """A request must pass every policy, so any one that lists its hosts gives a fence that is wide enough."""
    closed = [each for each in policies if not each.opens_the_web and each.network.unlisted == "deny"]
    if not closed:
        # Chromium sends WebSockets, and nothing else, to a SOCKS proxy that is listed beside the web schemes' own.
        return {
            "proxyServer": f"http=direct://;https=direct://;socks={_NOWHERE}",
            "proxyBypassList": _EVEN_LOOPBACK,
        }
    places = dict.fromkeys(hosts.authority(*place) for place in _places(closed[-1]))
    direct = [f"{scheme}://{place}" for place in places for scheme in ("http", "https")]
    return {"proxyServer": _NOWHERE, "proxyBypassList": ";".join([_EVEN_LOOPBACK, *direct])}
