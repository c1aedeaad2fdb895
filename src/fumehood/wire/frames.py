"""A frame is a length, a kind, an id and a payload.

Only the host starts anything, and it picks every id. A request is answered by one DONE or FAIL with
its id. Some requests also open a channel with that id: a byte stream each way, paced by CREDIT.
Arguments and answers are fields joined by NUL, which no path, argument or variable can hold.
"""

import struct

HEADER = struct.Struct(">IBI")
MAX_PAYLOAD = 4 << 20  # twice what Linux takes for one command's arguments and environment
CHUNK = 256 << 10  # the most that one DATA frame carries, so that channels take turns
WINDOW = 1 << 20  # what each side may send on a channel before it needs CREDIT

# Answers
DONE = 1  # the request's results
FAIL = 2  # errno
EXIT = 3  # status; follows a SPAWN's DONE, under the same id

# Channels
DATA = 4
EOF = 5  # on a channel that writes a file, the guest's EOF says that all was written
CREDIT = 6  # bytes
BROKEN = 7  # errno; the guest could not read or write the channel's descriptor
CLOSE = 8

# Streams
HELLO = 9  # the guest sends nothing on a new stream until the host has
GOODBYE = 10  # in place of the end of a stream that cannot end; the guest answers with the same

# Requests
BIND = 16  # folder, most processes, largest file, NAME=VALUE...
SPAWN = 17  # folder, flags, rows, columns, argument count, arguments..., NAME=VALUE...
SIGNAL = 18  # command, signal
KILL = 19  # command; ends it and all that it started
RESIZE = 20  # command, rows, columns
USAGE = 21  # -> command, memory, threads, CPU milliseconds, bytes written, for each command
READ = 22  # path
WRITE = 23  # path, mode
LIST = 24  # path; the channel carries ENTRY_FIELDS fields for each entry
STAT = 25  # path -> one entry
MKDIR = 26  # path
REMOVE = 27  # path
LISTEN = 28  # address, ports...
UNLISTEN = 29  # address
ACCEPT = 30  # -> address, port, handed over
CONNECT = 31  # port -> handed over
QUERY = 32  # -> asker, DNS packet in hex
ANSWER = 33  # asker, DNS packet in hex
REFUSED = 34  # -> address, port: a connection that found no listener
SIGNAL_ALL = 35  # signal
FORKED = 36  # commands...; a new host has the sandbox, and knows of nothing under way but these

# SPAWN's flags
STDIN = 1  # without it, the command reads /dev/null
TERMINAL = 2
SIDE = 4  # a socket on descriptors 3 and 4
MERGE = 8  # stderr goes to stdout, which keeps their order

# A command's channels, counted from its id. The first carries stdin one way and stdout the other.
STDERR_OFFSET = 1
SIDE_OFFSET = 2
COMMAND_IDS = 3

ENTRY_FIELDS = 7  # name, mode, size, mtime in ns, ctime in ns, inode, link target

GATEWAY_ADDRESS = "127.0.0.53"  # DNS and the proxy; not 127.0.0.1, whose ports belong to the agent
TOOLS_HOST = "tools.fumehood.internal"  # the gateway itself answers for it
PROXY_PORT = 1023  # privileged outside, so no development server wants it


class FrameError(Exception):
    """The peer broke the framing."""


def encode(kind: int, ident: int, payload: bytes = b"") -> bytes:
    if len(payload) > MAX_PAYLOAD:
        raise FrameError(f"a frame of {len(payload)} bytes is over the limit of {MAX_PAYLOAD}")
    return HEADER.pack(len(payload), kind, ident) + payload


def join(*fields: bytes | int) -> bytes:
    return b"\0".join([field if isinstance(field, bytes) else b"%d" % field for field in fields])


class Decoder:
    """Cuts a byte stream into frames. An oversized one is refused on its header alone."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        buffer = self._buffer
        buffer += data
        frames = []
        at = 0
        with memoryview(buffer) as view:
            while len(view) - at >= HEADER.size:
                length, kind, ident = HEADER.unpack_from(view, at)
                if length > MAX_PAYLOAD:
                    raise FrameError(f"a frame of {length} bytes is over the limit of {MAX_PAYLOAD}")
                end = at + HEADER.size + length
                if end > len(view):
                    break
                frames.append((kind, ident, bytes(view[end - length : end])))
                at = end
        del buffer[:at]
        return frames
