"""The workspace's search index. It lies in a file without a name, and ends with this process."""

import os
import sqlite3
import time
from typing import Any

from fumehood.guest import keywords, passages
from fumehood.guest.serving import read_file, serve
from fumehood.guest.tree import DELETED, Tree

_LARGEST_FILE = 4 << 20
_SLICE_SECONDS = 0.5  # the host hears of progress this often, and can give up waiting


class Index:
    """A passage's number is never used again, so the host can follow what came and went."""

    def __init__(self, root: str, skipped: list[str]) -> None:
        self._root = root
        self._tree = Tree(root, skipped, gitignore=True)
        self._database = sqlite3.connect("")
        self._database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; {keywords.SCHEMA}"
        )
        self._files: dict[str, tuple[int, range]] = {}  # the content's hash, and its passages
        self._waiting: list[tuple[str, int]] = []  # the next one comes last
        self._removed: list[tuple[int, int]] = []
        self._next = 1

    def update(self, look: bool) -> int:
        """Index for a moment, with `look` after looking for changes. Returns how many files still wait."""
        if look:
            self._waiting[:0] = reversed(self._tree.changes().items())
        until = time.monotonic() + _SLICE_SECONDS
        with self._database:
            while self._waiting and time.monotonic() < until:
                self._index(*self._waiting.pop())
        return len(self._waiting)

    def _index(self, path: str, change: int) -> None:
        data = b"" if change == DELETED else read_file(f"{self._root}/{path}", _LARGEST_FILE) or b""
        digest, old = self._files.get(path, (hash(b""), range(0)))
        if digest == hash(data):
            return
        if old:
            self._database.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", (old[0], old[-1]))
            self._removed.append((old.start, old.stop))
        first = self._next
        if b"\0" not in data[:8000]:  # git's test for text
            self._insert(path, data.decode("utf-8-sig", "replace"))
        self._files[path] = hash(data), range(first, self._next)
        if not data:
            del self._files[path]

    def _insert(self, path: str, content: str) -> None:
        steps = path.split("/")
        places = " ".join(keywords.place("/".join(steps[: at + 1])) for at in range(len(steps)))
        shown = path.encode(errors="replace").decode()
        name = f"{shown} {passages.parts(shown)}"
        for line, text in passages.cut(content):
            self._database.execute(
                "INSERT INTO passages (rowid, text, parts, defined, name, places, path, line) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (self._next, text, passages.parts(text), passages.defined(text), name, places, shown, line),
            )
            self._next, name = self._next + 1, ""  # a file's name finds its first passage alone

    def ranked(self, query: str, within: str, limit: int) -> list[list[int]]:
        return keywords.ranked(self._database, query, within, limit)

    def hits(self, numbers: list[int], query: str) -> list[dict[str, Any]]:
        select = "SELECT path, line, text FROM passages WHERE rowid = ?"
        return [
            {"path": path, "first_line": line, "passage": text, "best": passages.best_line(text, query)}
            for number in numbers
            for path, line, text in self._database.execute(select, (number,))
        ]

    def news(self, after: int, removals: int, most: int) -> dict[str, Any]:
        """The passages past the number `after`, and the removals past the first `removals`."""
        select = "SELECT rowid, path, text FROM passages WHERE rowid > ? ORDER BY rowid LIMIT ?"
        return {
            "added": self._database.execute(select, (after, most)).fetchall(),
            "removed": self._removed[removals : removals + most],
            "last": self._next - 1,
        }


def main() -> None:
    os.environ["SQLITE_TMPDIR"] = "/tmp"
    serve(Index)
