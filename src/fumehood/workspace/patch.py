"""Changes as a patch in git's format."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import LARGEST_TEXT, ChangeSet

_MOST_COMPARED = 20_000  # lines; difflib is quadratic, so a larger rewrite is shown as one hunk
_CONTEXT = 3
_LINE = rb"[^\n]*\n|[^\n]+"
_PRINTABLE = bytes(range(32, 127)) + b"\t\n\r"


def _quoted(prefix: bytes, name: bytes) -> bytes:
    escaped = re.sub(rb'["\\]|[^ -~]', lambda match: b"\\%03o" % match[0][0], name)
    return prefix + name if escaped == name else b'"%s%s"' % (prefix, escaped)


def _is_text(data: bytes) -> bool:
    """Not git's test alone: one NUL in a comment would hide a script from whoever reviews it."""
    start = data[:8000]
    return (
        b"\0" not in start
        or start.startswith(b"#!")
        or len(start.translate(None, _PRINTABLE)) < len(start) * 0.3
    )


def _lines(blobs: Path, old: Version | None, new: Version | None) -> tuple[list[bytes], list[bytes]] | None:
    """None for content that is not text. What was text stays text, whatever was added to it."""
    if any(version and version.size > LARGEST_TEXT for version in (old, new)):
        return None
    before, after = ((blobs / version.digest).read_bytes() if version else b"" for version in (old, new))
    if (not _is_text(after) and not (before and _is_text(before))) or not (_is_text(before) or after):
        return None
    return re.findall(_LINE, before), re.findall(_LINE, after)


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
    if old and new and old.digest == new.digest:
        return
    if (lines := _lines(blobs, old, new)) is None:
        yield b"Binary files %s and %s differ\n" % (a, b)
    elif lines[0] != lines[1]:
        yield b"--- %s%s\n+++ %s%s\n" % (a, b"\t" * (b" " in a), b, b"\t" * (b" " in b))
        yield from _hunks(*lines)


def patch(changes: ChangeSet, blobs: Path) -> Iterator[bytes]:
    for change in changes.files:
        old, new = (
            replace(each, digest=changes.masked.get(each.digest, each.digest)) if each else None
            for each in (change.old, change.new)
        )
        swapped = old and new and (old.mode == LINK) != (new.mode == LINK)
        for pair in [(old, None), (None, new)] if swapped else [(old, new)]:
            yield from _file(blobs, change.name, *pair)
