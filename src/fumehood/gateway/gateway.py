"""Takes a stream from inside and finds out what it is: a tunnel, HTTP, TLS, or a call to the proxy."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from fumehood.gateway import messages
from fumehood.gateway.authority import Authority
from fumehood.gateway.bodies import Bodies
from fumehood.gateway.credentials import Credentials
from fumehood.gateway.judge import Judge, Refused
from fumehood.gateway.planted import WATCHED_BYTES, Lookout, Watched, planted_for
from fumehood.gateway.pump import pump
from fumehood.gateway.relay import Parts, Relay
from fumehood.gateway.requests import Origin
from fumehood.gateway.streams import Connection, Stream, TooLong
from fumehood.gateway.tools import Tools
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy import hosts
from fumehood.policy.actions import Action, Compartment
from fumehood.policy.decide import is_tunnelled, ports_for

Destination = tuple[str, int]

_TLS_HANDSHAKE = b"\x16"
_LOOKS_LIKE_HTTP = re.compile(rb"[A-Z]{1,16}( |\Z)")
_SILENCE_SECONDS = 300  # clients open connections ahead of need
_GREETING_SECONDS = 1  # on another port, a silent client is waiting for a server that speaks first
_CONNECTED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Gateway:
    def __init__(
        self,
        judge: Judge,
        upstream: Upstream,
        credentials: Credentials,
        tools: Tools,
        authority: Authority,
        dial_inside: Callable[[int], Awaitable[Stream]],
    ) -> None:
        self._judge = judge
        self._policies = policies = judge.policies
        self._parts = Parts(
            judge, upstream, credentials, tools, Bodies(), credentials.secrets, self.is_inside, self._local
        )
        self._authority = authority
        # By name: what the owner itself serves to the code compartment, such as a harness's browser tools.
        self.channels: dict[str, Callable[[Stream], Awaitable[None]]] = {}
        self._lookout = Lookout(planted_for(authority.certificate), judge.note)
        self._dial_inside = dial_inside
        self._urls = [service.url for policy in policies for service in policy.services.values()]
        self._service_ports = {url.port for url in self._urls if url.is_local}
        # The ports of the sandbox's localhost that lead out.
        self.host_ports = {
            port for policy in policies for port in policy.network.host_ports
        } | self._service_ports

    def ports_for(self, host: str) -> set[int]:
        return ports_for(self._policies, host)

    def addresses(self) -> set[str]:
        """The IP addresses that rules name. They are dialled with no lookup, so they need listeners now."""
        networks = [policy.network for policy in self._policies]
        named = [
            each.host for network in networks for each in (*network.allow, *network.write, *network.tunnel)
        ]
        return set(filter(hosts.is_address, named + [url.host for url in self._urls if not url.is_local]))

    def looked_up(self, name: bytes) -> None:
        self._lookout.check(name, "name lookup", name.decode("ascii", "replace"))

    def turned_away(self, compartment: Compartment, destination: Destination) -> None:
        """Record a connection that was refused for want of a listener, which means for want of a rule."""
        self._judge.turn_away(_raw(compartment, destination))

    async def serve(self, stream: Stream, compartment: Compartment, destination: Destination | None) -> None:
        """With no destination, the stream came to the proxy port and names its own."""
        # The client has gone, or the refusal is on record; closing is all that is left.
        with contextlib.closing(stream), contextlib.suppress(OSError, Refused, TooLong):
            if destination and compartment == "code" and destination[0] in self.channels:
                await self.channels[destination[0]](stream)
            elif destination:
                await self._serve(stream, _raw(compartment, destination), greeting=b"")
            elif b"CONNECT ".startswith(await stream.peek(8) or b"-"):
                await self._connect(stream, compartment)
            else:
                client = await stream.attach(Watched(self._lookout, "request"))
                await Relay(self._parts, client, compartment, None).run()

    async def _connect(self, stream: Stream, compartment: Compartment) -> None:
        data = await stream.read_through(b"\r\n\r\n", messages.LONGEST_HEAD)
        try:
            target = messages.parse_head(data, request=True).target.decode("latin-1")
            destination = hosts.parse_authority(target, 443)
        except (ValueError, messages.BadMessage) as error:
            await stream.send(messages.own_reply(400, f"the request was not sent: {error}"))
        else:
            self._lookout.check(data, "request", destination[0])
            await self._serve(stream, _raw(compartment, destination), greeting=_CONNECTED)

    async def _serve(self, stream: Stream, raw: Action, greeting: bytes) -> None:
        if raw.kind == "host_port":
            unread = raw.port not in self._service_ports
        else:
            unread = is_tunnelled(self._policies, raw.host, raw.port)
        if unread:
            await self._tunnel(stream, raw, greeting)
        else:
            await stream.send(greeting)
            await self._inspect(stream, raw)

    async def _tunnel(self, stream: Stream, raw: Action, greeting: bytes) -> None:
        client, server = await stream.attach(Watched(self._lookout, "connection")), None
        client.bound_for("" if self.is_inside(raw.host, raw.port) else raw.host)
        try:
            if server := await self._local(raw.host, raw.port):
                client.write(greeting)
                return await server.join(client)
            passage = await self._judge.permit(raw, client.gone)
            server = await self._judge.dial(raw, passage.addresses)
            client.write(greeting)
            return await pump(passage, client, server)
        except (Unreachable, Refused) as error:
            if isinstance(error, Unreachable):
                self._judge.report("failure", raw, reason=str(error))
            if greeting:
                client.write(messages.own_reply(403 if isinstance(error, Refused) else 502, str(error)))
        finally:
            client.close()
            if server:
                server.abort()

    async def _inspect(self, stream: Stream, raw: Action) -> None:
        is_web = raw.compartment == "browser" or raw.port in self._service_ports | self.ports_for(raw.host)
        try:
            async with asyncio.timeout(_SILENCE_SECONDS if is_web else _GREETING_SECONDS):
                first = await stream.peek(32)
        except TimeoutError:
            first = b""
        if first.startswith(_TLS_HANDSHAKE):
            try:
                client = await stream.attach(
                    Watched(self._lookout, "request"), self._authority.context_for(raw.host)
                )
            except OSError:
                # It pins certificates or insists on HTTP/2. The browser does neither, but drops spare connections.
                return self._judge.turn_away(raw) if raw.compartment == "code" else None
            await Relay(self._parts, client, raw.compartment, Origin("https", raw.host, raw.port)).run()
        elif _LOOKS_LIKE_HTTP.match(first):
            client = await stream.attach(Watched(self._lookout, "request"))
            await Relay(self._parts, client, raw.compartment, Origin("http", raw.host, raw.port)).run()
        elif first or not is_web:
            if first and not self.is_inside(raw.host, raw.port):  # a refusal would leave these bytes unread
                self._lookout.check(await stream.peek(WATCHED_BYTES), "connection", raw.host)
            await self._tunnel(stream, raw, b"")
        return None

    def is_inside(self, host: str, port: int) -> bool:
        return hosts.is_localhost(host) and port not in self.host_ports

    async def _local(self, host: str, port: int) -> Connection | None:
        if not self.is_inside(host, port):
            return None
        try:
            return await (await self._dial_inside(port)).attach(Connection())
        except OSError:
            raise Unreachable(
                f"nothing listens on port {port} inside the sandbox; start the server first. "
                f"For a server on the owner's machine, use --host-port {port}"
            ) from None


def _raw(compartment: Compartment, destination: Destination) -> Action:
    host, port = destination
    if hosts.is_localhost(host):
        return Action(kind="host_port", compartment=compartment, host="localhost", port=port)
    return Action(kind="tunnel", compartment=compartment, host=host, port=port)
