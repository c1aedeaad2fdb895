"""A supervisor that has been taken over, played by a socket of the test's own."""

import asyncio
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import FumehoodError, SandboxError
from fumehood.gateway.streams import Stream
from fumehood.isolation.guest import Guest
from fumehood.wire import frames


class Impostor:
    def __init__(self, says):
        self.ours, self.theirs = socket.socketpair()
        self.theirs.setblocking(False)
        self.says = says

    async def start(self, compartment):
        pass

    async def connect(self, compartment):
        return Stream(self.ours)

    async def why_ended(self, compartment, answered):
        return "it has gone"

    def take_socket(self, compartment):
        raise ConnectionResetError

    async def answer(self):
        loop = asyncio.get_running_loop()
        await loop.sock_recv(self.theirs, 4096)
        await loop.sock_sendall(self.theirs, self.says)
        self.theirs.shutdown(socket.SHUT_WR)


def ask(call, says):
    async def main():
        guest = Guest(machine := Impostor(says), "code")
        await guest.start()
        answering = asyncio.create_task(machine.answer())
        try:
            return await asyncio.wait_for(call(guest), 5)
        finally:
            answering.cancel()
            guest.close(SandboxError())
            await asyncio.gather(answering, return_exceptions=True)
            machine.theirs.close()

    return asyncio.run(main())


def listing(name):
    entry = frames.join(name, 0o100644, 1, 0, 0, 1, b"")
    return frames.encode(frames.DONE, 1) + frames.encode(frames.DATA, 1, entry) + frames.encode(frames.EOF, 1)


def test_an_honest_listing_is_taken():
    assert [entry.name for entry in ask(lambda guest: guest.list("/"), listing(b"name"))] == ["name"]


@pytest.mark.parametrize(
    "says",
    [
        frames.HEADER.pack(1 << 31, frames.DONE, 1),
        frames.encode(200, 1),
        frames.encode(frames.DONE, 77),
        frames.encode(frames.FAIL, 1, b"os.system"),
        frames.encode(frames.DATA, 1, bytes(frames.WINDOW + 1)),
        frames.encode(frames.CREDIT, 1, b"-5"),
        listing(b"../../escape"),
        listing(b".."),
    ],
    ids=range(8),
)
def test_a_broken_frame_ends_the_sandbox_with_the_cause(says):
    with pytest.raises(SandboxError, match="broke the protocol"):
        ask(lambda guest: guest.list("/"), says)


CALLS = [Guest.usage, Guest.accept, Guest.query, Guest.refused, lambda guest: guest.stat("/")]
FIELDS = st.lists(st.sampled_from([b"1", b"-1", b"", b"x", b"\xff", b"127.0.0.1", b"9" * 30]), max_size=8)


@given(st.sampled_from(CALLS), st.integers(0, 9), FIELDS)
def test_any_answer_gives_a_value_or_one_of_our_errors(call, kind, fields):
    try:
        ask(call, frames.encode(kind, 1, frames.join(*fields)))
    except (FumehoodError, OSError) as error:
        assert not isinstance(error, TimeoutError)
