"""Takes a stream from inside and finds out what it is: a tunnel, HTTP, TLS, or a call to the proxy."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence

from fumehood.gateway import messages
from fumehood.gateway.authority import Authority
from fumehood.gateway.judge import Judge, Refused
from fumehood.gateway.relay import Origin, Relay
from fumehood.gateway.streams import Connection, Stream, TooLong
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy import hosts
from fumehood.policy.actions import Action, Compartment, State
from fumehood.policy.decide import is_tunnelled, ports_for
from fumehood.policy.model import Policy
from fumehood.record.recorder import Recorder

Destination = tuple[str, int]

_TLS_HANDSHAKE = b"\x16"
_LOOKS_LIKE_HTTP = re.compile(rb"[A-Z]{1,16}( |\Z)")
_SILENCE_SECONDS = 300  # clients open connections ahead of need
_GREETING_SECONDS = 1  # on another port, a silent client is waiting for a server that speaks first
_CONNECTED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Gateway:
    def __init__(
        self,
        policies: Sequence[Policy],
        state: State,
        recorder: Recorder,
        upstream: Upstream,
        authority: Authority,
        dial_inside: Callable[[int], Awaitable[Stream]],
    ) -> None:
        self._policies = policies
        self._upstream = upstream
        self._judge = Judge(policies, state, recorder, upstream)
        self._authority = authority
        self._dial_inside = dial_inside
        self.host_ports = {port for policy in policies for port in policy.network.host_ports}

    def ports_for(self, host: str) -> set[int]:
        return ports_for(self._policies, host)

    def addresses(self) -> set[str]:
        """The IP addresses that rules name. They are dialled with no lookup, so they need listeners now."""
        networks = [policy.network for policy in self._policies]
        patterns = [
            each for network in networks for each in (*network.allow, *network.write, *network.tunnel)
        ]
        return {pattern.host for pattern in patterns if hosts.is_address(pattern.host)}

    def turned_away(self, compartment: Compartment, destination: Destination) -> None:
        """Record a connection that was refused for want of a listener, which means for want of a rule."""
        with contextlib.suppress(Refused):
            self._judge.check(_raw(compartment, destination))

    async def serve(self, stream: Stream, compartment: Compartment, destination: Destination | None) -> None:
        """With no destination, the stream came to the proxy port and names its own."""
        try:
            if destination:
                await self._serve(stream, compartment, destination, greeting=b"")
            elif b"CONNECT ".startswith(await stream.peek(8) or b"-"):
                await self._connect(stream, compartment)
            else:
                await self._relay(await stream.attach(Connection()), compartment, None)
        except (OSError, Refused, TooLong):
            pass  # the client has gone, or the refusal is on record; closing is all that is left
        finally:
            stream.close()

    async def _connect(self, stream: Stream, compartment: Compartment) -> None:
        data = await stream.read_through(b"\r\n\r\n", messages.LONGEST_HEAD)
        try:
            target = messages.parse_head(data, request=True).target.decode("latin-1")
            destination = hosts.parse_authority(target, 443)
        except (ValueError, messages.BadMessage) as error:
            await stream.send(messages.own_reply(400, f"the request was not sent: {error}"))
        else:
            await self._serve(stream, compartment, destination, greeting=_CONNECTED)

    async def _serve(
        self, stream: Stream, compartment: Compartment, to: Destination, greeting: bytes
    ) -> None:
        action = _raw(compartment, to)
        if action.kind == "tunnel" and not is_tunnelled(self._policies, *to):
            await stream.send(greeting)
            return await self._inspect(stream, action)
        try:
            server = await self._local(compartment, *to)
            if server is None:
                permit = await self._judge.permit(action)
                server = await self._upstream.dial(action, permit.addresses)
        except Unreachable as error:
            self._judge.report("failure", action, reason=str(error))
            return await stream.send(messages.own_reply(502, str(error)) if greeting else b"")
        try:
            await stream.send(greeting)
            await server.join(await stream.attach(Connection()))
        finally:
            server.abort()
        return None

    async def _inspect(self, stream: Stream, raw: Action) -> None:
        usual = raw.port in hosts.WEB_PORTS.values() or raw.compartment == "browser"
        is_web = usual or self._may_read(raw)
        try:
            async with asyncio.timeout(_SILENCE_SECONDS if is_web else _GREETING_SECONDS):
                first = await stream.peek(32)
        except TimeoutError:
            first = b""
        if first.startswith(_TLS_HANDSHAKE):
            try:
                client = await stream.attach(Connection(), self._authority.context_for(raw.host))
            except OSError:
                return self._handshake_failed(raw)
            await self._relay(client, raw.compartment, Origin("https", raw.host, raw.port))
        elif _LOOKS_LIKE_HTTP.match(first):
            await self._relay(
                await stream.attach(Connection()), raw.compartment, Origin("http", raw.host, raw.port)
            )
        elif first or not is_web:
            self._judge.check(raw)
        return None

    def _may_read(self, raw: Action) -> bool:
        read = Action(kind="http", host=raw.host, port=raw.port, scheme="https", method="GET", target="/")
        return self._judge.preview(read).verdict != "deny"

    def _handshake_failed(self, raw: Action) -> None:
        """The client pins certificates or insists on HTTP/2, so only a tunnel can serve it."""
        if raw.compartment == "code":  # the browser trusts us, and merely drops connections it did not need
            self._judge.check(raw)

    async def _relay(self, client: Connection, compartment: Compartment, origin: Origin | None) -> None:
        await Relay(self._judge, self._upstream, self._local, client, compartment, origin).run()

    async def _local(self, compartment: Compartment, host: str, port: int) -> Connection | None:
        if not hosts.is_localhost(host) or port in self.host_ports:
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
