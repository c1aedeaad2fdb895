"""Reads a request's body whole, where a rule or a person must see it before it is sent."""

import asyncio
import contextlib

from msgspec.structs import replace

from fumehood.gateway import messages
from fumehood.gateway.messages import BadMessage, Head
from fumehood.gateway.streams import Connection
from fumehood.policy.actions import Action
from fumehood.policy.payload import Payload

LARGEST = 32 << 20
_MOST_HELD = 256 << 20  # by one sandbox at a time
_SECONDS = 300


class Bodies:
    """One sandbox's allowance of the owner's memory."""

    def __init__(self) -> None:
        self.held = 0

    @property
    def is_spent(self) -> bool:
        return self.held > _MOST_HELD


class HeldBody:
    def __init__(self, allowance: Bodies, client: Connection, head: Head) -> None:
        self._allowance = allowance
        self._client = client
        self._head = head
        self._size = 0
        self.taken = False

    async def load(self, action: Action) -> Action:
        """The action with its payload; as it was if the body is said to be too large."""
        head, length = self._head, self._head.length(0)
        if action.payload or length > LARGEST:
            return action
        self.taken = True
        if length and head.values.get(b"expect", b"").lower() == b"100-continue" and not head.old:
            self._client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        async with asyncio.timeout(_SECONDS):
            async for data in messages.read_body(self._client, length):
                body += data
                self._size += len(data)
                self._allowance.held += len(data)
                if self._size > LARGEST or self._allowance.is_spent:
                    raise BadMessage(
                        "a body that must be judged can have 32MiB, and all such bodies 256MiB together"
                    )
        encoded = head.values.get(b"content-encoding", b"identity").lower() != b"identity"
        return replace(
            action,
            payload=Payload(
                action.target.partition("?")[2], action.content_type, bytes(body), encoded=encoded
            ),
        )

    async def pass_over(self, most: int, seconds: float) -> None:
        """Read its start, and keep nothing. A client stops sending once it has a reply."""
        if self.taken or self._head.values.get(b"expect"):
            return
        with contextlib.suppress(TimeoutError, BadMessage, ConnectionResetError):
            async with asyncio.timeout(seconds):
                async for data in messages.read_body(self._client, self._head.length(0)):
                    if (most := most - len(data)) <= 0:
                        return

    def release(self) -> None:
        self._allowance.held -= self._size
