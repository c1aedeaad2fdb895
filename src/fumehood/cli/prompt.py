"""Asks the owner at the terminal, when the sandbox does not own it."""

import os
import select
import threading
import time
from collections.abc import Callable

import msgspec

from fumehood.gateway.approvals import Approval, described

# Cancel any open sequence, then reset the character set and style; reverse video is ours alone.
_BANNER = "\x18\x0f\x1b(B\x1b[0m\n\x1b[7m fumehood: the sandbox waits for your approval \x1b[0m\n"
_DEAF_SECONDS = 0.5  # so that a key meant for something else, or asked for from inside, is no answer
_ANSWERS = {"y": "yes", "yes": "yes", "a": "run", "always": "run"}


class Console:
    """While a question is open, nothing from inside is shown and no key goes inside."""

    def __init__(self, terminal: int) -> None:
        self.lock = threading.Lock()
        self.pending: Callable[[], list[Approval]] = list
        self._terminal = terminal

    @classmethod
    def if_there(cls) -> Console | None:
        try:
            terminal = os.open("/dev/tty", os.O_RDWR)
        except OSError:
            return None
        if os.tcgetpgrp(terminal) == os.getpgrp():
            return cls(terminal)
        os.close(terminal)
        return None

    def _write(self, text: str) -> None:
        with open(self._terminal, "w", closefd=False) as terminal:
            terminal.write(text)

    def _current(self, approval: Approval) -> Approval | None:
        return next((each for each in self.pending() if each.id == approval.id), None)

    def confirm(self, question: str) -> bool:
        with self.lock:
            self._write(f"{question} y: yes, n: no > ")
            return os.read(self._terminal, 4096).strip().lower() in (b"y", b"yes")

    def ask(self, approval: Approval) -> str:
        import termios

        with self.lock:
            if not (current := self._current(approval)):
                return "later"
            self._write(_BANNER + "\n".join(described(msgspec.to_builtins(current))) + "\n")
            time.sleep(_DEAF_SECONDS)
            termios.tcflush(self._terminal, termios.TCIFLUSH)
            self._write(f"Allow it? y: yes, {'a: yes for the rest of the run, ' * approval.for_run}n: no > ")
            while self._current(approval):
                if select.select([self._terminal], [], [], 0.1)[0]:
                    return _ANSWERS.get(
                        os.read(self._terminal, 4096).decode(errors="replace").strip().lower(), "no"
                    )
            termios.tcflush(self._terminal, termios.TCIFLUSH)
            self._write("(no longer waiting)\n")
            return "later"


def point_elsewhere(_: Approval) -> str:
    """The sandbox owns this terminal and could show anything on it, so the answer must come from another."""
    os.write(
        2, b"\r\nfumehood: a request waits for approval; run `fumehood approvals` in another terminal\a\r\n"
    )
    return "later"
