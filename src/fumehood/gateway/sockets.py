"""A WebSocket to a service, read message by message."""

from collections.abc import AsyncIterator

import msgspec
from msgspec.structs import replace

from fumehood.gateway import bodies, messages, replies
from fumehood.gateway.bodies import Bodies
from fumehood.gateway.frames import CLOSE, CONTROL, LAST, OPCODE, RESERVED, SIZE_BYTES, TEXT, frame, xor
from fumehood.gateway.judge import Judge, Passage, Refused
from fumehood.gateway.messages import BadMessage
from fumehood.gateway.streams import Connection
from fumehood.gateway.tokens import Meter
from fumehood.policy.payload import Payload
from fumehood.policy.services import Service
from fumehood.record.masker import Masker

_LONGEST_CONTROL = 125
_POLICY_VIOLATION = 1008


async def _exactly(connection: Connection, size: int) -> bytes:
    return b"".join([data async for data in messages.read_body(connection, size)])


async def _messages(
    connection: Connection, allowance: Bodies, most: int, *, masked: bool
) -> AsyncIterator[tuple[int, bytes]]:
    """Each with its opcode. Fragments are joined, because a secret or a field could straddle two."""
    message, opcode, held = bytearray(), 0, 0
    try:
        while start := await connection.read(1):
            first, second = start[0], (await _exactly(connection, 1))[0]
            size = second & 127
            size = (
                int.from_bytes(await _exactly(connection, SIZE_BYTES[size])) if size in SIZE_BYTES else size
            )
            room = _LONGEST_CONTROL if first & CONTROL else most - len(message)
            if (second > 127) != masked or first & RESERVED or size > room or allowance.is_spent:
                raise BadMessage("a WebSocket message is wrongly masked, compressed or too large")
            allowance.held += len(message) + size - held
            held = len(message) + size
            key = await _exactly(connection, 4 * masked)
            payload = await _exactly(connection, size)
            payload = xor(payload, key) if masked else payload
            if first & CONTROL:  # it can come between fragments
                yield first & OPCODE, payload
                continue
            message += payload
            opcode = first & OPCODE or opcode
            if first & LAST:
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
        if not opcode & CONTROL:
            if meter:
                meter.message(data)
            if service.drop_fields:
                data = replies.without(data, service.drop_fields, 101)
        yield frame(opcode, masker.data(data, same_length=True))


async def model_calls(
    judge: Judge, passage: Passage, client: Connection, allowance: Bodies, meter: Meter
) -> AsyncIterator[bytes]:
    """The client's frames. Each message is decided, and recorded, as a request would be."""
    async for opcode, data in _messages(client, allowance, bodies.LARGEST, masked=True):
        if data and not opcode & CONTROL:
            payload = Payload("", "application/json" if opcode == TEXT else "", data)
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
                    frame(TEXT, msgspec.json.encode({"type": "error", "status": 400, "error": error}))
                )
                client.write(frame(CLOSE, _POLICY_VIOLATION.to_bytes(2)))
                return
        yield frame(opcode, data, masked=True)
