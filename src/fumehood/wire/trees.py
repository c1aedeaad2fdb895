"""A tree of files as a stream: entries, each folder before what it holds, and then END."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

# A request is an entry with one of these as its mode and a folder as its path, followed by a list of entries.
LIST = 1  # the entries are paths to leave out; the answer lists all else
SEND = 2  # the answer is the content of these files, one after the other
PUT = 3  # each file's content follows its entry; the answer is an empty list
REMOVE = 4  # as the mode of an entry in a PUT

CHUNK = 1 << 20
_HEAD = struct.Struct("<IQqqHH")
END = bytes(_HEAD.size)


class Entry(NamedTuple):
    path: bytes
    mode: int = REMOVE
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    target: bytes = b""  # of a link

    def pack(self) -> bytes:
        return _HEAD.pack(*self[1:5], len(self.path), len(self.target)) + self.path + self.target


def exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) != size:
        raise EOFError
    return data


def entries(stream: IO[bytes]) -> Iterator[Entry]:
    while (head := exactly(stream, _HEAD.size)) != END:
        mode, size, mtime, ctime, path, target = _HEAD.unpack(head)
        yield Entry(exactly(stream, path), mode, size, mtime, ctime, exactly(stream, target))


def content(stream: IO[bytes], size: int) -> Iterator[bytes]:
    for at in range(0, size, CHUNK):
        yield exactly(stream, min(CHUNK, size - at))
