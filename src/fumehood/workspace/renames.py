"""Tells which file became which, by content, as git does: the same bytes, or at least half of the lines."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import Change
from fumehood.workspace.originals import stored_bytes

LARGEST_COMPARED = 1 << 20
_MOST_BYTES_COMPARED = 32 << 20  # on each side; past it, only equal files are paired
_COMMON = 50  # a line that is in more files than this tells nothing about any of them
_LEAST_ALIKE = 50


class Rename(NamedTuple):
    source: bytes
    similarity: int  # per cent


def _texts(
    files: Mapping[bytes, Version], read: Callable[[bytes], bytes]
) -> Iterator[tuple[bytes, Counter[bytes]]]:
    room = _MOST_BYTES_COMPARED
    for name, version in files.items():
        if version.mode != LINK and 0 < version.size <= min(room, LARGEST_COMPARED):
            room -= version.size
            yield name, Counter(read(name).replace(b"\r\n", b"\n").splitlines(keepends=True))


def _weight(lines: Counter[bytes]) -> int:
    return sum(len(line) * times for line, times in lines.items())


def _alike(
    gone: dict[bytes, Counter[bytes]], come: Iterable[tuple[bytes, Counter[bytes]]]
) -> Iterator[tuple[int, bytes, bytes]]:
    holders = defaultdict(list)
    for name, lines in gone.items():
        for line in lines:
            holders[line].append(name)
    for name, lines in come:
        shared: Counter[bytes] = Counter()
        for line in lines:
            for holder in holders[line] if len(holders.get(line, ())) in range(1, _COMMON) else ():
                shared[holder] += len(line)
        for source, _ in shared.most_common(4):
            whole = max(_weight(lines), _weight(gone[source]))
            if (score := 100 * _weight(lines & gone[source]) // whole) >= _LEAST_ALIKE:
                yield min(score, 99), source, name


def paired(
    gone: Mapping[bytes, Version],
    come: Mapping[bytes, Version],
    read_gone: Callable[[bytes], bytes],
    read_come: Callable[[bytes], bytes],
) -> dict[bytes, Rename]:
    """By new name. Empty files are never paired, and of equal files those with the same last name go first."""
    found: dict[bytes, Rename] = {}
    gone, come, last = dict(gone), dict(come), os.path.basename
    for with_name in (True, False):
        equal = defaultdict(list)
        for name, version in reversed(gone.items()):
            equal[version.digest, version.mode == LINK, last(name) * with_name].append(name)
        for name, version in list(come.items()):
            if version.size and (
                sources := equal[version.digest, version.mode == LINK, last(name) * with_name]
            ):
                found[name] = Rename(source := sources.pop(), 100)
                del gone[source], come[name]
    scored = _alike(dict(_texts(gone, read_gone)), _texts(come, read_come)) if gone and come else ()
    for score, source, name in sorted(scored, key=lambda each: (-each[0], last(each[1]) != last(each[2]))):
        if source in gone and name not in found:
            found[name] = Rename(source, score)
            del gone[source]
    return found


def renames(changes: Iterable[Change], blobs: Path) -> dict[bytes, Rename]:
    gone, come = {}, {}
    for change in changes:
        if change.old and not change.new:
            gone[change.name] = change.old
        elif change.new and not change.old:
            come[change.name] = change.new
    return paired(
        gone,
        come,
        lambda name: stored_bytes(blobs, gone[name].digest),
        lambda name: stored_bytes(blobs, come[name].digest),
    )
