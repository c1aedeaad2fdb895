"""Sound and sampled frames, from anything that FFmpeg's libraries can open."""

import array
import wave
from collections.abc import Iterator
from typing import Any

import av
from PIL import Image

from .reply import Unusable

DECODER = f"PyAV {av.__version__} (FFmpeg {av.ffmpeg_version_info})"
_RATE = 16_000  # what speech models take
_SILENCE = 64  # of 32,768
# A playlist or a script would make FFmpeg open other files, and plain text would be drawn as a film.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,wav,w64,mp3,flac,aac,aiff,caf,amr,au,ac3"


def _open(path: str) -> Any:
    return av.open(path, options={"format_whitelist": _FORMATS})


def _film(container: Any) -> Any:
    """Cover art is no film."""
    cover = av.stream.Disposition.attached_pic
    return next((each for each in container.streams.video if not each.disposition & cover), None)


def survey(path: str, most_seconds: int) -> tuple[bool, float]:
    """Whether it has a film, and its length. A browser's recording states no length, so it is counted."""
    with _open(path) as container:
        if b"heic" in container.metadata.get("compatible_brands", "").encode():
            raise Unusable("HEIC pictures cannot be read; save it as JPEG or PNG")
        ends = (
            float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base)
            for packet in container.demux()
            if packet.size and packet.stream.type in ("audio", "video")
        )
        seconds = max(ends, default=0) - (container.start_time or 0) / av.time_base
        if seconds > most_seconds:
            raise Unusable(_too_long(most_seconds))
        if seconds <= 0 and not _film(container):
            raise Unusable("it holds no picture and no sound; check that it was saved whole")
        return _film(container) is not None, seconds


def _too_long(most_seconds: int) -> str:
    return f"it is longer than {most_seconds // 60} minutes; attach the part that matters"


def _key_frames_suffice(path: str, interval: float) -> bool:
    """They are far quicker to decode, but a screen recording may have only one."""
    with _open(path) as container:
        last_key = 0
        for packet in container.demux(_film(container)):
            last_key = (packet.pts or 0) if packet.is_keyframe else last_key
            if packet.size and (packet.pts is None or (packet.pts - last_key) * packet.time_base > interval):
                return False
    return True


def frames(path: str, interval: float) -> Iterator[tuple[float, Image.Image]]:
    """One frame for each interval, and the last that was decoded."""
    with _open(path) as container:
        film, start = _film(container), (container.start_time or 0) / av.time_base
        film.codec_context.skip_frame = "NONKEY" if _key_frames_suffice(path, interval) else "DEFAULT"
        due, passed = 0.0, None
        for frame in container.decode(film):
            passed = frame
            if (time := max((frame.time or 0) - start, 0)) >= due:
                due, passed = (time // interval + 1) * interval, None
                yield time, _upright(frame)
        if passed:
            yield max((passed.time or 0) - start, 0), _upright(passed)


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(frame.rotation, expand=True)


def save_sound(path: str, name: str, most_seconds: int) -> dict[str, Any] | None:
    """None if there is none, or only silence, as in most screen recordings."""
    with _open(path) as container, wave.open(name, "wb") as out:
        out.setparams((1, 2, _RATE, 0, "NONE", ""))
        if not (track := container.streams.best("audio")):
            return None
        resampler, is_heard = av.AudioResampler("s16", "mono", _RATE), False
        for frame in _then_none(container.decode(track)):
            for piece in resampler.resample(frame):
                samples = bytes(piece.planes[0])[: 2 * piece.samples]
                is_heard = is_heard or max(array.array("h", samples), default=0) > _SILENCE
                out.writeframesraw(samples)
            if out.getnframes() > (most_seconds + 1) * _RATE:
                raise Unusable(_too_long(most_seconds))
        codec = track.codec_context
        source = f"{codec.name}, {codec.sample_rate} Hz, {codec.layout.name}"
        return {"converted": f"from {source} to WAV, {_RATE} Hz, mono"} if is_heard else None


def _then_none(items: Iterator[Any]) -> Iterator[Any]:
    """None makes the resampler give up what it still holds."""
    yield from items
    yield None
