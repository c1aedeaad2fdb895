"""The owner's terminal, while a sandbox writes to it."""

import contextlib
import os
import re
from collections.abc import Iterator

# A string sequence can set the clipboard, open or read a file, or pass through tmux. Titles, links,
# colours and prompt marks go through; any other is renumbered into one that terminals swallow.
_OPENING = rb"(?:\x1b[\x00-\x1a\x1c-\x1f\x7f-\xff]*+[\]P_^Xk]|\xc2[\x90\x98\x9d-\x9f])"
_UNSAFE = re.compile(rb"(?!\x1b\](?:[01248]|1[012]|133);)" + _OPENING)
_UNFINISHED = re.compile(rb"(?:\x1b[\x00-\x1a\x1c-\x1f\x7f-\xff]*+|\x1b\][0-9]{0,3}|\xc2)\Z")
_SWALLOWED = b"\x1b]99999;"
_LONGEST_HELD = 64


class Screen:
    """Filters a byte stream on its way to a terminal."""

    def __init__(self) -> None:
        self._held = b""

    def filter(self, data: bytes) -> bytes:
        data = self._held + data
        cut = match.start() if (match := _UNFINISHED.search(data)) else len(data)
        self._held = data[cut:][:_LONGEST_HELD]
        return _UNSAFE.sub(lambda _: _SWALLOWED, data[:cut])


def is_interactive() -> bool:
    try:
        return all(map(os.isatty, (0, 1, 2))) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


@contextlib.contextmanager
def raw() -> Iterator[None]:
    """Keys go inside as they are, so Ctrl-C reaches only what runs in the foreground there."""
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        # Flushed, so that no answer to a query from inside is left for the owner's shell to read.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
