"""What an attachment becomes."""

import msgspec


def clock(seconds: float) -> str:
    return f"{int(seconds // 60)}:{seconds % 60:04.1f}"


class Passage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Text that a program found in an attachment, and where."""

    text: str
    processor: str  # with its version
    region: tuple[int, int, int, int] | None = None  # left, top, width and height, in the upright original
    page: int | None = None
    start: float | None = None  # in seconds
    end: float | None = None  # only speech has one

    def __str__(self) -> str:
        if self.start is not None:
            return f"[{clock(self.start)} {'shown' if self.end is None else 'said'}] {self.text}"
        return f"[page {self.page}] {self.text}" if self.page else self.text


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A picture or a sound, as a model is given it."""

    data: bytes
    media_type: str  # image/png, image/jpeg or audio/wav
    size: tuple[int, int] | None = None
    resized_from: tuple[int, int] | None = None
    converted: str | None = None
    page: int | None = None
    at: float | None = None  # in seconds

    @property
    def caption(self) -> str:
        if self.at is not None:
            return f"the frame at {clock(self.at)}"
        return f"page {self.page}" if self.page else "the picture" if self.size else "the sound"


class Attachment(msgspec.Struct, kw_only=True):
    source: str  # its label, for a model and in the record
    kind: str  # image, audio, video or screenshot
    sha256: str  # of the original
    decoder: str = ""
    seconds: float | None = None
    interval: float | None = None  # between a video's sampled frames
    processors: list[str] = []  # all that looked for text, even in vain; empty on the direct path
    passages: list[Passage] = []
    parts: list[Part] = []
    quarantined: bool = False

    @property
    def text(self) -> str:
        return "\n".join(map(str, self.passages))


class Piece(msgspec.Struct, frozen=True):
    """One labelled piece of a prompt. With a `part`, the text is its caption."""

    source: str
    text: str
    part: Part | None = None
