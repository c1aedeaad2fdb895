"""The watch for planted credentials, in a WebSocket's masked frames."""

import itertools

import pytest
import websockets
from hypothesis import given
from hypothesis import strategies as st
from support.shell import events, ok
from websockets.frames import Frame, Opcode

from fumehood import Sandbox
from fumehood.gateway.frames import Unmasker

# A real client, which compresses if the server lets it. What it sends comes after more than one message's worth.
CLIENT = """
import os, sys
sys.path.append("/library")
from websockets.sync.client import connect
with connect(sys.argv[1]) as socket:
    for text in ("x" * 300_000, open(os.path.expanduser(sys.argv[2])).read()):
        socket.send(text)
        assert socket.recv() == text
"""


@pytest.mark.parametrize(("sent", "hosts"), [("~/.aws/credentials", ["a.test"]), ("/etc/passwd", [])])
def test_a_planted_credential_in_a_message_is_seen(net, sent, hosts):
    library = {"source": websockets.__path__[0], "target": "/library/websockets"}
    with Sandbox(net.policy({"workspace": {"mounts": [library]}}, write=[net.a.place])) as box:
        ok(box, ["python3", "-c", CLIENT, f"wss://{net.a.place}/socket", sent])
    assert [each["host"] for each in events(box, "planted")] == hosts


@given(
    st.lists(st.tuples(st.binary(max_size=9), st.sampled_from([1, 20, 9000]), st.booleans()), max_size=4),
    st.lists(st.integers(1, 40), max_size=30),
    st.sampled_from([5, 100_000]),
)
def test_each_message_s_start_is_unmasked_however_its_bytes_arrive(messages, steps, most):
    stream = b"".join(
        Frame(Opcode.BINARY, seed, fin=False).serialize(mask=masked)
        + Frame(Opcode.CONT, seed * times).serialize(mask=masked)
        for seed, times, masked in messages
    )
    unmasker, cuts = Unmasker(most), [0, *itertools.accumulate(steps), None]
    found = b"".join(unmasker.feed(stream[start:end]) for start, end in itertools.pairwise(cuts))
    assert found == b"".join((seed * (1 + times))[:most] for seed, times, _ in messages)
