"""A request's query and body, read as its server would. What servers could read in two ways is Ambiguous."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from fumehood.policy.model_calls import provider_work

_FORMS = ("", "application/x-www-form-urlencoded")
_METHOD_FIELD = r"(?i)\s*[_.\[ ]method(\[.*)?"  # PHP reads several characters as an underscore
_MOST_TOKENS = 15_000  # in all of a request's documents; parsing holds up the gateway
_LONGEST_GRAPHQL = 1 << 20  # characters, likewise
MOST_PARTS, _MOST_FIELDS = 2_000_000, 100_000  # each takes some hundred bytes once it is parsed
_LONGEST_NAMES = 2 << 20  # of all of a form's fields
_FORM_NAME = rb"([^&;=]*)[^&;]*[&;]*"
_PART_NAME = rb"(?i)\bname\*?[0-9*]*\s*=\s*(?:[\w-]+'[\w-]*')?[\"']?([^\"';\r\n]*)"
_GRAPHQL_KEYS = {"query", "variables", "operationName"}


class Ambiguous(Exception):
    """The message says what was wrong."""


class Graphql(NamedTuple):
    types: frozenset[str]
    fields: frozenset[str]  # at the root, of every operation in the document, whichever is asked for


def media_type(header: str) -> str:
    return header.partition(";")[0].strip().lower()


def is_json(kind: str) -> bool:
    return kind == "application/json" or kind.endswith("+json")


def is_shallow(value: object, room: int) -> bool:
    """Whether decoded JSON has at most so many levels."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return room > 0 and all(is_shallow(each, room - 1) for each in inner)


def has_few_parts(text: bytes | bytearray) -> bool:
    """Of JSON, before it is parsed: as objects, `[[],[],…]` takes over twenty times its size."""
    if sum(map(text.count, b"[{,")) <= MOST_PARTS:
        return True
    bare = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if b"\0" in text or bare.count(b'"') > 2 * MOST_PARTS:  # in UTF-16, a byte is not a character
        return False
    return sum(map(b"".join(bare.split(b'"')[::2]).count, b"[{,")) <= MOST_PARTS


def pairs(text: str) -> list[tuple[str, str]]:
    return parse_qsl(text, keep_blank_values=True, errors="backslashreplace")


def loose(name: str) -> str:
    """One spelling for the names that some server takes for the same."""
    return re.sub(r"[\s._-]", "", name.partition("[")[0].partition("\0")[0].upper().casefold())


def _no_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(items)) != len(items):
        raise Ambiguous("its JSON has a key twice")
    return fields


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _member(holder: object, name: str) -> Any:
    if holder is None:
        return None
    if not isinstance(holder, dict):
        raise Ambiguous(f"the field {name} is not in a JSON object")
    if any(key != name and loose(key) == loose(name) for key in holder):
        raise Ambiguous(f"its JSON has another spelling of {name}")
    return holder.get(name)


class Payload:
    def __init__(self, query: str, content_type: str, body: bytes, *, encoded: bool = False) -> None:
        self.query = query
        self.body = body
        self.kind = media_type(content_type)
        charsets = re.findall(r'(?i)charset\s*=\s*"?([^\s";]*)', content_type)
        foreign = any(each.lower() not in ("utf-8", "utf8", "us-ascii") for each in charsets)
        self._opaque = encoded or foreign or "," in content_type.partition('"')[0]

    @staticmethod
    def can_override(content_type: str) -> bool:
        """Whether frameworks look for parameters, such as a method, in a body of this type."""
        kind = media_type(content_type)
        return kind in _FORMS or "json" in kind or "," in content_type or kind.startswith("multipart/")

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.body).hexdigest()

    def _text(self) -> str:
        try:
            if not self._opaque:
                return self.body.decode()
        except UnicodeDecodeError:
            pass
        raise Ambiguous("its body is compressed, or is not UTF-8")

    @functools.cached_property
    def json(self) -> Any:
        import json

        if not is_json(self.kind):
            raise Ambiguous("its body is not marked as JSON")
        if not has_few_parts(self.body):
            raise Ambiguous(f"its JSON has over {MOST_PARTS:,} parts")
        try:
            return json.loads(self._text(), object_pairs_hook=_no_repeats, parse_constant=_refuse)
        except ValueError, RecursionError:
            raise Ambiguous("its body is not valid JSON") from None

    @functools.cached_property
    def provider_work(self) -> frozenset[str]:
        """Of a call to a model."""
        if not isinstance(self.json, dict):
            raise Ambiguous("its JSON is not an object")
        return provider_work(self.json)

    def _written(self, name: bytes) -> set[str]:
        """A form's names, not yet decoded."""
        found = [match[1] for match in itertools.islice(re.finditer(name, self.body), _MOST_FIELDS + 1)]
        if len(found) > _MOST_FIELDS or sum(map(len, found)) > _LONGEST_NAMES:
            raise Ambiguous(
                f"its form has over {_MOST_FIELDS:,} parts, or their names are too long; "
                "if it is no form, give its Content-Type"
            )
        return {each.decode("latin-1") for each in found}

    def _body_names(self) -> list[str]:
        """The parameters that a framework would merge with the query's."""
        if not self.body:
            return []
        if self._opaque:
            raise Ambiguous("its body is compressed, or is not UTF-8")
        if self.kind.startswith("multipart/"):
            return [name for each in self._written(_PART_NAME) for name, _ in pairs(each.replace("\\", ""))]
        if self.kind in _FORMS:
            return [name for each in self._written(_FORM_NAME) for name, _ in pairs(each)]
        return list(self.json) if "json" in self.kind and isinstance(self.json, dict) else []

    def _query_names(self) -> list[str]:
        return [name for name, _ in pairs(self.query.replace(";", "&"))]

    def overrides_method(self, *, in_body: bool) -> bool:
        names = self._query_names() + (self._body_names() if in_body else [])
        return any(
            re.fullmatch(_METHOD_FIELD, name) or loose(name) in ("xhttpmethodoverride", "$httpmethod")
            for name in names
        )

    def query_value(self, name: str) -> list[str]:
        values = [value for key, value in pairs(self.query) if key == name]
        if sum(loose(each) == loose(name) for each in self._query_names() + self._body_names()) != len(
            values
        ):
            raise Ambiguous(f"{name} is also given in another spelling, or in the body")
        return values

    def json_value(self, path: str, document: object = None) -> Any:
        """By a dotted path. Through a list, it is the values of all its items."""
        names = path.split(".")
        if loose(names[0]) in map(loose, self._query_names()):
            raise Ambiguous(f"{names[0]} is also given in the query")
        found = [self.json if document is None else document]
        for name in names:
            found = [
                _member(item, name) for each in found for item in (each if isinstance(each, list) else [each])
            ]
        return (
            found[0]
            if len(found) == 1
            else [item for each in found for item in (each if isinstance(each, list) else [each])]
        )

    def renames(self) -> set[str]:
        """The names that stand after a colon in any text of the request, as an aliased GraphQL field does."""
        texts = [value for _, value in pairs(self.query)]
        if self.body:
            calls = self._calls() if is_json(self.kind) else [{"query": self._text()}]
            texts += [str(call.get("query", "")) for call in calls]
        return {name for text in texts for name in re.findall(r":(?:[\s,\ufeff]|#[^\n\r]*+)*+(\w+)", text)}

    def _calls(self) -> list[Any]:
        calls = self.json if isinstance(self.json, list) else [self.json]
        if not calls or not all(isinstance(call, dict) for call in calls):
            raise Ambiguous("its JSON is not a call or a list of calls")
        return calls

    def jsonrpc(self) -> set[str]:
        methods = [self.json_value("method", call) for call in self._calls()]
        if not all(isinstance(method, str) for method in methods):
            raise Ambiguous("a call names no method")
        return set(methods)

    def _documents(self) -> list[object]:
        if self.body and self.query:
            raise Ambiguous("it has both a query and a body")
        if self.kind == "application/graphql" and self.body:
            return [self._text()]
        calls = self._calls() if self.body else [_no_repeats(pairs(self.query))]
        for call in calls:
            # A stored document, named by an id or a hash, would run in place of the text that we see.
            if (
                ";" in self.query
                or set(call) - _GRAPHQL_KEYS - {"extensions"}
                or "persisted" in str(call.get("extensions")).lower()
            ):
                raise Ambiguous("it has more than a GraphQL document and its variables")
        return [call.get("query") for call in calls]

    @property
    def graphql(self) -> Graphql:
        if isinstance(parsed := self._graphql, Ambiguous):
            raise parsed
        return parsed

    @functools.cached_property
    def _graphql(self) -> Graphql | Ambiguous:
        try:
            return self._parse_graphql()
        except Ambiguous as doubt:  # kept, or each entry of a service's lists would parse it again
            return doubt

    def _parse_graphql(self) -> Graphql:
        from graphql import GraphQLError, language

        types, fields = set(), set()
        documents = self._documents()
        if sum(len(str(text)) for text in documents) > _LONGEST_GRAPHQL:
            raise Ambiguous("its GraphQL is too long")
        for text in documents:
            try:
                most = _MOST_TOKENS // len(documents)
                definitions = language.parse(str(text), no_location=True, max_tokens=max(most, 1)).definitions
                fragments: dict[str, list[Any]] = {}
                for each in definitions:
                    if isinstance(each, language.FragmentDefinitionNode):
                        fragments.setdefault(each.name.value, []).append(each)
                for operation in definitions:
                    if isinstance(operation, language.OperationDefinitionNode):
                        types.add(operation.operation.value)
                        fields |= set(_root_fields(operation, fragments))
            except GraphQLError, RecursionError:
                raise Ambiguous("it is not valid GraphQL, or is too long") from None
        if not types:
            raise Ambiguous("it has no GraphQL operation")
        return Graphql(frozenset(types), frozenset(fields - {"__typename"}))


def _selections(node: Any) -> Any:
    return node.selection_set.selections if getattr(node, "selection_set", None) else ()


def _root_fields(node: Any, fragments: dict[str, list[Any]]) -> Iterator[str]:
    """Takes each fragment out as it is read, so the work grows with the document and no faster."""
    for selection in _selections(node):
        if selection.kind == "field":
            yield selection.name.value
        else:
            for each in (
                [selection]
                if selection.kind == "inline_fragment"
                else fragments.pop(selection.name.value, ())
            ):
                yield from _root_fields(each, fragments)
