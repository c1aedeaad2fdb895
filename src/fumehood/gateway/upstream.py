"""Resolves and dials the outside, directly or through the company's proxy."""

import asyncio
import base64
import functools
import os
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from fumehood.errors import PolicyError
from fumehood.gateway import messages
from fumehood.gateway.streams import HANDSHAKE_SECONDS, Connection
from fumehood.policy import hosts
from fumehood.policy.actions import Action
from fumehood.policy.model import Policy

CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"
_CONNECT_SECONDS = 15
_NEXT_ADDRESS_SECONDS = 3  # a machine with broken IPv6 must not wait out the whole limit
_LOOKUP_BEHIND_PROXY_SECONDS = 2  # such networks often have no DNS for outside names


class Unreachable(Exception):
    """An allowed destination could not be reached. The message is shown inside, so it holds no secret."""


class Proxy(NamedTuple):
    host: str
    port: int
    tls: bool
    headers: messages.Headers


def _company_roots(policies: Sequence[Policy]) -> str:
    roots = []
    for policy in policies:
        for path in map(policy.path, policy.network.ca_files):
            place = f"{policy.source}: network.ca_files: {path}"
            try:
                with open(path, "rb") as file:
                    pem = b"\n".join(re.findall(CERTIFICATE, file.read(4 << 20))).decode()
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
            except ssl.SSLError, ValueError:
                remedy = "convert it with `openssl x509 -inform der -in FILE -out ca.pem`"
                raise PolicyError(f"{place} holds no PEM certificate; {remedy}") from None
            except OSError as error:
                raise PolicyError(f"{place} cannot be read: {error.strerror}") from None
            roots.append(pem)
    return "\n".join(roots)


@functools.lru_cache(maxsize=16)
def _client_context(roots: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many company roots fail it, and curl takes them
    context.set_alpn_protocols(["http/1.1"])
    if roots:
        context.load_verify_locations(cadata=roots)
    return context


def is_own_address(address: str) -> bool:
    """Asks the routing table which address we would send from. No packet leaves."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.connect((address, 9))
            return bool(sock.getsockname()[0] == address)
    except OSError:
        return False


class Upstream:
    """Reads the certificates and the proxy settings once, so that a run keeps those it started with."""

    def __init__(self, policies: Sequence[Policy], environ: Mapping[str, str] = os.environ) -> None:
        self._roots = _company_roots(policies)
        self._pins = {str(name): str(pin) for each in policies for name, pin in each.network.resolve.items()}
        names = {"http": "http_proxy", "https": "https_proxy", "no": "no_proxy"}
        self._proxies = {
            key: environ.get(name) or environ.get(name.upper(), "") for key, name in names.items()
        }

    def proxy_for(self, action: Action) -> Proxy | None:
        scheme = action.scheme or "https"
        setting = self._proxies[scheme]
        if not setting or hosts.is_localhost(action.host) or action.host in self._pins:
            return None
        import urllib.request

        place = hosts.authority(action.host, action.port)
        if urllib.request.proxy_bypass_environment(place, self._proxies):  # type: ignore[attr-defined]
            return None
        try:
            url = urlsplit(setting if "://" in setting else f"http://{setting}")
            host, port = url.hostname or "", url.port or hosts.WEB_PORTS[url.scheme]
            if not host or url.scheme not in hosts.WEB_PORTS:
                raise ValueError
        except ValueError, KeyError:
            raise Unreachable(f"the owner's {scheme.upper()}_PROXY is not an http or https URL") from None
        login = base64.b64encode(f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode())
        headers = [(b"Proxy-Authorization", b"Basic " + login)] if url.username else []
        return Proxy(host, port, url.scheme == "https", headers)

    def request_head(self, action: Action, target: str, headers: messages.Headers) -> bytes:
        if action.scheme == "http" and (proxy := self.proxy_for(action)):
            target, headers = action.origin + target, headers + proxy.headers
        host = (b"Host", action.origin.partition("://")[2].encode())
        return messages.encode_head(f"{action.method} {target} HTTP/1.1".encode("latin-1"), [host, *headers])

    async def resolve(self, action: Action) -> list[str]:
        """The host's addresses. Empty if only the company's proxy knows them."""
        if hosts.is_localhost(action.host) and (
            action.kind == "host_port" or not hosts.is_address(action.host)
        ):
            return ["127.0.0.1", "::1"]
        if action.host in self._pins or hosts.is_address(action.host):
            return [self._pins.get(action.host, action.host)]
        proxied = self.proxy_for(action) is not None
        try:
            async with asyncio.timeout(_LOOKUP_BEHIND_PROXY_SECONDS if proxied else _CONNECT_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(
                    action.host, None, type=socket.SOCK_STREAM
                )
        except OSError:
            if proxied:
                return []
            raise Unreachable(f"{action.host} is allowed, but its name does not resolve") from None
        return list(dict.fromkeys(hosts.canonical(str(entry[4][0])) for entry in found))

    async def dial(self, action: Action, addresses: Sequence[str]) -> Connection:
        """Connect to one of these very addresses; the name is not looked up again."""
        name = action.host if action.scheme == "https" else None
        try:
            if proxy := self.proxy_for(action):
                return await self._through(proxy, action)
            for address in addresses[:-1]:
                try:
                    return await self._connect(address, action.port, name, _NEXT_ADDRESS_SECONDS)
                except ssl.SSLError:
                    raise
                except OSError:
                    continue
            return await self._connect(addresses[-1], action.port, name, _CONNECT_SECONDS)
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(
                f"the certificate of {action.host} is not trusted: {error.verify_message}. If a company CA "
                'signed it, the owner can add ca_files = ["ca.pem"] under [network]'
            ) from None
        except ssl.SSLError as error:
            raise Unreachable(f"TLS to {action.origin} failed: {error.reason}") from None
        except (OSError, messages.BadMessage) as error:
            cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "no answer"
            way = " through the owner's proxy" if proxy else ""
            raise Unreachable(f"{action.origin} is allowed, but cannot be reached{way}: {cause}") from None

    async def _connect(self, address: str, port: int, name: str | None, seconds: float) -> Connection:
        async with asyncio.timeout(seconds):
            _, connection = await asyncio.get_running_loop().create_connection(Connection, address, port)
        return await self._secure(connection, name) if name else connection

    async def _secure(self, connection: Connection, name: str) -> Connection:
        secured = Connection()
        try:
            transport = await asyncio.get_running_loop().start_tls(
                connection.transport,
                secured,
                _client_context(self._roots),
                server_hostname=name,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
            )
        except BaseException:
            connection.abort()
            raise
        assert transport
        secured.connection_made(transport)
        return secured

    async def _through(self, proxy: Proxy, action: Action) -> Connection:
        connection = await self._connect(proxy.host, proxy.port, proxy.host * proxy.tls, _CONNECT_SECONDS)
        if action.scheme == "http":  # proxies take plain requests whole, and often refuse CONNECT to port 80
            return connection
        place = hosts.authority(action.host, action.port).encode()
        try:
            headers = [(b"Host", place), *proxy.headers]
            connection.write(messages.encode_head(b"CONNECT %s HTTP/1.1" % place, headers))
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                reply = await messages.read_head(connection, request=False)
            if reply is None or reply.status != 200:
                answer = f"status {reply.status}" if reply else "no answer"
                raise Unreachable(f"the owner's proxy gave {answer} for {action.origin}")
        except BaseException:
            connection.abort()
            raise
        return await self._secure(connection, action.host) if action.scheme else connection
