"""Operations, such as `GET /simple/**`, and how a server might read a request's path."""

import re
from typing import Literal, Self
from urllib.parse import unquote

from fumehood.policy.base import Section, Text, table
from fumehood.policy.conditions import Condition, Vouched
from fumehood.policy.payload import Payload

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


class GraphqlRule(Section, frozen=True):
    type: Literal["query", "mutation", "subscription"]
    fields: tuple[Text, ...] | None = None


class Terms(Section, frozen=True):
    operation: str
    query: dict[str, Condition] = {}
    json: dict[str, Condition] = {}
    graphql: GraphqlRule | None = None
    jsonrpc: tuple[Text, ...] | None = None
    for_run: bool = False  # in `ask`: a yes may stand for the rest of the run


def _segment_pattern(segment: str) -> str:
    first, *rest = (re.escape(unquote(part)) for part in segment.split("*"))
    # Atomic groups keep several stars in one segment from taking for ever.
    return (
        first + "".join(f"(?>.+?{part})" for part in rest[:-1]) + "".join(f".+{part}" for part in rest[-1:])
    )


class Operation:
    """A method and a path, in which `*` is one segment and `**` is the rest; and terms, if it is a table."""

    def __init__(self, written: object, terms: Terms, method: str, path: str) -> None:
        self.written = written
        self.terms = terms
        self.method = method
        self.path = path
        self.has_terms = bool(terms.query or terms.json or terms.graphql or terms.jsonrpc)
        segments = _segments(path)
        self._open_ended = segments[-1] == "**"
        self._segments = segments[:-1] if self._open_ended else segments
        self._patterns = [_segment_pattern(segment) for segment in self._segments]

    @classmethod
    def parse(cls, value: object) -> Self:
        terms = table(value, Terms) if isinstance(value, dict) else Terms(operation=str(value))
        method, _, path = terms.operation.strip().partition(" ")
        method, path, problem = method.upper(), path.strip(), None
        if method not in METHODS or not path.startswith("/"):
            problem = 'is not an operation; write a method and a path: "GET /v1/orders/*"'
        elif "?" in path:
            problem = 'has a query; write { operation = "GET /path", query = { name = "value" } }'
        elif re.search(r"\{[^{]*\}|/:", path):
            problem = "has a placeholder; write * for one segment"
        elif "**" in path.removesuffix("/**"):
            problem = "can have ** only as its last segment"
        elif readings(path) is None or "#" in path or "//" in path:
            problem = "can never match: a request with such a path is refused"
        elif terms.jsonrpc == () or (terms.graphql and terms.graphql.fields == ()):
            problem = "can never match: its list is empty"
        if problem:
            raise ValueError(f"{terms.operation!r} {problem}")
        return cls(value, terms, method, path)

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def matches(self, method: str, path: Path, flags: int = 0) -> bool:
        if method != self.method and (method, self.method) != ("HEAD", "GET"):
            return False
        path = path[: len(self._patterns)] if self._open_ended else path
        return len(path) == len(self._patterns) and all(
            re.fullmatch(pattern, segment, flags | re.DOTALL)
            for pattern, segment in zip(self._patterns, path, strict=True)
        )

    def may_match(self, method: str, path: Path) -> bool:
        """For a rule that restricts: servers often ignore letter case, a last slash and a format's suffix."""
        bare = tuple(segment.strip() for segment in path if segment) or ("",)
        spellings = (path, bare, (*bare, ""), (*bare[:-1], bare[-1].partition(".")[0]))
        return any(self.matches(method, spelling, re.IGNORECASE) for spelling in spellings)

    def is_narrower_than(self, other: Operation) -> bool:
        """Then it is an exception that the owner has made to the other."""
        if other.has_terms or (self._open_ended and not other._open_ended):
            return False
        within = other.matches(self.method, tuple(map(unquote, self._segments)))
        return within and (self.has_terms or self.path != other.path)

    def meets_terms(self, payload: Payload, vouched: Vouched, *, loosely: bool = False) -> bool:
        """Raises Ambiguous. `loosely` is for a rule that restricts, which any part of a request can trigger."""
        terms, test = self.terms, Condition.may_hold if loosely else Condition.holds

        def among(found: set[str] | frozenset[str], listed: tuple[str, ...]) -> bool:
            if loosely:
                return bool({each.casefold() for each in found} & {each.casefold() for each in listed})
            return found <= set(listed)

        if graphql := terms.graphql:
            if not among(payload.graphql.types, (graphql.type,)):
                return False
            if graphql.fields and not among(payload.graphql.fields, graphql.fields):
                return False
        return (
            (not terms.jsonrpc or among(payload.jsonrpc(), terms.jsonrpc))
            and all(
                test(each, payload.query_value(name), vouched, text=True)
                for name, each in terms.query.items()
            )
            and all(test(each, payload.json_value(name), vouched) for name, each in terms.json.items())
        )
