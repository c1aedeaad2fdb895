"""The one masker. It is the second line of defence: no secret is meant to be where it looks."""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

MASK = b"*****"
PAUSE_SECONDS = 0.25  # a stream that has been silent for so long is flushed
SHORTEST = 6  # a shorter secret would mask ordinary text, and so give itself away


def _escaped(value: str) -> Iterator[str]:
    import html
    import json

    for ascii_only in (True, False):
        inner = json.dumps(value, ensure_ascii=ascii_only)[1:-1]
        yield from (inner, inner.replace("/", "\\/"), json.dumps(inner)[1:-1])
        yield re.sub(r"[<>&'+]", lambda match: f"\\u{ord(match[0]):04x}", inner)
        yield re.sub(r"[<>&]", lambda match: f"\\u{ord(match[0]):04x}", inner)
    yield from (
        html.escape(value),
        html.escape(value, quote=False),
        html.escape(value).replace("&#x27;", "&#39;"),
    )
    # What each kind of encoder leaves alone: everything, paths, encodeURIComponent, encodeURI.
    for safe in ("", "/", "!*'()", "!*'();/?:@&=+$,#"):
        encoded = quote(value, safe=safe)
        lower = re.sub(r"%..", lambda match: match[0].lower(), encoded)
        yield from (encoded, lower, encoded.replace("%20", "+"), quote(encoded, safe=""))


def _base64(raw: bytes) -> Iterator[bytes]:
    """At each alignment, the characters that depend on the secret alone."""
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(raw).rstrip(b"=")
        for shift in range(3):
            yield encode(bytes(shift) + raw)[(shift * 8 + 5) // 6 : (shift + len(raw)) * 8 // 6]


def forms(value: str) -> set[bytes]:
    raw = value.encode()
    return {
        raw,
        *(
            [squeezed] if len(squeezed := b"".join(raw.split())) >= 6 else []
        ),  # as a page's layout may leave it
        *(form.encode() for form in _escaped(value)),
        *_base64(raw),
        raw.hex().encode(),
        raw.hex().upper().encode(),
        b"".join(b"%%%02X" % byte for byte in raw),
        value.encode("utf-16-le").removesuffix(b"\0"),
    }


class Masker:
    def __init__(self) -> None:
        self._forms: tuple[bytes, ...] = ()
        self.longest = 0
        self._values: set[str] = set()
        self._watchers: set[Callable[[str], None]] = set()

    def __bool__(self) -> bool:
        return bool(self._forms)

    def add(self, value: str) -> None:
        self._forms = tuple({*self._forms, *forms(value)})
        self.longest = max(map(len, self._forms))
        if value not in self._values:
            self._values.add(value)
            for tell in list(self._watchers):
                tell(value)

    def watch(self, tell: Callable[[str], None]) -> None:
        """It is told each secret: those so far, and those to come."""
        self._watchers.add(tell)
        for value in list(self._values):
            tell(value)

    def unwatch(self, tell: Callable[[str], None]) -> None:
        self._watchers.discard(tell)

    def finds(self, data: bytes) -> bool:
        return any(form in data for form in self._forms)

    def spans(self, data: bytes) -> list[tuple[int, int]]:
        """Matches that overlap or touch are one span, so masks never nest."""
        found = []
        for form in self._forms:
            at = data.find(form)
            while at >= 0:
                found.append((at, at + len(form)))
                at = data.find(form, at + 1)
        merged: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        return merged

    def data(self, data: bytes, *, same_length: bool = False) -> bytes:
        return Masking(self, same_length=same_length).feed(data, flush=True) if self.finds(data) else data

    def text(self, text: str) -> str:
        if not self._forms:
            return text
        return self.data(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def value(self, value: Any) -> Any:
        """All the text within lists and tables."""
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


class Masking:
    """Masks a stream. The end of an unfinished line is held back until more comes, or until a flush.

    What is held never depends on a secret. If only a secret's beginnings were, whoever watched the stream
    could test guesses and spell it out. After a flush, the rest of a secret is still masked.
    """

    def __init__(self, masker: Masker, *, same_length: bool = False) -> None:
        self._masker = masker
        self._same_length = same_length
        self._tail = b""
        self._done = 0  # of the tail, what has been given out
        self._in_mask = False

    @property
    def is_holding(self) -> bool:
        return self._done < len(self._tail)

    def feed(self, data: bytes, *, flush: bool = False) -> bytes:
        if not self._masker:
            return data
        buffer = self._tail + data
        keep = max(len(buffer) - self._masker.longest + 1, 0)
        keep = max(keep, buffer.rfind(b"\n", keep) + 1)
        until = len(buffer) if flush else keep
        pieces, at = [], self._done
        for start, end in self._masker.spans(buffer):
            if end <= at or start > max(until, at):
                continue
            if start > at:
                pieces.append(buffer[at:start])
                self._in_mask = False
            pieces.append(b"*" * (end - max(start, at)) if self._same_length else MASK * (not self._in_mask))
            at, self._in_mask = end, True
        if until > at:
            pieces.append(buffer[at:until])
            at, self._in_mask = until, False
        self._tail, self._done = buffer[keep:], at - keep
        return b"".join(pieces)
