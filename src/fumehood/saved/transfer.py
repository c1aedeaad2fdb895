"""Carries trees between a sandbox and the store. Only what differs travels. For a thread."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from fumehood.errors import WorkspaceError
from fumehood.saved.trees import MOST_ENTRIES, Item, Listing, Writer, is_storable
from fumehood.wire import trees
from fumehood.wire.trees import Entry
from fumehood.workspace.trees import chunks_of

_TICK_NS = 20_000_000  # files are stamped by a coarse clock
_MOST_LISTED = 1 << 30


class Likeness(NamedTuple):
    """A stored tree that a folder inside was equal to at some time."""

    folder: Path
    listing: Listing
    since_ns: int

    def stored(self, path: bytes) -> bytes:
        return b"%s/%s" % (os.fsencode(self.folder), path)

    def match(self, entry: Entry) -> Item | None:
        """The stored file that this one still is. Nothing inside can set a change time."""
        item = self.listing.get(entry.path)
        if item is None or item != Item.of(entry, item.origin):
            return None
        if entry.ctime_ns < self.since_ns - _TICK_NS:
            return item
        try:  # in a layer it is the stored file itself, whose time each new hard link moves on
            return item if os.lstat(self.stored(entry.path)).st_ctime_ns == entry.ctime_ns else None
        except FileNotFoundError:
            return None


UNLIKE = Likeness(Path(), {}, 0)


class Transfer:
    def __init__(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        self._requests = requests
        self._answers = answers

    def _ask(self, request: int, top: str, pieces: Iterable[bytes]) -> None:
        self._requests.write(Entry(os.fsencode(top), request).pack())
        self._requests.writelines(pieces)
        self._requests.write(trees.END)
        self._requests.flush()

    def list(self, top: str, left_out: Iterable[str]) -> dict[bytes, Entry]:
        self._ask(trees.LIST, top, (Entry(os.fsencode(path)).pack() for path in left_out))
        found, size = {}, 0
        for entry in trees.entries(self._answers):
            found[entry.path] = entry
            size += len(entry.path) + len(entry.target) + _MOST_LISTED // MOST_ENTRIES // 2
            if size > _MOST_LISTED or len(found) > MOST_ENTRIES:
                raise WorkspaceError(f"{top} holds over {MOST_ENTRIES:,} files; remove some")
        return found

    def capture(self, top: str, present: dict[bytes, Entry], writer: Writer, like: Likeness) -> None:
        wanted = []
        for entry in present.values():
            if stat.S_ISREG(entry.mode):
                item = like.match(entry)
                if not (item and writer.share(entry.path, like.stored(entry.path), item)):
                    writer.reserve(entry.size)
                    wanted.append(entry)
            elif is_storable(entry.mode):
                writer.add(entry)
        self._ask(trees.SEND, top, (entry.pack() for entry in wanted))
        for entry in wanted:
            writer.add(entry, trees.content(self._answers, entry.size))

    def restore(self, top: str, left_out: Iterable[str], wanted: Likeness, like: Likeness) -> None:
        """Make the folder `top` equal to `wanted`."""
        present = self.list(top, left_out := set(left_out))
        covered = tuple(os.fsencode(f"{path}/") for path in left_out)

        def same(entry: Entry) -> bool:
            item = like.match(entry) if stat.S_ISREG(entry.mode) else Item.of(entry)
            return item is not None and item == wanted.listing.get(entry.path)

        def stays_a_folder(entry: Entry) -> bool:
            return stat.S_ISDIR(entry.mode) and stat.S_ISDIR(wanted.listing.get(entry.path, Item(0)).mode)

        def steps() -> Iterator[bytes]:
            right = {path for path, entry in present.items() if same(entry)}
            for path, entry in reversed(present.items()):
                if path not in right and not stays_a_folder(entry):
                    yield Entry(path).pack()
            for path, item in wanted.listing.items():
                if path not in right and not (path + b"/").startswith(covered):
                    yield Entry(path, item.mode, item.size, item.mtime_ns, 0, item.target).pack()
                    yield from chunks_of(os.fsdecode(wanted.stored(path))) if item.size else ()

        self._ask(trees.PUT, top, steps())
        trees.exactly(self._answers, len(trees.END))

    def end(self) -> None:
        self._requests.write(trees.END)
        self._requests.flush()
        self._answers.read(1)  # until it has let the other processes go on
