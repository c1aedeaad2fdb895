"""A project's ignore rules as they stood at the start. The sandbox cannot change what they hide.

git cannot be asked, since it must not run in a tree that a sandbox wrote. A property test holds this to git.
"""

import codecs
import os
import re
from collections.abc import Iterator

import msgspec

_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_TOKEN = re.compile(r"\\.|\*+|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|.", re.DOTALL)
_BRACKET_PART = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)


def _bracket(token: str) -> str:
    negated = token[1] in "!^"
    parts = ""
    for name, first, last in _BRACKET_PART.findall(token[1 + negated : -1]):
        span = f"{re.escape(first)}-{re.escape(last)}" if last > first else re.escape(first)
        parts += _CLASSES.get(name, "") if name else span
    return f"(?!/)[{'^' * negated}{parts}]" if parts else "(?!)"


def _segment(glob: str) -> str:
    pieces = [""]
    for token in _TOKEN.findall(glob):
        if token[0] == "*":
            pieces.append("")
        elif token in ("[", "\\"):  # unfinished: git matches nothing
            return "(?!)"
        else:
            pieces[-1] += (
                "[^/]" if token == "?" else _bracket(token) if token[0] == "[" else re.escape(token[-1])
            )
    # Atomic groups keep a pattern such as *a*a*a*a*b from taking for ever.
    middle = "".join(f"(?>[^/]*?{piece})" for piece in pieces[1:-1])
    return pieces[0] + middle + (f"[^/]*{pieces[-1]}" if len(pieces) > 1 else "")


def _translate(pattern: str) -> str:
    """A regular expression for a path below the rule's folder, with a slash after it if it is a folder."""
    ending = "/" if pattern.endswith("/") else "/?"
    pattern = pattern.removesuffix("/")
    segments = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
    runs: list[list[str]] = [[]]
    for number, segment in enumerate(segments, 1):
        if len(segment) < 2 or segment.strip("*"):
            runs[-1].append(_segment(segment))
        else:
            runs.append(["[^/]+"] if number == len(segments) else [])
    first, *rest = ("".join(f"{part}/" for part in run) for run in runs)
    middle = "".join(f"(?>(?:[^/]+/)*?{run})" for run in rest[:-1])
    return (first + middle + (f"(?:[^/]+/)*{rest[-1]}" if rest else "")).removesuffix("/") + f"(?<!/){ending}"


def _patterns(text: bytes) -> Iterator[tuple[bool, str]]:
    for line in text.decode("latin-1").split("\n"):
        line = line.removesuffix("\r")
        bare = line.rstrip(" ")
        escaped = (len(bare) - len(bare.rstrip("\\"))) % 2
        line = line[: len(bare) + escaped]
        if line.removeprefix("!").strip("/") and not line.startswith("#"):
            yield not line.startswith("!"), _translate(line.removeprefix("!"))


class IgnoreRules(msgspec.Struct, dict=True):
    """Matching is on bytes, as git's is."""

    texts: dict[bytes, bytes] = {}  # by folder, which is empty or ends in a slash
    repositories: list[bytes] = []  # where the rules from above stop
    start: bytes = b""  # the project's own place, if its checkout begins above it

    def __post_init__(self) -> None:
        self._compiled: dict[bytes, tuple[re.Pattern[str], list[bool]]] = {}

    def add(self, folder: str, text: bytes, *, above: bool = False) -> None:
        """Later rules win. With `above`, the folder is counted from the top of the checkout."""
        key = (b"" if above else self.start) + os.fsencode(folder)
        self.texts[key] = self.texts.get(key, b"") + text.removeprefix(codecs.BOM_UTF8) + b"\n"

    def add_repository(self, folder: str, excludes: bytes) -> None:
        self.add(folder, excludes)
        self.repositories.append(self.start + os.fsencode(folder))

    def from_above(self) -> bytes:
        """The rules so far, rewritten for a repository whose top is the project."""
        lines = []
        for folder, text in self.texts.items():
            for line in text.split(b"\n"):
                sign, pattern = b"!" * line.startswith(b"!"), line.removeprefix(b"!")
                rest = pattern.lstrip(b"/").removeprefix(self.start[len(folder) :])
                if b"/" not in pattern.rstrip(b"/\r") or pattern.startswith(b"**/"):
                    lines.append(line)
                elif rest != pattern.lstrip(b"/"):
                    lines.append(sign + b"/" + rest)
        return b"\n".join(lines) + b"\n"

    def _verdict(self, folder: bytes, path: bytes) -> bool | None:
        if folder not in self._compiled:
            patterns = list(_patterns(self.texts[folder]))[::-1]  # the last that matches wins
            either = "|".join(f"({expression})" for _, expression in patterns) or "(?!)"
            self._compiled[folder] = re.compile(either, re.DOTALL), [ignores for ignores, _ in patterns]
        expression, verdicts = self._compiled[folder]
        match = expression.fullmatch(path[len(folder) :].decode("latin-1"))
        return verdicts[match.lastindex - 1] if match and match.lastindex else None

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        """For this entry itself. What lies in an ignored folder is the caller's to leave out."""
        whole = self.start + os.fsencode(path)
        end = len(whole)
        while end >= 0:
            end = whole.rfind(b"/", 0, end)
            folder = whole[: end + 1]
            if (
                folder in self.texts
                and (verdict := self._verdict(folder, whole + b"/" * is_folder)) is not None
            ):
                return verdict
            if folder in self.repositories:
                break
        return False
