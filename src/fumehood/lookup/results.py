"""What `search` and `inspect` return. Lines and columns count from 1."""

from typing import Annotated, Literal

import msgspec

Mode = Literal["keyword", "vector", "hybrid"]
Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
Bounded = Annotated[str, msgspec.Meta(max_length=8192)]
MOST_LISTED = 1000


class Hit(msgspec.Struct, frozen=True):
    path: str
    line: int  # of the passage's lines, the one that fits best
    text: str  # that line
    passage: str
    first_line: int  # of the passage


class Place(msgspec.Struct, frozen=True):
    path: Bounded  # from the workspace, or absolute if outside it
    line: Number
    column: Number
    text: Bounded  # the line


class Diagnostic(Place, frozen=True):
    severity: Literal["error", "warning", "information"]
    message: Bounded
    code: Bounded


class Inspection(msgspec.Struct, frozen=True):
    server: Bounded
    type: Bounded = ""
    documentation: Bounded = ""
    declaration: Place | None = None
    usages: Annotated[list[Place], msgspec.Meta(max_length=MOST_LISTED)] = []
    total_usages: Number = 0
    diagnostics: Annotated[list[Diagnostic], msgspec.Meta(max_length=MOST_LISTED)] = []  # of the whole file
    total_diagnostics: Number = 0
