"""Turns one file into text, or into what a model takes, with the work done in decoding sandboxes."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from fumehood.errors import MediaError
from fumehood.media import whisper
from fumehood.media.decoder import Decoder, decoder_for
from fumehood.media.types import Attachment, Part, Passage
from fumehood.policy.model import Policy
from fumehood.record.masker import MASK, Masker
from fumehood.text import harmless, one_line
from fumehood.threads import offload

LONGEST_SIDE = 1568  # hosted models shrink anything larger themselves, and the record would not show it
LARGEST_PICTURE = 3 << 20  # in base64 it stays under the strictest provider's 5 MB
_LARGEST_SOUND = 14 << 20  # seven minutes; in base64 it stays under the providers' 20 MB for a request
_FRAMES_READ, _FRAMES_SENT = 60, 16
_MOST_SECONDS = 2 * 3600

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=2 * _MOST_SECONDS)]
_Name = Annotated[str, msgspec.Meta(max_length=200)]


class Choices(msgspec.Struct, frozen=True, kw_only=True):
    vision: bool = False  # pictures and frames go to the model; otherwise their text does
    direct_audio: bool = False  # sound goes to the model; otherwise its transcript does
    whisper_model: str | None = None  # a folder, a name on the hub, or "none"
    ocr_language: str = "eng"
    local_only: bool = False


class _Line(msgspec.Struct):
    text: str
    region: tuple[int, int, int, int]


class _Saved(msgspec.Struct):
    type: Literal["image/png", "image/jpeg"]
    size: tuple[int, int]


class _Frame(msgspec.Struct):
    size: tuple[int, int]
    saved: _Saved | None = None
    lines: list[_Line] = []
    page: int | None = None
    time: _Seconds | None = None


class _Sound(msgspec.Struct):
    converted: _Name


class _Decoded(msgspec.Struct):
    kind: Literal["image", "audio", "video"]
    decoder: _Name
    reader: _Name
    frames: Annotated[list[_Frame], msgspec.Meta(max_length=_FRAMES_READ + 2)]
    seconds: _Seconds | None = None
    interval: _Seconds | None = None
    sound: _Sound | None = None


class _Segment(msgspec.Struct):
    text: str
    start: _Seconds
    end: _Seconds


class _Transcript(msgspec.Struct):
    runtime: _Name
    digest: _Name
    segments: list[_Segment]


def _shown(decoded: _Decoded) -> list[Passage]:
    """A line that stays on the screen is given once, at the time that it appears."""
    passages, before = [], set[str]()
    for frame in decoded.frames:
        passages += [
            Passage(harmless(line.text), decoded.reader, line.region, frame.page, frame.time)
            for line in frame.lines
            if line.text not in before
        ]
        before = set() if frame.page else {line.text for line in frame.lines}
    return passages


def masked(passages: list[Passage], secrets: Masker) -> list[Passage]:
    """Tesseract puts spaces within words, and a long secret wraps. So secrets are sought with neither."""
    if not secrets:
        return passages
    texts = [secrets.text(each.text) for each in passages]
    spans = secrets.spans("".join("".join(texts).split()).encode())
    hidden, at, result = {place for span in spans for place in range(*span)}, 0, []
    for passage, text in zip(passages, texts, strict=True):
        kept, is_masking = [], False
        for letter in text:
            was_masking, size = is_masking, 0 if letter.isspace() else len(letter.encode())
            is_masking = at in hidden and (was_masking or size > 0)
            kept.append(MASK.decode() * (not was_masking) if is_masking else letter)
            at += size
        result.append(replace(passage, text="".join(kept)))
    return result


async def _pictures(decoder: Decoder, decoded: _Decoded) -> list[Part]:
    return [
        Part(
            await decoder.read(str(number), LARGEST_PICTURE),
            saved.type,
            saved.size,
            resized_from=None if frame.size == saved.size else frame.size,
            page=frame.page,
            at=frame.time,
        )
        for number, frame in enumerate(decoded.frames)
        if (saved := frame.saved)
    ]


async def _add_speech(found: Attachment, sound: Path, policy: Policy, choices: Choices) -> None:
    choice = choices.whisper_model
    weights, files = await offload(whisper.find, choice, may_download=not choices.local_only)
    async with decoder_for(policy, {f"/media/model/{name}": path for name, path in files.items()}) as decoder:
        await decoder.box.files.upload(sound, "input")
        threads = min(len(os.sched_getaffinity(0)), 8)
        heard = await decoder.run(
            "transcribe", _Transcript, model="/media/model", weights=weights, threads=threads
        )
    processor = f"{heard.runtime}, {one_line(choice or '')} (sha256 {heard.digest})"
    found.processors.append(processor)
    found.passages += [Passage(harmless(s.text), processor, start=s.start, end=s.end) for s in heard.segments]
    found.passages.sort(key=lambda passage: passage.start or 0)


async def read(
    original: Path, source: str, sha256: str, policy: Policy, choices: Choices, secrets: Masker
) -> Attachment:
    """`original` is our own copy, in a folder that can take the sound for a while."""
    # Pixels cannot be masked. So where there are secrets, a picture for the model is searched for them too.
    searched = bool(secrets and shutil.which("tesseract"))
    sound = original.with_name("sound.wav")
    async with decoder_for(policy) as decoder:
        await decoder.box.files.upload(original, "input")
        decoded = await decoder.run(
            "decode",
            _Decoded,
            most_frames=_FRAMES_SENT if choices.vision else _FRAMES_READ,
            most_seconds=_MOST_SECONDS,
            longest=LONGEST_SIDE if choices.vision else None,
            language=choices.ocr_language if searched or not choices.vision else None,
        )
        found = Attachment(
            source=source,
            kind=decoded.kind,
            sha256=sha256,
            decoder=decoded.decoder,
            seconds=decoded.seconds,
            interval=decoded.interval,
        )
        if choices.vision:
            if masked(shown := _shown(decoded), secrets) != shown:
                raise MediaError(
                    "it shows one of this run's secrets; cover that, or drop --vision to have it masked"
                )
            found.parts = await _pictures(decoder, decoded)
        elif decoded.frames:
            found.processors, found.passages = [decoded.reader], _shown(decoded)
        if decoded.sound and choices.direct_audio:
            data = await decoder.read("sound", _LARGEST_SOUND)
            found.parts.append(Part(data, "audio/wav", converted=decoded.sound.converted))
        elif decoded.sound and choices.whisper_model != whisper.NO_SPEECH:
            await decoder.box.files.download("sound", sound)
    if sound.exists():
        await _add_speech(found, sound, policy, choices)
        sound.unlink()
    return found
