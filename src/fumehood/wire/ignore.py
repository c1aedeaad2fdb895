"""The patterns of one .gitignore, which the host and the guest must read alike. Matching is on bytes."""

import re
from collections.abc import Iterator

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
_WILD = re.compile(r"[*?\[\\]")
_BRACKET_PART = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)


def _bracket(token: str) -> str:
    negated = token[1] in "!^"
    parts = ""
    for name, first, last in _BRACKET_PART.findall(token[1 + negated : -1]):
        span = f"{re.escape(first)}-{re.escape(last)}" if last > first else re.escape(first)
        parts += _CLASSES.get(name, "") if name else span
    return f"(?!/)[{'^' * negated}{parts}]" if parts else "(?!)"


def _segments(pattern: str) -> list[list[str]]:
    """The tokens between slashes, but not those in brackets. None at all if one is unfinished, as in git."""
    segments: list[list[str]] = [[]]
    for token in map(re.Match.group, _TOKEN.finditer(pattern)):
        if token in ("[", "\\"):
            return []
        if token in ("/", "\\/"):
            segments.append([])
        else:
            segments[-1].append(token)
    return segments


def _segment(tokens: list[str]) -> str:
    pieces = [""]
    for token in tokens:
        if token[0] == "*":
            pieces.append("")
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
    if not (segments := _segments(pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}")):
        return "(?!)"
    runs: list[list[str]] = [[]]
    for number, segment in enumerate(segments, 1):
        if len(segment) != 1 or not segment[0].startswith("**"):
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
            yield not line.startswith("!"), line.removeprefix("!")


class Patterns:
    """Rules are numbered, and the last that matches wins."""

    def __init__(self, text: bytes) -> None:
        self._verdicts: list[bool] = []
        self._plain: dict[str, int] = {}  # a generated file may list thousands, which need no expression
        self._wild: list[int] = []
        expressions = []
        for number, (ignores, pattern) in enumerate(_patterns(text)):
            self._verdicts.append(ignores)
            if _WILD.search(pattern):
                self._wild.append(number)
                # A group that is entered before its rule has matched costs a step for each earlier group.
                expressions.append(rf"{_translate(pattern)}\Z()")
            else:
                self._plain[f"/{pattern.removeprefix('/')}" if "/" in pattern[:-1] else pattern] = number
        self._expression = re.compile("|".join(expressions[::-1]) or "(?!)", re.DOTALL)

    def verdict(self, path: bytes) -> bool | None:
        """Whether a path below the file's folder is ignored; None if nothing matches. A folder ends in a slash."""
        text, plain = path.decode("latin-1"), self._plain.get
        bare = text.removesuffix("/")
        last = max(plain(name := bare.rpartition("/")[2], -1), plain(f"/{bare}", -1))
        if bare != text:
            last = max(last, plain(f"{name}/", -1), plain(f"/{text}", -1))
        if (match := self._expression.match(text)) and match.lastindex:
            last = max(last, self._wild[-match.lastindex])
        return self._verdicts[last] if last >= 0 else None
