"""A page's text as a person reads it, and its controls by what they are called."""

import asyncio
import contextlib
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from fumehood.agents.outcome import Failed
from fumehood.browser.controls import Control
from fumehood.text import one_line, some

PATIENCE = 5.0  # seconds
_REF = r"\]\((?:f\d+)?e\d+"
_STATE = re.compile(rf'{_REF}(?:(?:"[^"\n]*"|[^")\n])*+|[^)\n]*+)\)|\[[^\n[]*\]\((?:end of )?frame\)')
_SIGNS = re.compile(r"!(?=\[)|~~|[][\\^]")
_JOINT = re.compile("(?<=[a-z])(?=[A-Z])")  # where only a style keeps two words apart
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_PRESSED = ("button", "link", "checkbox", "radio", "switch", "tab", "option", "treeitem", "clickable", "icon")
_NO_TEXT = (*_PRESSED, "select", "file", "canvas", "draggable", "scrollable", "menuitem")
_FITS: dict[str, Callable[[str], bool]] = {
    "click": lambda role: True,
    "fill": lambda role: role not in _NO_TEXT,
    "select": lambda role: role == "select",
    "check": lambda role: role.endswith(("checkbox", "radio", "switch")),
}
_NOUNS = {"click": "nothing", "fill": "no field", "select": "no list", "check": "no checkbox or radio button"}


def straight(text: str) -> str:
    return " ".join(text.translate(_STRAIGHT).split())


def folded(text: str) -> str:
    return straight(_SIGNS.sub("", text)).casefold()


def readable(content: str) -> list[str]:
    """An observation's lines without refs, or any field's state or value."""
    apart = content.replace(")[", ") [")  # two controls side by side are two words
    lines = (_SIGNS.sub("", _STATE.sub("", line)).replace(" | ", " ") for line in apart.splitlines())
    return [straight(line) for line in lines if line.strip()]


def without_refs(content: str) -> str:
    """For a reader who will not act. Links become their text, and fields keep their state."""
    return re.sub(_REF + r"(\)| )", lambda match: "]" if match[1] == ")" else "](", content)


def holds(whole: str, part: str) -> bool:
    """In any letter case. But "Invalid" does not hold "valid", nor "10 left" "0 left"."""
    wanted = folded(part)
    start = r"(?<!\d)" if wanted[:1].isdigit() else "(?<![a-z])" * ("a" <= wanted[:1] <= "z")
    pattern = re.compile(start + re.escape(wanted) + r"(?!\d)" * wanted[-1:].isdigit())
    return bool(pattern.search(folded(whole)) or pattern.search(folded(_JOINT.sub(" ", whole))))


def shows(content: str, text: str) -> bool:
    return holds(" ".join(readable(content)), text.replace(" | ", " "))


def fingerprint(content: str) -> str:
    return hashlib.sha256(re.sub(_REF, "](", content).encode()).hexdigest()[:32]


async def eventually[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """Only for what looks and does not act."""
    deadline, pause = time.monotonic() + PATIENCE, 0.02
    while time.monotonic() < deadline:
        with contextlib.suppress(Failed):
            return await attempt()
        await asyncio.sleep(pause := min(pause * 1.5, 0.3))
    return await attempt()


def fits(action: str, control: Control) -> bool:
    return _FITS[action](control.role)


def _label(text: str) -> str:
    return folded(text).strip(" :*") or folded(text)


def named(controls: Sequence[Control], name: str, action: str) -> Control:
    """The closest kind of match decides. If that leaves different controls, none is guessed."""
    wanted, fitting = _label(name), [each for each in controls if fits(action, each)]
    as_words = re.compile(rf"(?<!\w){re.escape(wanted)}(?!\w)")
    tests: list[Callable[[Control], object]] = [
        lambda each: _label(each.name) == wanted,
        lambda each: action != "click" and _label(each.after) == wanted and each.name in ("", *each.aliases),
        lambda each: wanted in map(_label, each.aliases),
        lambda each: wanted and as_words.search(folded(each.name)),
    ]
    for test in tests:
        if found := list(filter(test, fitting)):
            found = [each for each in found if each.role == "button"] or found
            if len({each.href or each.ref for each in found}) > 1:
                rows = some([repr(each.row) for each in found], 3)
                raise Ambiguous(
                    f"{one_line(name)!r} matches {len(found)} controls, in {rows}; say which in words"
                )
            return found[0]
    others = some(list(dict.fromkeys(repr(each.name) for each in fitting if each.name)), 8)
    raise Failed(
        f"the page has {_NOUNS[action]} called {one_line(name)!r}" + f"; it has {others}" * bool(others)
    )


class Ambiguous(Failed):
    pass


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """A control by its meaning. In a row, or among namesakes, its surroundings are part of that."""

    role: str
    name: str
    row: str | None = None
    after: str | None = None
    place: tuple[int, int] = (0, 1)  # which of how many that are alike in all the above

    def alike(self, controls: Sequence[Control]) -> list[Control]:
        return [
            each
            for each in controls
            if (each.role, each.name) == (self.role, self.name)
            and self.row in (None, each.row)
            and self.after in (None, each.after)
        ]

    @classmethod
    def of(cls, control: Control, controls: Sequence[Control]) -> Target:
        target = cls(control.role, control.name, control.row if control.in_row else None)
        if len(target.alike(controls)) > 1:
            target = cls(control.role, control.name, control.row, control.after)
        alike = target.alike(controls)
        return msgspec.structs.replace(target, place=(alike.index(control), len(alike)))

    def find(self, controls: Sequence[Control]) -> Control:
        if len(alike := self.alike(controls)) != self.place[1] or not 0 <= self.place[0] < len(alike):
            raise Failed(f"the {self} is no longer there as it was")
        return alike[self.place[0]]

    def __str__(self) -> str:
        return f"{self.role} {one_line(self.name, 80)!r}"
