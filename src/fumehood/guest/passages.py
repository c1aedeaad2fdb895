"""Cuts a file into the passages that search ranks, and finds the words in them."""

import re
import unicodedata
from collections.abc import Iterator

_SHORTEST, LONGEST = 200, 1200  # characters; a small embedding model reads about 1,000
_BLOCK = re.compile(r"\n\r?\n(?=\S)")
_WORD = re.compile(r"[^\W_]+")
_HUMPED = re.compile(r"\b[A-Za-z0-9_]*?(?:[a-z0-9][A-Z]|[A-Z][A-Z][a-z])[A-Za-z0-9_]*")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # scripts without spaces
_ACCENT = re.compile(r"[\u0300-\u036f]")
_DEFINED = re.compile(
    r"\b(?:def|class|function|fn|func(?: \([^)\n]*\))?|interface|struct|enum|trait|type|const|define) (\w+)"
)


def cut(text: str) -> Iterator[tuple[int, str]]:
    """Each passage with its first line. They end where a block does, so an edit changes few of them."""
    start, line = 0, 1
    while start < len(text):
        end = _end(text, start)
        if not (passage := text[start:end]).isspace():
            yield line, passage
        start, line = end, line + passage.count("\n")


def _end(text: str, start: int) -> int:
    first, last = start + _SHORTEST, start + LONGEST
    if block := _BLOCK.search(text, first, last):
        return block.end()
    if last >= len(text):
        return len(text)
    for gap in ("\n\n", "\n", " ", ","):
        if (at := text.rfind(gap, first, last)) >= 0:
            return at + len(gap)
    return last


def spaced(text: str) -> str:
    """`parseHTTPHeader` as `parse HTTP Header`, and each Chinese character as a word."""
    text = _HUMP.sub(" ", text)
    return text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)


def parts(text: str) -> str:
    """The words that SQLite's tokenizer would not find by itself."""
    if not text.isascii() and _UNSPACED.search(text):
        return spaced(text)
    return spaced(" ".join(_HUMPED.findall(text)))


def defined(text: str) -> str:
    return " ".join(_DEFINED.findall(text))


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def _folded(text: str) -> str:
    """Without case or accents, as the index has it."""
    return _ACCENT.sub("", unicodedata.normalize("NFD", text.casefold()))


def best_line(passage: str, query: str) -> int:
    """Counted from 0: the line that has the query as typed, or else the most of its words."""
    typed = _folded(query.strip())
    # The index knows `retries` for `retry`, so a word's ending does not count.
    stems = {_folded(word[: max(4, len(word) - 3)]) for word in words(spaced(query))}

    def merit(line: str) -> tuple[bool, int, bool, bool]:
        folded = _folded(line)
        found = sum(len(stem) for stem in stems if stem in folded)
        return typed in folded, found, bool(_DEFINED.search(line)), bool(line.strip())

    lines = passage.split("\n")
    return max(range(len(lines)), key=lambda at: merit(lines[at]))
