"""Makes text from a sandbox, a page or a project harmless to show."""

import re

# Control codes drive a terminal, direction marks reorder a line, and surrogates cannot be encoded.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def harmless(text: str) -> str:
    """Spell out every character that a terminal would obey. Line breaks and tabs stay."""
    return re.sub(f"[{_UNSAFE}]", _escape, text)


def one_line(text: str, limit: int = 200) -> str:
    """Like `harmless`, for a value inside one of our own lines, which it must not be able to end."""
    cut = text if len(text) <= limit else text[: limit - 1] + "…"
    return re.sub(rf"[\t\n{_UNSAFE}]", _escape, cut)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: list[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(one_line(name, 80) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
