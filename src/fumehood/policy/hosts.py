"""Host names in one spelling, and the patterns that match them."""

import re
import socket
from functools import lru_cache
from ipaddress import IPv6Address
from typing import Self

WEB_PORTS = {"http": 80, "https": 443}
_NAME = r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}"
_NUMBER = r"(?:[0-9]+|0x[0-9a-f]*)"
_LONGEST_NAME = 253


@lru_cache(maxsize=4096)
def canonical(host: str) -> str:
    """The one spelling of a host: lower case, no final dot, punycode, addresses in their usual form."""
    problem = ValueError(f"{host[:80]!r} is not a host name or an address")
    try:
        if ":" in host:
            address = IPv6Address(host[1:-1] if host[0] + host[-1] == "[]" else host)
            return str(address.ipv4_mapped or IPv6Address(int(address)))
        if not host.isascii():
            import idna

            host = idna.encode(host, uts46=True).decode()
        name = host.lower().removesuffix(".")
        if len(name) > _LONGEST_NAME or not re.fullmatch(_NAME, name):
            raise problem
        # Resolvers and browsers read a name that ends in a number as an address: 0x7f.1, 2130706433.
        if re.fullmatch(_NUMBER, name.rpartition(".")[2]):
            return socket.inet_ntoa(socket.inet_aton(name))
    except ValueError, OSError:
        raise problem from None
    return name


def is_address(host: str) -> bool:
    """For a host in canonical form."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_localhost(host: str) -> bool:
    named = host in ("localhost", "::1", "::", "0.0.0.0") or host.endswith(".localhost")
    return named or (host.startswith("127.") and is_address(host))


def parse_port(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value)) or not 0 < int(str(value)) < 65536:
        raise ValueError(f"{value!r} is not a port; write a number from 1 to 65535")
    return int(str(value))


def _split(text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        return text, None
    return host, parse_port(port)


@lru_cache(maxsize=4096)
def parse_authority(text: str, default_port: int) -> tuple[str, int]:
    host, port = _split(text)
    return canonical(host), port or default_port


def authority(host: str, port: int | None) -> str:
    name = f"[{host}]" if ":" in host else host
    return name if port is None else f"{name}:{port}"


def short_authority(host: str, port: int) -> str:
    """The shortest entry of `allow` that covers this port."""
    return authority(host, None if port in WEB_PORTS.values() else port)


class HostPattern(str):
    """`a.test`, `*.a.test` or `*`, with or without a port."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f'{value!r} names no host; write one such as "example.com", or remove it')
        text = value.strip()
        if "/" in text:
            place = text.split("://")[-1].split("/")[0].rpartition("@")[2] or "example.com"
            raise ValueError(f'a rule names a host, with no scheme, path or range; write "{place}"')
        if re.search(r"[,\s]", text):
            raise ValueError(f'{value!r} is not one host; give each its own entry: "a.example", "b.example"')
        host, port = _split(text)
        if host != "*":
            name = host.removeprefix("*.")
            if "*" in name or name.startswith("."):
                tail = name.rpartition("*")[2].strip(".") or "example.com"
                raise ValueError(f'"*" can only stand for the whole first part of a name; write "*.{tail}"')
            if name != host and is_address(canonical(name)):
                raise ValueError(f"{value!r} can never match: an address has no names below it")
            host = host.removesuffix(name) + canonical(name)
        pattern = cls(authority(host, port))
        pattern.host, pattern.port = host, port
        return pattern

    def names(self, host: str) -> bool:
        if self.host.startswith("*"):
            return host.endswith(self.host[1:])
        return host == self.host

    def matches(self, host: str, port: int) -> bool:
        """As a grant, where a bare host means the two web ports."""
        return (port == self.port if self.port else port in (80, 443)) and self.names(host)

    def covers(self, host: str, port: int) -> bool:
        """As a statement about a host, where a bare one means every port."""
        return self.port in (None, port) and self.names(host)
