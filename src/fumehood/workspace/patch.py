"""Changes as a patch in git's format."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import Change

_LARGEST_TEXT = 32 << 20
_MOST_COMPARED = 20_000  # lines; difflib is quadratic, so a larger rewrite is shown as one hunk
_CONTEXT = 3


def _quoted(prefix: bytes, name: bytes) -> bytes:
    escaped = re.sub(rb'["\\]|[^ -~]', lambda match: b"\\%03o" % match[0][0], name)
    return prefix + name if escaped == name else b'"%s%s"' % (prefix, escaped)


def _lines(blobs: Path, version: Version | None) -> list[bytes] | None:
    """None for content that is not text."""
    if version is None:
        return []
    data = (blobs / version.digest).read_bytes() if version.size <= _LARGEST_TEXT else b"\0"
    return None if b"\0" in data[:8000] else re.findall(rb"[^\n]*\n|[^\n]+", data)


def _marked(sign: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield sign + line if line.endswith(b"\n") else b"%s%s\n\\ No newline at end of file\n" % (sign, line)


def _span(start: int, end: int) -> bytes:
    return b"%d" % (start + 1) if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _shared(a: list[bytes], b: list[bytes]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Compares only what lies between the lines that both versions start and end with."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        head = _shared(old, new)
        tail = _shared(old[head:][::-1], new[head:][::-1])
        middles = old[head : len(old) - tail], new[head : len(new) - tail]
        inner = []
        if max(map(len, middles)) <= _MOST_COMPARED:
            inner = difflib.SequenceMatcher(None, *middles).get_matching_blocks()[:-1]
        blocks = [(0, 0, head), *((a + head, b + head, size) for a, b, size in inner)]
        blocks += [(len(old) - tail, len(new) - tail, tail), (len(old), len(new), 0)]
        self._blocks = [difflib.Match(*block) for block in blocks]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        yield b"@@ -%s +%s @@\n" % (_span(group[0][1], group[-1][2]), _span(group[0][3], group[-1][4]))
        for action, old_start, old_end, new_start, new_end in group:
            yield from _marked(b" " if action == "equal" else b"-", old[old_start:old_end])
            if action != "equal":
                yield from _marked(b"+", new[new_start:new_end])


def _file(blobs: Path, name: bytes, old: Version | None, new: Version | None) -> Iterator[bytes]:
    a, b = _quoted(b"a/", name), _quoted(b"b/", name)
    yield b"diff --git %s %s\n" % (a, b)
    if old and new:
        if old.mode != new.mode:
            yield b"old mode %o\nnew mode %o\n" % (old.mode, new.mode)
    elif only := old or new:
        yield b"%s file mode %o\n" % (b"deleted" if old else b"new", only.mode)
    a, b = a if old else b"/dev/null", b if new else b"/dev/null"
    before, after = _lines(blobs, old), _lines(blobs, new)
    if old and new and old.digest == new.digest:
        return
    if before is None or after is None:
        yield b"Binary files %s and %s differ\n" % (a, b)
    elif before != after:
        yield b"--- %s%s\n+++ %s%s\n" % (a, b"\t" * (b" " in a), b, b"\t" * (b" " in b))
        yield from _hunks(before, after)


def patch(changes: list[Change], blobs: Path) -> Iterator[bytes]:
    for change in changes:
        old, new = change.old, change.new
        swapped = old and new and (old.mode == LINK) != (new.mode == LINK)
        for pair in [(old, None), (None, new)] if swapped else [(old, new)]:
            yield from _file(blobs, change.name, *pair)
