"""A WebSocket's frames: writing one, and following a client's as they pass."""

import os
import struct

LAST, RESERVED, CONTROL, OPCODE = 0x80, 0x70, 8, 15
TEXT, BINARY, CLOSE = 1, 2, 8
SIZE_BYTES = {126: 2, 127: 8}  # these two lengths say how many bytes hold the real one


def xor(payload: bytes, key: bytes) -> bytes:
    from websockets.utils import apply_mask

    return apply_mask(payload, key)


def frame(opcode: int, payload: bytes, *, masked: bool = False) -> bytes:
    size, bit = len(payload), 0x80 * masked
    if size < 126:
        head = struct.pack(">BB", LAST | opcode, bit | size)
    elif size < 65536:
        head = struct.pack(">BBH", LAST | opcode, bit | 126, size)
    else:
        head = struct.pack(">BBQ", LAST | opcode, bit | 127, size)
    return head + (key := os.urandom(4)) + xor(payload, key) if masked else head + payload


class Unmasker:
    """Gives the first `most` bytes of each message. It holds nothing back and refuses nothing, as it only looks on."""

    def __init__(self, most: int) -> None:
        self._most = self._room = most
        self._head = b""  # what has come of one that is not whole yet
        self._key = b""
        self._left = 0  # of the present frame

    def feed(self, data: bytes) -> bytes:
        data, self._head, at, found = self._head + data, b"", 0, []
        while at < len(data):
            if not self._left:
                if (end := self._begin(data, at)) is None:
                    self._head = data[at:]
                    break
                at = end
            size = min(self._left, len(data) - at)
            if wanted := min(size, self._room):
                found.append(xor(data[at : at + wanted], self._key))
            self._key = self._key[size % 4 :] + self._key[: size % 4]
            self._room -= wanted
            self._left -= size
            at += size
        return b"".join(found)

    def _begin(self, data: bytes, at: int) -> int | None:
        """Where the payload of the frame at `at` starts, if its head is whole."""
        if len(data) < at + 2:
            return None
        is_masked, size = divmod(data[at + 1], 128)
        key_at = at + 2 + SIZE_BYTES.get(size, 0)
        if len(data) < (end := key_at + 4 * is_masked):
            return None
        self._left = int.from_bytes(data[at + 2 : key_at]) if size in SIZE_BYTES else size
        self._key = data[key_at:end] or bytes(4)
        if data[at] & OPCODE in (TEXT, BINARY):
            self._room = self._most
        return end
