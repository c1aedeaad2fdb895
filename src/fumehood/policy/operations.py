"""Operations, such as `GET /simple/**`, and how a server might read a request's path."""

import re
from typing import Self
from urllib.parse import unquote

METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")
Path = tuple[str, ...]
_MOST_DECODINGS = 3


def _segments(path: str) -> Path:
    return tuple(path.split("/")[1:])


def readings(path: str) -> set[Path] | None:
    """Every way that servers split this path, or None if one of them could climb out of a folder.

    Servers differ on whether %2F and a backslash divide segments, whether `;` starts parameters, whether
    empty segments count and how often they decode. A rule must hold for all readings.
    """
    found = {tuple(unquote(segment) for segment in _segments(path))}
    for _ in range(_MOST_DECODINGS):
        path, before = unquote(path), path
        divided = _segments(path.replace("\\", "/"))
        bare = tuple(re.split(r"[;?#]", segment)[0] for segment in divided)
        ended = _segments(re.split(r"[?#]", path)[0])
        found |= {divided, bare, ended, (*filter(None, bare[:-1]), *bare[-1:])}
        if path == before:
            break
    else:
        return None
    dots = any(re.fullmatch(r"\.+\s*", segment) for reading in found for segment in reading)
    return None if dots or re.search(r"[\x00-\x1f\x7f]", path) else found


class Operation(str):
    """A method and a path, in which `*` is one segment and `**` is the rest."""

    method: str
    path: Path

    @classmethod
    def parse(cls, value: object) -> Self:
        method, _, path = str(value).strip().partition(" ")
        method, path = method.upper(), path.strip()
        if method not in METHODS or not path.startswith("/"):
            raise ValueError(f'{value!r} is not an operation; write a method and a path: "GET /v1/orders/*"')
        operation = cls(f"{method} {path}")
        operation.method, operation.path = method, tuple(map(unquote, _segments(path)))
        return operation

    def matches(self, method: str, path: Path) -> bool:
        if method != self.method and (method, self.method) != ("HEAD", "GET"):
            return False
        wanted = self.path
        if wanted[-1] == "**":
            wanted = wanted[:-1]
            path = path[: len(wanted)]
        return len(path) == len(wanted) and all(
            bool(segment) if pattern == "*" else segment == pattern
            for pattern, segment in zip(wanted, path, strict=True)
        )
