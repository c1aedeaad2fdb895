"""Keys by name, as the protocol wants them."""

import unicodedata
from typing import Any, NamedTuple

from fumehood.errors import UsageError

_MODIFIERS = {"alt": 1, "control": 2, "ctrl": 2, "meta": 4, "cmd": 4, "shift": 8}
_CODES = {
    "Backspace": 8,
    "Tab": 9,
    "Enter": 13,
    "Escape": 27,
    "Space": 32,
    "PageUp": 33,
    "PageDown": 34,
    "End": 35,
}
_CODES |= {
    "Home": 36,
    "ArrowLeft": 37,
    "ArrowUp": 38,
    "ArrowRight": 39,
    "ArrowDown": 40,
    "Insert": 45,
    "Delete": 46,
}
_CODES |= {f"F{number}": 111 + number for number in range(1, 13)}
_NAMES = {name.lower(): name for name in _CODES} | {
    "return": "Enter",
    "esc": "Escape",
    " ": "Space",
    "\n": "Enter",
    "\t": "Tab",
}
_NAMES |= {way: f"Arrow{way.capitalize()}" for way in ("left", "up", "right", "down")}
# As on a US keyboard: each sign's key, its number, and what Shift makes of it.
_SIGNS = {
    ";": ("Semicolon", 186),
    "=": ("Equal", 187),
    ",": ("Comma", 188),
    "-": ("Minus", 189),
    ".": ("Period", 190),
    "/": ("Slash", 191),
    "`": ("Backquote", 192),
    "[": ("BracketLeft", 219),
    "\\": ("Backslash", 220),
    "]": ("BracketRight", 221),
    "'": ("Quote", 222),
}
_ROWS = "`1234567890-=[]\\;',./", '~!@#$%^&*()_+{}|:"<>?'
_SHIFTED, _UNSHIFTED = str.maketrans(*_ROWS), str.maketrans(*reversed(_ROWS))


class Key(NamedTuple):
    name: str
    modifiers: int = 0

    @classmethod
    def parse(cls, text: str) -> Key:
        """Such as "Enter", "a" or "Control+Shift+ArrowLeft"."""
        held, _, last = str(text)[:-1].rpartition("+")
        last += str(text)[-1:]
        modifiers = [_MODIFIERS.get(each.lower()) for each in held.split("+")] if held else []
        name = _NAMES.get(last.lower(), last)
        if None in modifiers or not (
            name in _CODES or (len(name) == 1 and unicodedata.category(name) != "Cc")
        ):
            raise UsageError(f"{text!a} is not a key; give one such as Enter, Tab, ArrowDown, a or Control+a")
        return cls(name, sum(set(filter(None, modifiers))))

    @property
    def uses_clipboard(self) -> bool:
        if self.name in ("Insert", "Delete"):
            return bool(self.modifiers & (8 | 2 * (self.name == "Insert")))
        return bool(self.modifiers & 6) and self.name.lower() in ("c", "v", "x")

    @property
    def leaves_text_alone(self) -> bool:
        return self.name in ("Enter", "Tab", "Escape")

    @property
    def may_move_focus(self) -> bool:
        return self.leaves_text_alone or self.name == "Space"

    def _physical(self) -> tuple[str, int]:
        name = self.name.translate(_UNSHIFTED)
        if name in _CODES:
            return name, _CODES[name]
        if name.isascii() and name.isalnum():
            return f"Digit{name}" if name.isdigit() else f"Key{name.upper()}", ord(name.upper())
        return _SIGNS.get(name, ("", 0))

    def events(self) -> list[dict[str, Any]]:
        key = " " if self.name == "Space" else self.name
        if self.modifiers & 8 and len(key) == 1:
            key = key.upper().translate(_SHIFTED)
        text = ("\r" if key == "Enter" else key * (len(self.name) == 1 or key == " ")) * (
            not self.modifiers & 7
        )
        code, number = self._physical()
        common = {"key": key, "code": code, "modifiers": self.modifiers, "windowsVirtualKeyCode": number}
        return [
            common | {"type": "keyDown" if text else "rawKeyDown", "text": text},
            common | {"type": "keyUp"},
        ]
