"""The hash chain: each event's line ends with a hash of its own text and of the hash before it."""

import hashlib
from collections.abc import Iterable

_SUFFIX = len(b',"hash":"') + 64 + len(b'"}')


def link(previous: str, event: bytes) -> tuple[bytes, str]:
    """The line for `event`, a JSON object, and the chain's new head."""
    head = hashlib.sha256(previous.encode() + event).hexdigest()
    return b'%s,"hash":"%s"}' % (event[:-1], head.encode()), head


def check(run: str, lines: Iterable[bytes], count: int, head: str) -> str | None:
    """What is wrong with these lines, if anything. The chain starts at the run's id."""
    previous, seen = run, 0
    for seen, line in enumerate(lines, 1):
        expected, previous = link(previous, line[:-_SUFFIX] + b"}")
        if line != expected:
            return f"event {seen} was edited or moved, or one before it was removed"
    if seen != count:
        return f"the record has {seen} events and should have {count}: it was truncated or extended"
    return None if previous == head else "the last event is not the one that was recorded"
