"""Lets whoever winds up a run whose owner was killed mask its diff, with no secret on a disk.

Each secret is split by a one-time pad. One half lies with the run and the other in memory, and neither
says anything alone. Both go when the run is wound up, and a restart of the machine takes the second.
"""

import contextlib
import os
import re
import threading
from pathlib import Path

import msgspec

from fumehood.record.masker import Masker

MEMORY = Path("/dev/shm")
_HALF = "escrow"  # in the scratch folder; it starts with the pad's name
_NAME_BYTES = 32


def _xor(data: bytes, pad: bytes) -> bytes:
    return (int.from_bytes(data) ^ int.from_bytes(pad)).to_bytes(len(data))


def _append(path: Path, data: bytes, *, is_new: bool) -> None:
    """Every user can see a pad's name, and take it once the pad has gone, as it may at a logout."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | (os.O_CREAT | os.O_EXCL) * is_new
    with open(os.open(path, flags, 0o600), "ab") as file:
        if not is_new and os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{path} is another user's")
        file.write(data)


class Escrow:
    def __init__(self, scratch: Path) -> None:
        self._half = scratch / _HALF
        self._masker: Masker | None = None
        self._is_new = True
        self._lock = threading.Lock()

    def follow(self, masker: Masker) -> None:
        self._masker = masker
        masker.watch(self._deposit)

    def _pad(self) -> Path | None:
        with contextlib.suppress(OSError), self._half.open("rb") as file:
            if re.fullmatch(b"[0-9a-f]+", name := file.read(_NAME_BYTES)):
                return MEMORY / f"fumehood-{name.decode()}"
        return None

    def _deposit(self, value: str) -> None:
        """Before the secret is used. After a failure there is no pad, since a part would pass for the whole."""
        line = msgspec.json.encode(value) + b"\n"
        with self._lock:
            if self._masker is None:
                return
            is_new, self._is_new = self._is_new, False
            try:
                if is_new:
                    _append(self._half, os.urandom(_NAME_BYTES // 2).hex().encode(), is_new=True)
                if path := self._pad():
                    _append(path, pad := os.urandom(len(line)), is_new=is_new)
                    _append(self._half, _xor(line, pad), is_new=False)
            except OSError:
                self._drop_pad()

    def recover(self) -> Masker | None:
        """None if the run had secrets that are now lost."""
        masker = Masker()
        if not self._half.exists():
            return masker
        try:
            if not (path := self._pad()) or path.lstat().st_uid != os.geteuid():
                return None
            half = self._half.read_bytes()[_NAME_BYTES:]
            # A line that the kill has cut short is of a secret that was never used.
            for line in _xor(half, path.read_bytes()[: len(half)]).split(b"\n")[:-1]:
                masker.add(msgspec.json.decode(line, type=str))
        except OSError, ValueError, msgspec.DecodeError:
            return None
        return masker or None

    def _drop_pad(self) -> None:
        if path := self._pad():
            with contextlib.suppress(OSError):
                path.unlink()

    def release(self) -> None:
        """Follows no more secrets. What is deposited stays, for another try at winding up."""
        with self._lock:
            masker, self._masker = self._masker, None
        if masker is not None:
            masker.unwatch(self._deposit)

    def drop(self) -> None:
        self.release()
        self._drop_pad()
        self._half.unlink(missing_ok=True)
