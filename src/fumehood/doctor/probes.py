"""A row of the matrix, and the small programs that its attempts run inside."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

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
