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
_UNFINISHED_STYLE = re.compile(rb"(?:\x1b(?:\[[0-?]{0,60})?|\xc2+)\Z")
_NOT_PLAIN = re.compile(rb"\x1b\[[0-?]*[@-~]|[\x00-\x06\x0b\x0c\x0e-\x1f]|\xc2++(?![\xa0-\xbf])[\x80-\x9f]?")
_COLOUR = re.compile(rb"\x1b\[(?:0?[01]?|22|3[0-79]|9[0-7])(?:;(?:0?[01]|22|3[0-79]|9[0-7]))*m")
# A program that was killed could not undo these: the other screen, a hidden cursor, mouse reports, styles.
_RESTORE = b"\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[0m"


class Screen:
    """Filters a byte stream on its way to a terminal."""

    def __init__(self, *, plain: bool = False) -> None:
        """A `plain` screen takes text and colours alone, so that nothing on it can pass for our prompt."""
        self._plain = plain
        self._held = b""

    def filter(self, data: bytes) -> bytes:
        data = self._held + data
        cut = (
            match.start()
            if (match := (_UNFINISHED_STYLE if self._plain else _UNFINISHED).search(data))
            else len(data)
        )
        self._held = data[cut:][:_LONGEST_HELD]
        if self._plain:
            return _NOT_PLAIN.sub(lambda match: match[0] if _COLOUR.fullmatch(match[0]) else b"", data[:cut])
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
        with contextlib.suppress(termios.error, OSError):
            os.write(1, b"\x18" + _RESTORE)
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
