"""The run's own copies of media. The host only copies and hashes these bytes."""

import hashlib
import os
import stat
import struct
from pathlib import Path

from fumehood.errors import MediaError
from fumehood.policy.units import Size
from fumehood.record.masker import Masker

LARGEST = Size(2 << 30)
_CHUNK = 1 << 20


def copy_in(path: Path, target: Path, secrets: Masker) -> tuple[str, bool]:
    """Its hash, and whether its bytes hold a secret. All later work is on the copy, which cannot change."""
    digest, tail, holds_secret = hashlib.sha256(), b"", False
    try:
        info = os.stat(path)
        if not stat.S_ISREG(info.st_mode):
            raise MediaError("it is not a file; name a picture, a sound or a video")
        if not 0 < info.st_size <= LARGEST:
            problem = f"is larger than {LARGEST}; attach the part that matters"
            raise MediaError(f"it {problem}" if info.st_size else "it is empty; save it again")
        with path.open("rb") as file, target.open("xb") as copy:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
                copy.write(chunk)
                holds_secret = holds_secret or secrets.finds(tail + chunk)
                tail = chunk[len(chunk) - secrets.longest :]
    except OSError as error:
        raise MediaError(str(error.strerror)) from None
    return digest.hexdigest(), holds_secret


def png_size(picture: bytes) -> tuple[int, int] | None:
    """As its header states it, at a fixed place."""
    is_png = len(picture) >= 24 and picture.startswith(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    return struct.unpack_from(">II", picture, 16) if is_png else None
