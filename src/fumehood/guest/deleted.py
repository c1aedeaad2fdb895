"""Names a deleted file that a process still holds. gVisor cannot store one, and ends the sandbox if it tries."""

import contextlib
import os
from collections.abc import Iterator

_IN_MEMORY = ("/dev/", "/memfd:", "/SYSV", "/proc/", "/[")
_SUFFIX = " (deleted)"


def _held(process: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for link in ("cwd", "exe", *(f"fd/{fd}" for fd in os.listdir(f"{process}/fd"))):
            with contextlib.suppress(OSError):
                yield os.readlink(f"{process}/{link}")
    with contextlib.suppress(OSError), open(f"{process}/maps", errors="replace") as maps:
        yield from (line.rstrip("\n").split(None, 5)[-1] for line in maps)


def main() -> None:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        for path in _held(f"/proc/{pid}"):
            if path.startswith("/") and path.endswith(_SUFFIX) and not path.startswith(_IN_MEMORY):
                os.write(1, os.fsencode(f"process {pid} holds the deleted file {path.removesuffix(_SUFFIX)}"))
                return
