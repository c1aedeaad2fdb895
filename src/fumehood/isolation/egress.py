"""Brings a compartment's connections to the gateway, each as a stream with its destination."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fumehood.gateway.names import Names
from fumehood.isolation.guest import Guest
from fumehood.policy import hosts
from fumehood.wire.frames import GATEWAY_ADDRESS, PROXY_PORT

if TYPE_CHECKING:
    from fumehood.gateway.gateway import Gateway

PROXY_URL = f"http://{GATEWAY_ADDRESS}:{PROXY_PORT}"
MOST_CONNECTIONS = 1024  # more wait their turn
_MOST_LISTENING = 1024  # names; the one looked up longest ago gives way

# Clients that honour these hear why a request was refused on any port. The others need no variable.
_VARIABLES = {
    "http_proxy": PROXY_URL,
    "https_proxy": PROXY_URL,
    "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0",
}
PROXY_ENVIRONMENT = _VARIABLES | {name.upper(): value for name, value in _VARIABLES.items()}


class Egress:
    def __init__(self, guest: Guest, gateway: Gateway) -> None:
        self._guest = guest
        self._gateway = gateway
        self._names = Names(gateway.looked_up)
        self._listening: dict[str, None] = {}

    @property
    def names(self) -> dict[str, str]:
        return {address: self._names.host_at(address) for address in self._listening}

    async def open(self, names: Mapping[str, str] = {}) -> None:
        """`names` are those of the sandbox that this one is a fork of."""
        guest, gateway = self._guest, self._gateway
        self._names.keep(names)
        await asyncio.gather(*map(self._listen, names))
        listeners = {GATEWAY_ADDRESS: {PROXY_PORT}}
        if guest.compartment == "code":  # the browser sends everything to the proxy
            listeners |= {address: gateway.ports_for(address) for address in gateway.addresses()}
            if gateway.host_ports:
                listeners |= dict.fromkeys(("127.0.0.1", "::1"), gateway.host_ports)
            guest.background(self._answer_queries())
            guest.background(self._record_refusals())
        guest.background(self._accept())
        await asyncio.gather(*(guest.listen(*listener) for listener in listeners.items()))

    async def _accept(self) -> None:
        free = asyncio.Semaphore(MOST_CONNECTIONS)
        while await free.acquire():
            try:
                stream, address, port = await self._guest.accept()
            except OSError:  # we are out of descriptors; the client sees a reset
                free.release()
                await asyncio.sleep(0.1)
                continue
            to = None if address == GATEWAY_ADDRESS else (self._names.host_at(address), port)
            serving = self._guest.background(self._gateway.serve(stream, self._guest.compartment, to))
            serving.add_done_callback(lambda _: free.release())

    async def _answer_queries(self) -> None:
        while True:
            packet, asker = await self._guest.query()
            if answer := self._names.answer(packet):
                reply, address = answer
                if address:
                    await self._listen(address)
                await self._guest.answer(asker, reply)

    async def _listen(self, address: str) -> None:
        self._listening.pop(address, None)
        self._listening[address] = None
        if len(self._listening) > _MOST_LISTENING:
            del self._listening[oldest := next(iter(self._listening))]
            await self._guest.unlisten(oldest)
        with contextlib.suppress(OSError):
            await self._guest.listen(address, self._gateway.ports_for(self._names.host_at(address)))

    async def _record_refusals(self) -> None:
        while True:
            address, port = await self._guest.refused()
            if not hosts.is_localhost(host := self._names.host_at(address)):
                self._gateway.turned_away("code", (host, port))
