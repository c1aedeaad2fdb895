"""At a terminal, `exec` ends by offering the diff and the apply."""

import contextlib
import os
import select
import signal
import termios
import time

from fumehood.cli.changes import apply_and_tell, show_diff
from fumehood.cli.output import say
from fumehood.errors import FumehoodError
from fumehood.record.store import Run, Store
from fumehood.workspace.kept import Kept

# Cancel any open sequence, then reset the character set and style; reverse video is ours alone.
_QUESTION = b"\x18\x0f\x1b(B\x1b[0m\x1b[7m fumehood \x1b[0m d: see the diff, a: apply, Enter: decide later > "
_QUIET_SECONDS = 0.5
_MOST_NOISE_SECONDS = 5
_PATIENCE_SECONDS = 300  # a script may have a terminal and nobody at it


def _fall_quiet() -> bool:
    """Drop keys that were typed ahead, and the terminal's replies to what the sandbox asked it."""
    deadline = time.monotonic() + _MOST_NOISE_SECONDS
    while time.monotonic() < deadline:
        noisy = select.select([0], [], [], _QUIET_SECONDS)[0]
        termios.tcflush(0, termios.TCIFLUSH)
        if not noisy:
            return True
    return False


def _ask() -> str:
    if not _fall_quiet():
        return ""
    os.write(2, _QUESTION)
    line = os.read(0, 4096) if select.select([0], [], [], _PATIENCE_SECONDS)[0] else b""
    if not line.endswith(b"\n"):
        os.write(2, b"\n")
        return ""
    return line.decode(errors="replace").strip().lower()


def offer(store: Store, run: Run) -> None:
    """Whatever goes wrong here, the changes go on waiting and the exit code stays the command's."""
    if os.environ.get("CI") or run.status == "stopped":
        return None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # these went to the sandbox until now
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    kept = Kept(store, run)
    with contextlib.suppress(KeyboardInterrupt, OSError, termios.error):
        try:
            while (answer := _ask()) in ("d", "diff"):
                show_diff(kept)
            if answer in ("a", "apply"):
                return apply_and_tell(kept)
        except FumehoodError as error:
            say(str(error))
    return say(f"the changes wait: fumehood apply {run.id}")
