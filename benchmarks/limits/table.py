"""A limit, and the inputs that try it. Each input is made when it is needed, in the process that tries it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

KIB, MIB = 1 << 10, 1 << 20
Input = Callable[[], Any]


class Limit(NamedTuple):
    name: str
    attempt: Callable[[Any], object]  # runs in an empty folder
    refusal: str  # words of it
    under: Input  # must pass
    over: Input | None  # must be refused with those words; None where the rest is cut off
    awkward: dict[str, Input] = {}  # within the limit, and shaped to be slow: must pass, or be refused by us
    quick: bool = False  # the tests try it too
    memory: int = 1024 * MIB  # the cap
    seconds: int = 20  # of CPU


class Refusal(Exception):
    """For an interface that refuses with a reply, where others raise."""


def filled(size: int, piece: str, start: str = "", end: str = "") -> str:
    return start + piece * ((size - len(start) - len(end)) // len(piece)) + end


def numbered(size: int, piece: str, start: str = "", end: str = "") -> str:
    """Each # becomes another number."""
    count = (size - len(start) - len(end)) // len(piece.replace("#", "0000000"))
    return start + "".join(piece.replace("#", f"{number:07}") for number in range(count)) + end


def saved(name: str, content: str | bytes | int) -> Path:
    """A number stands for so many zeros, which take no room."""
    with (path := Path(name).absolute()).open("wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        else:
            file.write(content.encode() if isinstance(content, str) else content)
    return path
