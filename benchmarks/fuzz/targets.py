"""A target is a function of bytes that raises if a property does not hold."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fumehood.record.home import remove_tree

TOP = Path(__file__).parents[2]
Check = Callable[[bytes], None]


class Target(NamedTuple):
    check: Check
    seeds: list[bytes]
    words: list[bytes]  # for the fuzzer to insert, since it cannot see into a regular expression


TARGETS: dict[str, Target] = {}


def target(seeds: Iterable[bytes], words: bytes = b"") -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        TARGETS[check.__name__] = Target(check, list(seeds), words.split())
        return check

    return register


def pieces(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp())
    try:
        yield folder
    finally:
        remove_tree(folder)
