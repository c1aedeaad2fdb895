"""Reads a tab's frames and puts their text together, masked."""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from fumehood.browser.devtools import ProtocolError
from fumehood.browser.frames import Frame, Frames
from fumehood.record.masker import Masker
from fumehood.text import harmless, one_line

_FRAME = re.compile("\x07([0-9A-F]*)\x07")
_SHORTENED = re.compile("([\x04\x06])([^\x05]*)\x05")
_LONGEST = {"\x04": 60, "\x06": 2000}  # a name that no text shows; a field's value
_MOST_FRAMES = 50
_MOST_PROBES = 4


class Raw(msgspec.Struct):
    """What one frame's walk gives."""

    title: str
    text: str
    items: list[tuple[int, str, str]]  # line, role, text
    dropped: dict[str, int]
    dropped_text: str
    secret_field: str
    probe: bool
    outcome: str = ""


@dataclass
class Reading:
    title: str = ""
    lines: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_text: str = ""
    shows_secret: bool = False
    holds_secret: bool = False  # also behind a password field's dots
    items: list[tuple[Frame, int, str, str, str]] = field(
        default_factory=list
    )  # frame, index, role, text, line


def _shorten(match: re.Match[str]) -> str:
    most = _LONGEST[match[1]]
    return match[2] if len(match[2]) <= most else match[2][: most - 1] + "…"


class Reader:
    def __init__(self, frames: Frames, masker: Masker, *, with_items: bool = False) -> None:
        self._frames = frames
        self._masker = masker
        self._with_items = with_items
        self._room = _MOST_FRAMES
        self._reading = Reading()

    def _clean(self, text: str) -> str:
        text = self._masker.text(text)
        if self._masker and self._masker.finds((joined := text.replace("\n", "")).encode()):
            text = self._masker.text(joined)  # a layout that breaks a secret over lines
        return harmless(_SHORTENED.sub(_shorten, text))

    async def read(self, first: Raw | None = None) -> Reading:
        """`first` is the main frame's walk, if it has been done already."""
        children = [frame for frame in self._frames.all.values() if frame.parent]
        unknown = [
            each
            for each in children
            if each.parent and each.adopted_in != (each.parent.session, each.parent.context)
        ]
        await asyncio.gather(*(frame.adopt() for frame in unknown[:_MOST_FRAMES]))
        self._reading.lines = (await self._frame(self._frames.main, None if unknown else first)).splitlines()
        return self._reading

    async def _walk(self, frame: Frame, raw: Raw | None) -> Raw:
        raw = raw or await frame.call(Raw, "read", self._with_items)
        for _ in range(_MOST_PROBES):
            if not raw.probe or not await frame.open_closed_roots():
                break
            raw = await frame.call(Raw, "read", self._with_items)
        return raw

    async def _frame(self, frame: Frame, raw: Raw | None = None) -> str:
        raw, reading = await self._walk(frame, raw), self._reading
        reading.title = reading.title if frame.parent else one_line(self._masker.text(raw.title), 2000)
        reading.dropped.update(raw.dropped)
        reading.dropped_text += raw.dropped_text
        # A picture can hold text that is too faint for a person.
        drawn = (raw.text + raw.dropped_text).replace("\n", "") if self._masker else ""
        reading.shows_secret |= raw.secret_field == "shown" or self._masker.finds(drawn.encode())
        reading.holds_secret |= reading.shows_secret or bool(raw.secret_field)
        if raw.items:
            lines = self._clean(_FRAME.sub("", raw.text)).split("\n")
            reading.items += [
                (frame, index, role, self._clean(text), lines[line] if 0 <= line < len(lines) else "")
                for index, (line, role, text) in enumerate(raw.items)
            ]
        pieces = _FRAME.split(raw.text)
        inner = await asyncio.gather(*(self._child(frame, ident) for ident in pieces[1::2]))
        pieces[0::2], pieces[1::2] = map(self._clean, pieces[0::2]), inner
        return "".join(pieces)

    async def _child(self, parent: Frame, ident: str) -> str:
        frame, self._room = self._frames.all.get(ident), self._room - 1
        if frame is None or frame.parent is not parent or self._room < 0:
            self._reading.holds_secret = True  # for all that we know
            return "[a frame that was not read](frame)"
        try:
            text = await self._frame(frame)
        except ProtocolError:
            text, self._reading.holds_secret = "", True
        # In a ref's form, which page text cannot take.
        origin = one_line(frame.shown_origin, 100)
        return f"[{origin}](frame)\n{text}\n[{origin}](end of frame)" if text else ""
