"""The loop of a helper that the host starts on demand: a JSON line in on descriptor 3, and one out."""

import json
import os
import stat
from collections.abc import Callable
from typing import Any


class Problem(Exception):
    """For the caller to read. `kind` is usage, timeout or failed."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def read_file(path: str, most: int) -> bytes | None:
    """None for what is missing, larger, or no regular file: a pipe would block for ever."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            info = os.fstat(file.fileno())
            return file.readall() if stat.S_ISREG(info.st_mode) and info.st_size <= most else None
    except OSError:
        return None


def serve(make: Callable[..., object]) -> None:
    """The first line has the arguments for `make`. Each later one names a method of what it made."""
    with open(3, "rb") as requests, open(4, "wb") as replies:
        helper = make(**json.loads(requests.readline()))
        for line in requests:
            method, arguments = json.loads(line)
            reply: dict[str, Any]
            try:
                reply = {"result": getattr(helper, method)(**arguments)}
            except Problem as problem:
                reply = {"kind": problem.kind, "message": str(problem)[:2000]}
            # Lone surrogates, as in an undecodable file name, are not valid in JSON.
            replies.write(json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n")
            replies.flush()
