"""Turns a failed check of a policy into its place, its cause and the right spelling."""

import difflib
import re
import typing
from typing import Any

import msgspec

from fumehood.policy.base import Misfit, table
from fumehood.policy.sections import Sections
from fumehood.text import one_line

_WORDS = {
    "`array`": "a list in [brackets]",
    "`object`": "a table",
    "`str`": "text in quotes",
    "`int | null`": "a whole number",
    "`int`": "a whole number",
    "`float | null`": "a number",
    "`float`": "a number",
    "`bool | null`": "true or false",
    "`bool`": "true or false",
}


def describe(error: msgspec.ValidationError, document: object, source: str, text: str) -> str:
    problem, _, at = str(error).rpartition(" - at ")
    if not problem:
        problem, at = at, ""
    place = at.partition("$")[2].strip("`.").replace("[...]", "")
    if isinstance(error.__cause__, Misfit):
        place = f"{place}.{error.__cause__.key}".lstrip(".")
    elif unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        problem = _unknown_key(place, unknown[1])
        place = f"{place}.{unknown[1]}".lstrip(".")
    elif wrong := re.fullmatch(r"Invalid enum value (.*)", problem, re.DOTALL):
        choices = ", ".join(f'"{choice}"' for choice in typing.get_args(_type_at(place)))
        problem = f"{wrong[1]} is not one of {choices}"
    elif error.__cause__ is None:
        problem = problem.replace("Object missing required field", "this entry needs")
        for term, words in _WORDS.items():
            problem = problem.replace(term, words)
        problem = problem[0].lower() + problem[1:]
    place = _with_entry_name(place, document)
    line = _line_of(place, text)
    return one_line(f"{source}{f', line {line}' if line else ''}: {place}: {problem}", 600)


def _with_entry_name(place: str, document: object) -> str:
    """msgspec does not say which entry of a table was wrong, so find the first that is."""
    section, _, rest = place.partition(".")
    entries = document.get(section) if isinstance(document, dict) else None
    if section in ("secrets", "services", "tools") and isinstance(entries, dict):
        for name, entry in entries.items():
            try:
                table(entry, _type_at(section))
            except ValueError:
                return f"{section}.{name}.{rest}".rstrip(".")
    return place


def _keys(place: str) -> list[str]:
    return re.sub(r"\[\d+\]", "", place).split(".") if place else []


def _element(kind: Any) -> Any:
    """The type of what a list or table holds, or of an optional value."""
    while typing.get_origin(kind) not in (None, typing.Literal):
        arguments = [each for each in typing.get_args(kind) if each not in (Ellipsis, type(None))]
        kind = arguments[-1 if typing.get_origin(kind) is dict else 0]
    return kind


def _fields(kind: Any) -> dict[str, Any]:
    if not isinstance(kind, type) or not issubclass(kind, msgspec.Struct):
        return {}
    return {field.encode_name: _element(field.type) for field in msgspec.structs.fields(kind)}


def _type_at(place: str) -> Any:
    kind: Any = Sections
    for key in _keys(place):
        kind = _fields(kind).get(key)
    return kind


def _unknown_key(place: str, key: str) -> str:
    known = list(_fields(_type_at(place)))
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f'unknown key; did you mean "{close[0]}"?'
    for section, kind in _fields(Sections).items():
        if key in _fields(kind):
            return f"unknown key here; it belongs under [{section}]"
    if key in _fields(Sections):
        return "unknown key here; it belongs at the top, above every [section]"
    return f"unknown key; this version knows {', '.join(known)}"


def _line_of(place: str, text: str) -> int | None:
    """tomllib keeps no positions, so follow the keys down through the text."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)
    at = None
    for key in _keys(place):
        pattern = re.compile(rf"""(?<![\w-])["']?{re.escape(key)}["']?[ \t]*[=.\]]""")
        if match := pattern.search(text, at or 0):
            at = match.start()
    return None if at is None else text.count("\n", 0, at) + 1
