"""A run's changes file by file, cut to what a page can show."""

import os
import re

from fumehood.sandbox.results import Changes
from fumehood.text import one_line

_MOST_FILES, _LONGEST_NAME = 2000, 4096
_LONGEST_FILE, _LONGEST_WHOLE = 200_000, 4_000_000  # characters


def _unquoted(name: str) -> str:
    """git writes a name's unusual bytes as C would."""
    if name.startswith('"'):
        name = os.fsdecode(name[1:-1].encode().decode("unicode_escape").encode("latin-1"))
    return one_line(name, _LONGEST_NAME)


def _name(header: str) -> str:
    if renamed := re.search(r"(?m)^rename from (.*)\nrename to (.*)$", header):
        return " → ".join(map(_unquoted, renamed.groups()))
    both = header.partition("\n")[0].removeprefix("diff --git ")
    return _unquoted(both[len(both) // 2 + 1 :]).removeprefix("b/")


def _kind(header: str) -> str:
    words = {"\nnew file": "added", "\ndeleted file": "deleted", "\nrename from": "renamed"}
    return next((kind for word, kind in words.items() if word in header), "modified")


def shown(changes: Changes) -> dict[str, object]:
    pieces, room, files = re.split(r"(?m)^(?=diff --git )", changes.readable)[1:], _LONGEST_WHOLE, []
    for piece in pieces[:_MOST_FILES]:
        header, at, rest = piece.partition("\n@@")
        notes = re.findall(r"(?m)^(?:(?:old|new) mode .*|new file mode (?!100644).*|Binary file)$", header)
        text = (at + rest)[1 : 1 + min(room, _LONGEST_FILE)]
        room -= len(text)
        files.append(
            {
                "path": _name(header),
                "kind": _kind(header),
                "notes": notes,
                "added": rest.count("\n+"),
                "removed": rest.count("\n-"),
                "hunks": text,
                "cut": len(text) < len(at + rest) - 1,
            }
        )
    behind = changes.left_out | dict.fromkeys(changes.ignored, "ignored by git")
    left = [[one_line(path, _LONGEST_NAME), why] for path, why in list(behind.items())[:_MOST_FILES]]
    return {"files": files, "more": len(pieces) - len(files), "behind": left}
