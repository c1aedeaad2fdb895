"""Takes the file `input` apart: pictures `0`, `1`, … or their text, and its sound as `sound`."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .reply import Unusable, answer

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM")
_MOST_PIXELS = 210_000_000  # the largest phone cameras'
_KINDS = "attach a picture (PNG, JPEG, WebP, GIF, TIFF, AVIF), or a sound or video file that was saved whole"

Frames = Iterable[tuple[dict[str, float], "Image"]]


def _stills(image: Image, most: int) -> Frames:
    """A TIFF's pages, an animation's frames, or the one picture. A camera's JPEG may hold previews too."""
    from PIL import ImageOps

    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "TIFF" and count > most:
        raise Unusable(f"it has {count} pages, and at most {most} are taken; split it")
    place: dict[str, float]
    step, time = math.ceil(count / most), 0.0
    for number in range(count):
        image.seek(number)
        if number % step == 0 or number == count - 1:
            place = {"page": number + 1} if image.format == "TIFF" else {"time": round(time, 2)}
            yield place if count > 1 else {}, ImageOps.exif_transpose(image)
        time += image.info.get("duration", 0) / 1000


def _changed(frames: Frames) -> Iterator[tuple[dict[str, float], Image]]:
    from . import pictures

    last = None
    for place, frame in frames:
        image = pictures.flattened(frame)
        if last is None or "page" in place or pictures.differs(last, image):
            yield place, (last := image)


def _describe(frames: Frames, longest: int | None, language: str | None) -> dict[str, Any]:
    from . import pictures

    found = [
        place
        | {"size": image.size}
        | ({"saved": pictures.save(image, str(number), longest)} if longest else {})
        | ({"lines": pictures.read(image, language)} if language else {})
        for number, (place, image) in enumerate(_changed(frames))
    ]
    return {"frames": found, "reader": pictures.reader(language) if language and found else ""}


def _recording(most_frames: int, most_seconds: int, **wanted: Any) -> dict[str, Any]:
    import av

    from . import streams

    try:
        is_film, seconds = streams.survey("input", most_seconds)
        interval = max(seconds / most_frames, 0.5)
        frames = streams.frames("input", interval) if is_film else ()
        return _describe((({"time": round(time, 2)}, image) for time, image in frames), **wanted) | {
            "kind": "video" if is_film else "audio",
            "decoder": streams.DECODER,
            "seconds": round(seconds, 2),
            "interval": round(interval, 2) if is_film else None,
            "sound": streams.save_sound("input", "sound", most_seconds),
        }
    except av.FFmpegError:
        raise Unusable(f"it is damaged, or of a kind that cannot be read; {_KINDS}") from None


def decode(most_frames: int, most_seconds: int, **wanted: Any) -> dict[str, Any]:
    """`longest` asks for pictures of at most that side, and `language` for their text."""
    import PIL.Image

    PIL.Image.MAX_IMAGE_PIXELS = _MOST_PIXELS // 2  # Pillow refuses at twice its setting
    try:
        with PIL.Image.open("input", formats=_FORMATS) as image:
            decoder = f"Pillow {PIL.__version__}"
            return _describe(_stills(image, most_frames), **wanted) | {"kind": "image", "decoder": decoder}
    except PIL.UnidentifiedImageError:
        return _recording(most_frames, most_seconds, **wanted)
    except PIL.Image.DecompressionBombError:
        raise Unusable(f"it has over {_MOST_PIXELS:,} pixels; attach a smaller copy") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise Unusable(f"it is damaged ({error}); {_KINDS}") from None


if __name__ == "__main__":
    answer(decode)
