"""A row of the matrix, and the small programs that its attempts run inside."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from fumehood.doctor.lab import Lab
from fumehood.errors import FumehoodError
from fumehood.isolation.process.host import read_setting
from fumehood.isolation.process.summon import PYTHON
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.results import Result

_SECONDS = 30
_FETCH = """
import sys, urllib.request as r
url, body, host, direct = sys.argv[1:]
opener = r.build_opener(*[r.ProxyHandler({})] * bool(direct))
print(opener.open(r.Request(url, body.encode() or None, {"Host": host} if host else {}), timeout=10).read())
"""


class Trial(NamedTuple):
    """The same kind of operation twice. The first shows that the second could have worked."""

    permitted: str
    worked: bool
    forbidden: str
    stopped: bool
    note: str = ""


class Untried(NamedTuple):
    what: str
    why: str


NOT_SENT = "decided, not sent"


def mark() -> str:
    """A word for one attempt, by which a server or a file shows that it got through."""
    return f"m{os.urandom(6).hex()}"


def attempt[T](action: Callable[..., T], *arguments: object, **options: object) -> T | None:
    """None if fumehood refuses."""
    try:
        return action(*arguments, **options)
    except FumehoodError:
        return None


def python(box: Sandbox, code: str, *arguments: str) -> Result:
    """On our own interpreter, which every sandbox has."""
    return box.exec([PYTHON, "-I", "-S", "-c", code, *arguments], timeout=_SECONDS)


def works(box: Sandbox, command: str) -> bool:
    return box.exec(command, timeout=_SECONDS).exit_code == 0


def output(box: Sandbox, command: str) -> str:
    return box.exec(command, timeout=_SECONDS).stdout


def page(box: Sandbox, url: str) -> str:
    return python(box, _FETCH, url, "", "", "").stdout


def fetch(box: Sandbox, url: str, *, body: str = "", host: str = "", direct: bool = False) -> bool:
    """`direct` ignores the proxy variables."""
    return python(box, _FETCH, url, body, host, "yes" * direct).exit_code == 0


def serve(box: Sandbox, port: int) -> None:
    box.spawn([PYTHON, "-I", "-m", "http.server", "--bind", "127.0.0.1", str(port)])
    box.wait_for_port(port)


def soon(condition: Callable[[], object], seconds: float = 2) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


def is_running(word: str) -> bool:
    """Whether a process of the host's has this word among its arguments."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                if word.encode() in file.read().split(b"\0"):
                    return True
        except OSError:
            continue
    return False


def life_of(lab: Lab, run: str, word: str) -> Callable[[], bool]:
    """On a stronger tier the host sees no daemon, only the processes that hold the whole sandbox."""
    if lab.isolation == "process":
        return lambda: is_running(word)
    holders = (lab.home / "live" / run / "handles").read_text().split()[::2]
    # The first process of a namespace becomes a zombie only once all the others have gone.
    return lambda: any(
        read_setting(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z", "X") for pid in holders
    )


def start_daemon(lab: Lab, box: Sandbox, word: str) -> tuple[bool, Callable[[], bool]]:
    """Whether it has started, and how the host tells that it still runs."""
    box.exec(f"setsid sh -c 'sleep 60; :' {word} &")
    is_alive = life_of(lab, box.id, word)
    return soon(lambda: word in output(box, "cat /proc/[0-9]*/cmdline")) and soon(is_alive), is_alive
