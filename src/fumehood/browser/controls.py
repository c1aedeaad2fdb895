"""A page's controls by what they mean, which outlasts their refs."""

import contextlib
import itertools

import msgspec

from fumehood.browser.devtools import ProtocolError
from fumehood.browser.frames import Frame
from fumehood.browser.reading import Reading
from fumehood.record.masker import Masker
from fumehood.text import one_line


class Control(msgspec.Struct, frozen=True):
    ref: str
    role: str
    name: str
    href: str
    row: str  # all the words of its line, without any field's value
    in_row: bool  # the line is a table's row or a list's item
    after: str  # the text that comes last before it
    aliases: list[
        str
    ]  # placeholder, label, title, name and id: for matching, as a person may see none of them


async def controls_of(reading: Reading, masker: Masker) -> list[Control]:
    known: dict[tuple[Frame, int], tuple[str, str, list[str]]] = {}
    for frame in {item[0] for item in reading.items}:
        picked = [index for owner, index, role, _, _ in reading.items if owner is frame and role != "text"]
        with contextlib.suppress(ProtocolError):  # the frame has moved on
            found = await frame.call(list[tuple[str, str, list[str]]], "identify", picked)
            known |= {(frame, index): each for index, each in zip(picked, found, strict=False)}
    controls, after = [], ""
    for line, group in itertools.groupby(reading.items, key=lambda item: item[4]):
        items = [
            (frame, index, role, " ".join((text.partition("\t")[0] if role == "select" else text).split()))
            for frame, index, role, text, _ in group
        ]
        row, in_row = (
            one_line(" ".join(filter(None, (item[3] for item in items))), 300),
            line[:2] in ("| ", "- "),
        )
        for frame, index, role, name in items:
            if role == "text":
                after = one_line(name) or after
            elif (frame, index) in known:
                ref, href, aliases = masker.value(known[frame, index])
                href, aliases = one_line(href, 2000), [one_line(each) for each in aliases]
                controls.append(
                    Control(one_line(ref), role, one_line(name), href, row, in_row, after, aliases)
                )
    return controls
