"""Changes as a patch in git's format."""

import base64
import difflib
import functools
import hashlib
import io
import itertools
import operator
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fumehood.errors import WorkspaceError
from fumehood.workspace.base import LINK, Version
from fumehood.workspace.changes import LARGEST_TEXT, ChangeSet
from fumehood.workspace.originals import stored_bytes
from fumehood.workspace.renames import renames
from fumehood.workspace.trees import chunks_of

_MOST_COMPARED = 20_000  # lines; difflib is quadratic, so a larger rewrite is shown as one hunk
_MOST_WORK = 10_000_000  # pairs of lines that difflib may look at; what is left then is shown as replaced
_MOST_LINES = 4_000_000  # of both versions; as lists, more would take gigabytes
_CONTEXT = 3
_MOST_BINARY = 16 << 20  # bytes in one patch, unless more is asked for
_ROW = 52  # bytes of a binary patch to a line, whose first letter gives their number
_LENGTHS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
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


def _texts(blobs: Path, old: Version | None, new: Version | None) -> tuple[bytes, bytes] | None:
    """None for content that is not text. What was text stays text, whatever was added to it."""
    if any(version and version.size > LARGEST_TEXT for version in (old, new)):
        return None
    before, after = (stored_bytes(blobs, version.digest) if version else b"" for version in (old, new))
    if (not _is_text(after) and not (before and _is_text(before))) or not (_is_text(before) or after):
        return None
    return before, after


def _marked(sign: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield sign + line if line.endswith(b"\n") else b"%s%s\n\\ No newline at end of file\n" % (sign, line)


def _span(start: int, end: int) -> bytes:
    return b"%d" % (start + 1) if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _shared(a: list[bytes], b: list[bytes]) -> int:
    return next(
        itertools.compress(itertools.count(), map(operator.ne, a, b, strict=False)), min(len(a), len(b))
    )


class _Bounded(difflib.SequenceMatcher[bytes]):
    """difflib is cubic at worst, as where every other line has changed."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, old, new)
        places = self.b2j  # type: ignore[attr-defined]
        self._work = [0, *itertools.accumulate(3 + len(places.get(line, ())) for line in old)]
        self._left = _MOST_WORK

    def find_longest_match(
        self, alo: int = 0, ahi: Any = None, blo: int = 0, bhi: Any = None
    ) -> difflib.Match:
        self._left -= self._work[ahi] - self._work[alo]
        return (
            super().find_longest_match(alo, ahi, blo, bhi) if self._left > 0 else difflib.Match(alo, blo, 0)
        )


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Compares only what lies between the lines that both versions start and end with."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        head = _shared(old, new)
        tail = _shared(old[head:][::-1], new[head:][::-1])
        middles = old[head : len(old) - tail], new[head : len(new) - tail]
        inner = []
        if all(middles) and 1 < max(map(len, middles)) <= _MOST_COMPARED:
            inner = _Bounded(*middles).get_matching_blocks()[:-1]
        blocks = [(0, 0, head), *((a + head, b + head, size) for a, b, size in inner)]
        blocks += [(len(old) - tail, len(new) - tail, tail), (len(old), len(new), 0)]
        self._blocks = [difflib.Match(*block) for block in blocks]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _one_hunk(before: bytes, after: bytes) -> Iterator[bytes]:
    counts = (text.count(b"\n") + (text[-1:] not in b"\n") for text in (before, after))
    yield b"@@ -%s +%s @@\n" % tuple(_span(0, count) for count in counts)
    for sign, text in ((b"-", before), (b"+", after)):
        yield from _marked(sign, [text[:-1].replace(b"\n", b"\n" + sign) + text[-1:]] if text else [])


def _hunks(before: bytes, after: bytes) -> Iterator[bytes]:
    if before.count(b"\n") + after.count(b"\n") > _MOST_LINES:
        yield from _one_hunk(before, after)
        return
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        yield b"@@ -%s +%s @@\n" % (_span(group[0][1], group[-1][2]), _span(group[0][3], group[-1][4]))
        for action, old_start, old_end, new_start, new_end in group:
            yield from _marked(b" " if action == "equal" else b"-", old[old_start:old_end])
            if action != "equal":
                yield from _marked(b"+", new[new_start:new_end])


def _deflated(path: Path | None) -> Iterator[bytes]:
    packer = zlib.compressobj()
    yield from map(packer.compress, chunks_of(path) if path else ())
    yield packer.flush()


def _rows(data: bytes) -> bytes:
    rows = (data[at : at + _ROW] for at in range(0, len(data), _ROW))
    return b"".join(b"%c%s\n" % (_LENGTHS[len(row)], base64.b85encode(row, pad=True)) for row in rows)


def _literal(path: Path | None) -> Iterator[bytes]:
    yield b"literal %d\n" % (path.stat().st_size if path else 0)
    left = b""
    for piece in _deflated(path):
        left += piece
        if whole := len(left) - len(left) % _ROW:
            yield _rows(left[:whole])
            left = left[whole:]
    yield _rows(left) + b"\n"


class _Writer:
    def __init__(self, blobs: Path, project: str | None, room: float, *, withholds: bool) -> None:
        self._withholds = withholds
        self._blobs = blobs
        self._project = project
        self._room = room

    @functools.cached_property
    def _algorithm(self) -> str:
        from fumehood.workspace.branches import Repository

        try:
            return Repository(self._project).object_format() if self._project else "sha1"
        except WorkspaceError:  # a folder without git
            return "sha1"

    def _name(self, path: Path | None) -> bytes:
        """git checks a binary file against its object's name."""
        digest = hashlib.new(self._algorithm, usedforsecurity=False)
        if path is None:
            return b"00" * digest.digest_size
        digest.update(b"blob %d\0" % path.stat().st_size)
        for chunk in chunks_of(path):
            digest.update(chunk)
        return digest.hexdigest().encode()

    def _binary(self, old: Version | None, new: Version | None) -> Iterator[bytes]:
        before, after = (self._blobs / each.digest if each else None for each in (old, new))
        yield b"index %s..%s\nGIT binary patch\n" % (self._name(before), self._name(after))
        yield from _literal(after)
        yield from _literal(before)

    def file(
        self, source: bytes, name: bytes, old: Version | None, new: Version | None, similarity: int = 0
    ) -> Iterator[bytes]:
        a, b = _quoted(b"a/", source), _quoted(b"b/", name)
        yield b"diff --git %s %s\n" % (a, b)
        if old and new:
            if old.mode != new.mode:
                yield b"old mode %o\nnew mode %o\n" % (old.mode, new.mode)
        elif only := old or new:
            yield b"%s file mode %o\n" % (b"deleted" if old else b"new", only.mode)
        if similarity:
            names = _quoted(b"", source), _quoted(b"", name)
            yield b"similarity index %d%%\nrename from %s\nrename to %s\n" % (similarity, *names)
        a, b = a if old else b"/dev/null", b if new else b"/dev/null"
        if old and new and old.digest == new.digest:
            return
        if self._withholds:  # in a form that git refuses to apply, where it would pass over a remark
            yield b"Binary files %s and %s differ\n" % (a, b)
        elif (texts := _texts(self._blobs, old, new)) is not None:
            if texts[0] != texts[1]:
                yield b"--- %s%s\n+++ %s%s\n" % (a, b"\t" * (b" " in a), b, b"\t" * (b" " in b))
                yield from _hunks(*texts)
        elif (size := sum(each.size for each in (old, new) if each)) <= self._room:
            self._room -= size
            yield from self._binary(old, new)
        else:
            yield b"Binary files %s and %s differ\n" % (a, b)


def patch(
    changes: ChangeSet, blobs: Path, project: str | None = None, binary: float | None = None
) -> Iterator[bytes]:
    """`binary` is how many bytes of binary files to carry; any others are only named."""

    def shown(version: Version | None) -> Version | None:
        return (
            replace(version, digest=changes.masked.get(version.digest, version.digest)) if version else None
        )

    writer = _Writer(blobs, project, _MOST_BINARY if binary is None else binary, withholds=changes.unmasked)
    moves, by_name = renames(changes.files, blobs), {change.name: change for change in changes.files}
    # git apply does not see that a renamed link has made room for a folder.
    folders = {os.fsencode(each) for change in changes.files if moves for each in Path(change.path).parents}
    links = {name for name, change in by_name.items() if change.old and change.old.mode == LINK}
    moves = {
        name: move for name, move in moves.items() if not (move.source in links and move.source in folders)
    }
    sources = {move.source for move in moves.values()}
    for change in changes.files:
        name, old, new = change.name, shown(change.old), shown(change.new)
        if move := moves.get(name):
            yield from writer.file(move.source, name, shown(by_name[move.source].old), new, move.similarity)
        elif old and new and (old.mode == LINK) != (new.mode == LINK):
            yield from writer.file(name, name, old, None)
            yield from writer.file(name, name, None, new)
        elif name not in sources:
            yield from writer.file(name, name, old, new)
