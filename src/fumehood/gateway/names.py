"""DNS for a sandbox. No query is forwarded, so none can carry data out.

Every name gets a made-up loopback address, from which the gateway later knows what was dialled. A name
that no rule allows gets one too: its client then hears why, where a failed lookup would say nothing.
"""

from collections.abc import Callable, Mapping

from fumehood.policy import hosts

_MOST_NAMES = 1 << 16  # then the oldest address is used again
_TTL_SECONDS = 5


class Names:
    def __init__(self, on_query: Callable[[bytes], None] = lambda name: None) -> None:
        self._on_query = on_query
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._issued = 0

    def host_at(self, address: str) -> str:
        """The name behind a made-up address; any other address stands for itself."""
        return self._names.get(address, address)

    def keep(self, names: Mapping[str, str]) -> None:
        """Go on with addresses that were given out by another."""
        for address, name in names.items():
            self._addresses[name], self._names[address] = address, name
            _, high, middle, low = map(int, address.split("."))
            self._issued = max(self._issued, ((high - 100 << 14) + (middle << 7) + low) % _MOST_NAMES)

    def _address_of(self, name: str) -> str:
        if name not in self._addresses:
            number, self._issued = self._issued, (self._issued + 1) % _MOST_NAMES
            address = f"127.{100 + (number >> 14)}.{number >> 7 & 127}.{1 + (number & 127)}"
            self._addresses.pop(self._names.get(address, ""), None)
            self._addresses[name], self._names[address] = address, name
        return self._addresses[name]

    def answer(self, packet: bytes) -> tuple[bytes, str | None] | None:
        """The reply and the made-up address in it, or None for a packet that is no query."""
        import dnslib

        try:
            query = dnslib.DNSRecord.parse(packet)
        except dnslib.DNSError, RecursionError:
            return None
        if len(query.questions) != 1:
            return None
        reply, made_up = query.reply(), None
        self._on_query(asked := b".".join(query.q.qname.label))
        try:
            name = hosts.canonical(asked.decode("ascii"))
        except ValueError:
            name = None
        if name is None or hosts.is_address(name) or name.endswith((".invalid", ".arpa")):
            reply.header.rcode = dnslib.RCODE.NXDOMAIN
        elif query.q.qtype == dnslib.QTYPE.A:
            made_up = None if hosts.is_localhost(name) else self._address_of(name)
            reply.add_answer(
                dnslib.RR(query.q.qname, rdata=dnslib.A(made_up or "127.0.0.1"), ttl=_TTL_SECONDS)
            )
        try:
            return bytes(reply.pack()), made_up
        except dnslib.DNSError, dnslib.DNSLabelError:
            return None
