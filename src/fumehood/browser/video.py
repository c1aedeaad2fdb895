"""A WebM video without an encoder: a lossy WebP picture holds one VP8 key frame, which only needs a container."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_LAST_PICTURE_SECONDS = 1  # long enough to be seen
_KEY_FRAME_MARK = b"\x9d\x01\x2a"

# Matroska's element ids, under its own names (RFC 9559).
_IDS = {
    "EBML": "1A45DFA3",
    "DocType": "4282",
    "DocTypeVersion": "4287",
    "DocTypeReadVersion": "4285",
    "Segment": "18538067",
    "Info": "1549A966",
    "TimestampScale": "2AD7B1",
    "Duration": "4489",
    "MuxingApp": "4D80",
    "WritingApp": "5741",
    "Tracks": "1654AE6B",
    "TrackEntry": "AE",
    "TrackNumber": "D7",
    "TrackUID": "73C5",
    "TrackType": "83",
    "CodecID": "86",
    "Video": "E0",
    "PixelWidth": "B0",
    "PixelHeight": "BA",
    "Colour": "55B0",
    "MatrixCoefficients": "55B1",
    "Range": "55B9",
    "TransferCharacteristics": "55BA",
    "Primaries": "55BB",
    "Cues": "1C53BB6B",
    "CuePoint": "BB",
    "CueTime": "B3",
    "CueTrackPositions": "B7",
    "CueTrack": "F7",
    "CueClusterPosition": "F1",
    "Cluster": "1F43B675",
    "Timestamp": "E7",
    "BlockGroup": "A0",
    "Block": "A1",
    "BlockDuration": "9B",
}


class Still(NamedTuple):
    taken: float  # as time.time() gives it
    webp: bytes
    key_frame: memoryview
    width: int
    height: int

    @classmethod
    def parse(cls, taken: float, webp: bytes) -> Still | None:
        """None unless it is a lossy WebP. The browser made it, so it may be anything."""
        at = 12
        # The picture follows at most a header, a colour profile and transparency.
        for _ in range(4 if webp[:4] + webp[8:12] == b"RIFFWEBP" else 0):
            size = int.from_bytes(webp[at + 4 : at + 8], "little")
            chunk = memoryview(webp)[at + 8 : at + 8 + size]
            if webp[at : at + 4] == b"VP8 " and len(chunk) == size >= 10 and chunk[3:6] == _KEY_FRAME_MARK:
                width, height = struct.unpack("<HH", chunk[6:10])
                return cls(taken, webp, chunk, width & 0x3FFF, height & 0x3FFF)
            at += 8 + size + size % 2
        return None


def _head(name: str, size: int) -> bytes:
    return bytes.fromhex(_IDS[name]) + (1 << 56 | size).to_bytes(8)


def _element(name: str, *parts: bytes | memoryview) -> bytes:
    return b"".join((_head(name, sum(map(len, parts))), *parts))


def _numbers(**values: int) -> bytes:
    """All of one width, so that the index has its size before it has its positions."""
    return b"".join(_element(name, value.to_bytes(8)) for name, value in values.items())


def _description(first: Still, milliseconds: int) -> bytes:
    info = _element(
        "Info",
        _numbers(TimestampScale=1_000_000),
        _element("Duration", struct.pack(">d", milliseconds)),
        _element("MuxingApp", b"fumehood"),
        _element("WritingApp", b"fumehood"),
    )
    # WebP's own: sRGB by way of BT.601, in studio range. Left to guess, a player shifts the colours.
    colour = _element(
        "Colour", _numbers(MatrixCoefficients=6, Range=1, TransferCharacteristics=13, Primaries=1)
    )
    track = _element(
        "TrackEntry",
        _numbers(TrackNumber=1, TrackUID=1, TrackType=1),
        _element("CodecID", b"V_VP8"),
        _element("Video", _numbers(PixelWidth=first.width, PixelHeight=first.height), colour),
    )
    return info + _element("Tracks", track)


def _index(starts: Sequence[int], sizes: Sequence[int], position: int) -> bytes:
    points = []
    for start, size in zip(starts, sizes, strict=True):
        where = _element("CueTrackPositions", _numbers(CueTrack=1, CueClusterPosition=position))
        points.append(_element("CuePoint", _numbers(CueTime=start), where))
        position += size
    return _element("Cues", *points)


def _clusters(stills: Sequence[Still], starts: Sequence[int], end: int) -> Iterator[bytes]:
    """One for each frame, since a block's own time can be only 32 s after its cluster's."""
    for still, start, until in zip(stills, starts, [*starts[1:], end], strict=True):
        block = _element("Block", b"\x81\0\0\0", still.key_frame)  # track 1, no offset, no flags
        group = _element("BlockGroup", block, _numbers(BlockDuration=until - start))
        yield _element("Cluster", _numbers(Timestamp=start), group)


def write_video(path: Path, stills: Sequence[Still]) -> None:
    """Each picture stays until the next was taken. There must be at least one."""
    # A player stops when it reaches the last frame, whatever its duration, so that picture comes twice.
    stills = [*stills, stills[-1]._replace(taken=stills[-1].taken + _LAST_PICTURE_SECONDS)]
    starts = [0]
    for still in stills[1:]:  # times must rise, even if the machine's clock was set back
        starts.append(max(round((still.taken - stills[0].taken) * 1000), starts[-1] + 1))
    end = starts[-1] + 1
    sizes = [len(cluster) for cluster in _clusters(stills, starts, end)]
    description = _description(stills[0], end)
    front = description + _index(starts, sizes, len(description) + len(_index(starts, sizes, 0)))
    with path.open("wb") as file:
        file.write(
            _element("EBML", _element("DocType", b"webm"), _numbers(DocTypeVersion=2, DocTypeReadVersion=2))
        )
        file.write(_head("Segment", len(front) + sum(sizes)) + front)
        file.writelines(_clusters(stills, starts, end))
