"""The steps that need no model. A step is read before its variables are filled, so no value can add to it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fumehood.agents.origins import FILE
from fumehood.browser.keys import Key
from fumehood.errors import UsageError

_SINGLE, _DOUBLE = "'\u2018\u2019\u201a", '"\u201c\u201d\u201e'
# An apostrophe between two letters does not end a quotation.
_QUOTED = (
    rf"[{_SINGLE}](?:[^{_SINGLE}]|(?<=\w)[{_SINGLE}](?=\w))*[{_SINGLE}]|[{_DOUBLE}][^{_DOUBLE}]*[{_DOUBLE}]"
)
_GAP = r"(?<!\s)\s++"  # tried once, at its start, however long it is
_WORD = r"(?>\{\{[\w. -]+\}\}|\S)+?"
ROLES = {
    **{
        role: (role,) for role in ("button", "link", "heading", "checkbox", "radio", "tab", "switch", "image")
    },
    "menuitem": ("menuitem",),
    "combobox": ("combobox", "select"),
    "searchbox": ("searchbox", "search"),
    "textbox": ("textbox", "email", "password", "tel", "url", "number", "search", "searchbox"),
}
_PIECES = {
    "Q": f"({_QUOTED})",
    "BARE": rf"((?![{_SINGLE}{_DOUBLE}])(?:(?!\sinto\s+[{_SINGLE}{_DOUBLE}]).)+?)",
    "URL": f"({_WORD})",
    "CSS": "`([^`]+)`",
    "N": r"(\d{1,9}|\{\{[\w. -]+\}\})",
    "ROLE": f"({'|'.join(ROLES)})",
    "PATH": r"(\$(?:\.[^\s.\[]+|\[\d+\])*)",
    "VERIFY": "verify(?: that)?",
}
_FORMS = (
    ("navigate", "open URL"),
    ("click", "click Q"),
    ("type", "type Q into Q"),
    ("type", "type BARE into Q"),
    ("select", "select Q in Q"),
    ("check", "check Q"),
    ("press", "press URL"),
    ("request", "(get|post|put|patch|delete) URL(?: with body (.+?))?"),
    ("expect", "expect status N(?:,? store PATH as Q)?"),
    ("url", "VERIFY the url contains Q"),
    ("title", "VERIFY the title (is|contains) Q"),
    ("text", "VERIFY (?:the text )?Q is visible"),
    ("role", "VERIFY the Q ROLE is visible"),
    ("count", "VERIFY N elements? match(?:es)? CSS"),
    ("counted", "VERIFY CSS count is N"),
    ("stored", "VERIFY stored Q equals Q"),
)
_PATTERNS = [
    (
        kind,
        re.compile(re.sub("[A-Z]+", lambda name: _PIECES[name[0]], form.replace(" ", _GAP)) + r"\.?", re.I),
    )
    for kind, form in _FORMS
]
_ADDRESS = re.compile(r"(?i)https?://|/|\{\{|localhost\b|\[|[\w-]+(\.[\w-]+)+(:\d+)?([/?#]|$)")
_STORES = re.compile(rf"(?i)\bas\s+(?:[{_SINGLE}{_DOUBLE}`]([\w.-]+)[{_SINGLE}{_DOUBLE}`]|(\w+)\.?$)")
_STORING = re.compile(r"(?i)\b(store|save the|extract|remember|capture)\b")
CHECKS = ("url", "title", "text", "role", "count", "stored")
LONGEST_STEP = 20_000


class Form(NamedTuple):
    kind: str  # "model" for any step that is in no plain form
    arguments: tuple[str, ...]
    text: str

    @property
    def address(self) -> str:
        """Where a plain step goes."""
        return {"navigate": self.arguments[:1], "request": self.arguments[1:2]}.get(self.kind, ("",))[0]

    @property
    def stores(self) -> list[str]:
        if self.kind == "expect":
            return [name for name in self.arguments[2:] if name]
        storing = _STORING.search(self.text) if self.kind == "model" else None
        return [a or b for a, b in _STORES.findall(self.text, storing.end())] if storing else []


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _address(text: str) -> str:
    return re.sub(r"^[<`](.*)[>`]$|^\[.*\]\((.*)\)$", r"\1\2", text)


def _is_key(text: str) -> bool:
    try:
        return text.startswith("{{") or bool(Key.parse(text))
    except UsageError:
        return False


def _leads_somewhere(method: str, address: str) -> bool:
    """Not in "Open report.pdf" or "Delete ada.smith", which are about something on the page."""
    is_name = bool(re.fullmatch(r"[\w.-]+", address))
    if is_name and (FILE.fullmatch(address) or not (method.isupper() or method.lower() == "get")):
        return False
    return not address or bool(_ADDRESS.match(address))


def check_length(step: str) -> None:
    if len(step) > LONGEST_STEP:
        raise UsageError(f"a step has over {LONGEST_STEP:,} characters; split it")


def parse(text: str, fill: Callable[[str], str] = str) -> Form:
    """`fill` only tells an address in a variable from a word, as in "Delete {{item}}"."""
    check_length(text)
    for kind, pattern in _PATTERNS:
        if not (match := pattern.fullmatch(text.strip())):
            continue
        found = [_unquoted(each or "") for each in match.groups()]
        if kind in ("navigate", "request"):
            at = kind == "request"
            found[at] = _address(found[at])
            if not _leads_somewhere(found[0] if at else "GET", fill(found[at])):
                continue
        form = (
            Form("count", tuple(found[::-1]), text) if kind == "counted" else Form(kind, tuple(found), text)
        )
        if kind != "press" or _is_key(found[0]):
            return form
    return Form("model", (), text)
