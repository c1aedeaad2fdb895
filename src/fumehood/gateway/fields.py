"""What a request carries, laid out for the person who must judge it."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from fumehood.policy.actions import Action
from fumehood.policy.payload import Ambiguous, Payload, is_json, pairs
from fumehood.record.masker import Masker
from fumehood.text import count, one_line

_MOST_FIELDS, _LONGEST_NAME, _LONGEST_VALUE = 100, 100, 1000
_LARGEST_PARSED = 1 << 20
_FRAMING = (b"host", b"content-length", b"transfer-encoding", b"connection", b"expect")


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if value and isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else key)
    elif value and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{name}[{index}]")
    else:
        yield name or "body", value if isinstance(value, str) else json.dumps(value)


def _parts(body: bytes) -> list[tuple[str, str]]:
    """Each part's whole header stands for its name, so that nothing in it goes unshown."""
    boundary, _, rest = body.partition(b"\r\n")
    parts = [
        part.decode(errors="backslashreplace").partition("\r\n\r\n")
        for part in rest.split(b"\r\n" + boundary)
    ]
    if not boundary.startswith(b"--") or len(boundary) > 72 or parts[-1][0].strip() != "--":
        return []
    return [
        (head.strip().removeprefix("Content-Disposition: form-data; name="), value)
        for head, _, value in parts[:-1]
    ]


def _body(payload: Payload) -> list[tuple[str, str]]:
    """Parsed only where that loses nothing; otherwise as it is."""
    if len(payload.body) <= _LARGEST_PARSED:
        with contextlib.suppress(Ambiguous, RecursionError):
            if is_json(payload.kind):
                _ = payload.json  # refuses a repeated key; numbers are then shown digit for digit
                return list(_leaves(json.loads(payload.body, parse_float=str, parse_int=str), ""))
        if payload.kind == "application/x-www-form-urlencoded" and b"=" in payload.body[:_LONGEST_NAME]:
            return pairs(payload.body.decode(errors="backslashreplace"))
        if payload.kind == "multipart/form-data" and (parts := _parts(payload.body)):
            return parts
    return [("body", payload.body[:_LARGEST_PARSED].decode(errors="backslashreplace"))]


def fields_of(action: Action, masker: Masker) -> tuple[dict[str, str], str]:
    """The fields, masked and harmless to a terminal; and what could not be shown, if anything."""
    found = [(f"?{name}", value) for name, value in pairs(action.target.partition("?")[2])]
    if action.kind in ("tool", "browser", "saved_tool"):
        found += _leaves(action.arguments, "") if action.arguments else ()
    elif action.payload and action.payload.body:
        found += _body(action.payload)
    found += [
        (f"header {name.decode()}", value.decode("latin-1"))
        for name, value in action.headers
        if name.lower() not in _FRAMING and action.compartment != "browser"
    ]
    fields: dict[str, str] = {}
    shortened = 0
    for number, (name, value) in enumerate(found[:_MOST_FIELDS]):
        shortened += len(value) > _LONGEST_VALUE or len(name) > _LONGEST_NAME
        name = one_line(masker.text(name), _LONGEST_NAME)
        fields[f"{name} (field {number + 1})" if name in fields else name] = one_line(
            masker.text(value), _LONGEST_VALUE
        )
    hidden = [f"{count(len(found) - _MOST_FIELDS, 'more field')}"] if len(found) > _MOST_FIELDS else []
    hidden += [f"the end of {count(shortened, 'long field')}"] if shortened else []
    return fields, " and ".join(hidden)
