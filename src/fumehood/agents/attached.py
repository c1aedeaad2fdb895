"""Joins media to a loop: the options, and the pieces of a prompt."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from fumehood import media
from fumehood.agents.choice import Choice
from fumehood.errors import UsageError
from fumehood.sandbox.files import StrPath
from fumehood.workflows.toolkit.output import labelled

if TYPE_CHECKING:
    from pydantic_ai.messages import UserContent


class MediaOptions(TypedDict, total=False):
    attach: StrPath | Sequence[StrPath]
    vision: bool
    direct_audio: bool
    whisper_model: str | None
    ocr_language: str | None


class Wanted(NamedTuple):
    paths: Sequence[StrPath] = ()
    choices: media.Choices = media.Choices()


def take_media_options(flags: dict[str, Any]) -> Wanted:
    """Takes them out of `flags`. `local_only` is the model's too, so it stays."""
    given = {name: value for name in MediaOptions.__annotations__ if (value := flags.pop(name, None))}
    paths = given.pop("attach", ())
    return Wanted(
        [paths] if isinstance(paths, str | os.PathLike) else list(paths),
        media.Choices(**given, local_only=bool(flags.get("local_only"))),
    )


def _check_senses(choice: Choice, pieces: list[media.Piece]) -> None:
    kinds = {piece.part.media_type.partition("/")[0] for piece in pieces if piece.part}
    if "image" in kinds and "vision" not in (choice.capabilities or ("vision",)):
        raise UsageError(f"{choice} cannot see pictures; drop --vision, or choose a vision model")
    if "audio" in kinds and choice.provider in ("ollama", "anthropic"):
        raise UsageError(f"{choice} cannot be sent sound; drop --direct-audio, and use --whisper-model")


def content(shown: media.Media, choice: Choice) -> list[UserContent]:
    """For the next call. A picture or a sound follows its label."""
    from pydantic_ai.messages import BinaryContent

    _check_senses(choice, pieces := shown.pieces())
    parts: list[UserContent] = []
    for piece in pieces:
        if part := piece.part:
            label = labelled(f"What follows is {piece.text}.", piece.source)
            parts += [label, BinaryContent(part.data, media_type=part.media_type)]
        else:
            parts.append(labelled(piece.text, piece.source))
    return parts
