"""A webhook's deliveries on disk. Each step is stored before it is taken, so none is lost or taken twice."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import msgspec

from fumehood.errors import RecordError
from fumehood.record.home import write_whole

FORMAT = 1


class Delivery(msgspec.Struct):
    id: str
    received: float
    text: str
    state: Literal["queued", "running", "ended"] = "queued"
    run: str = ""
    status: str = ""
    result: dict[str, Any] = {}  # until the callback has it
    format: int = FORMAT


def _read(path: Path) -> Delivery:
    try:
        if (delivery := msgspec.json.decode(path.read_bytes(), type=Delivery)).format == FORMAT:
            return delivery
    except msgspec.DecodeError:
        pass
    raise RecordError("a stored delivery is damaged, or of another version; remove " + path.name)


class Ledger:
    """Its methods block. Of a delivery that is closed, the id, the run and the status stay for good."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, part: str, delivery: str) -> Path:
        return self.folder / part / hashlib.sha256(delivery.encode()).hexdigest()

    def save(self, delivery: Delivery, part: str = "open") -> None:
        (path := self._path(part, delivery.id)).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, msgspec.json.encode(delivery), durable=True)

    def close(self, delivery: Delivery) -> None:
        self.save(msgspec.structs.replace(delivery, text="", result={}), "closed")
        self._path("open", delivery.id).unlink(missing_ok=True)

    def closed(self, delivery: str) -> Delivery | None:
        return _read(path) if (path := self._path("closed", delivery)).exists() else None

    def open(self) -> list[Delivery]:
        """Oldest first."""
        return sorted(map(_read, self.folder.glob("open/[!.]*")), key=lambda each: each.received)
