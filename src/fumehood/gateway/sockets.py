"""A WebSocket to a service, read message by message."""

import os
import struct
from collections.abc import AsyncIterator

import msgspec
from msgspec.structs import replace

from fumehood.gateway import bodies, messages, replies
from fumehood.gateway.bodies import Bodies
from fumehood.gateway.judge import Judge, Passage, Refused
from fumehood.gateway.messages import BadMessage
from fumehood.gateway.streams import Connection
from fumehood.gateway.tokens import Meter
from fumehood.policy.payload import Payload
from fumehood.policy.services import Service
from fumehood.record.masker import Masker

_LAST, _RESERVED, _CONTROL, _TEXT, _CLOSE = 0x80, 0x70, 8, 1, 8
_LONGEST_CONTROL = 125
_POLICY_VIOLATION = 1008


async def _exactly(connection: Connection, size: int) -> bytes:
    return b"".join([data async for data in messages.read_body(connection, size)])


def _xor(payload: bytes, key: bytes) -> bytes:
    from websockets.utils import apply_mask

    return apply_mask(payload, key)


def _frame(opcode: int, payload: bytes, *, masked: bool = False) -> bytes:
    size, bit = len(payload), 0x80 * masked
    if size < 126:
        head = struct.pack(">BB", _LAST | opcode, bit | size)
    elif size < 65536:
        head = struct.pack(">BBH", _LAST | opcode, bit | 126, size)
    else:
        head = struct.pack(">BBQ", _LAST | opcode, bit | 127, size)
    return head + (key := os.urandom(4)) + _xor(payload, key) if masked else head + payload


async def _messages(
    connection: Connection, allowance: Bodies, most: int, *, masked: bool
) -> AsyncIterator[tuple[int, bytes]]:
    """Each with its opcode. Fragments are joined, because a secret or a field could straddle two."""
    message, opcode, held = bytearray(), 0, 0
    try:
        while start := await connection.read(1):
            first, second = start[0], (await _exactly(connection, 1))[0]
            size = second & 127
            size = size if size < 126 else int.from_bytes(await _exactly(connection, 2 if size == 126 else 8))
            room = _LONGEST_CONTROL if first & _CONTROL else most - len(message)
            if (second > 127) != masked or first & _RESERVED or size > room or allowance.is_spent:
                raise BadMessage("a WebSocket message is wrongly masked, compressed or too large")
            allowance.held += len(message) + size - held
            held = len(message) + size
            key = await _exactly(connection, 4 * masked)
            payload = await _exactly(connection, size)
            payload = _xor(payload, key) if masked else payload
            if first & _CONTROL:  # it can come between fragments
                yield first & 15, payload
                continue
            message += payload
            opcode = first & 15 or opcode
            if first & _LAST:
                yield opcode, bytes(message)
                allowance.held -= held
                message, held = bytearray(), 0
    finally:
        allowance.held -= held


async def inbound(
    service: Service, masker: Masker, server: Connection, allowance: Bodies, meter: Meter | None
) -> AsyncIterator[bytes]:
    """The server's frames, as the sandbox may have them."""
    async for opcode, data in _messages(server, allowance, replies.LARGEST_EDITED, masked=False):
        if not opcode & _CONTROL:
            if meter:
                meter.message(data)
            if service.drop_fields:
                data = replies.without(data, service.drop_fields, 101)
        yield _frame(opcode, masker.data(data, same_length=True))


async def model_calls(
    judge: Judge, passage: Passage, client: Connection, allowance: Bodies, meter: Meter
) -> AsyncIterator[bytes]:
    """The client's frames. Each message is decided, and recorded, as a request would be."""
    async for opcode, data in _messages(client, allowance, bodies.LARGEST, masked=True):
        if data and not opcode & _CONTROL:
            payload = Payload("", "application/json" if opcode == _TEXT else "", data)
            action = replace(passage.action, payload=payload, under_way=False, approved=frozenset())
            try:
                await judge.permit(action, client.gone, passage.addresses)
                meter.begin(action)
            except Refused as refusal:
                # In the shape of the provider's own errors, which a client shows and does not retry.
                error = {
                    "type": "invalid_request_error",
                    "message": judge.job.masker.text(f"fumehood: {refusal}"),
                }
                client.write(
                    _frame(_TEXT, msgspec.json.encode({"type": "error", "status": 400, "error": error}))
                )
                client.write(_frame(_CLOSE, _POLICY_VIOLATION.to_bytes(2)))
                return
        yield _frame(opcode, data, masked=True)
