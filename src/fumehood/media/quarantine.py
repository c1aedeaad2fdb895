"""Media that a model had seen when it tried something that was denied. It outlives its run's retention."""

import contextlib
import hashlib
import time
from pathlib import Path

import msgspec

from fumehood.errors import RecordError, UsageError
from fumehood.policy.actions import Action
from fumehood.record.home import building, remove_tree
from fumehood.text import one_line

_FORMAT = 1
_NOTE = "note.json"


def id_of(tenant: str, sha256: str) -> str:
    """One tenant neither blocks another's file nor learns that it was used."""
    return hashlib.sha256(f"{tenant} {sha256}".encode()).hexdigest()[:16]


class Held(msgspec.Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    tenant: str
    sha256: str
    source: str
    run: str
    action: str
    rule: str
    time: float = msgspec.field(default_factory=time.time)

    @property
    def id(self) -> str:
        return id_of(self.tenant, self.sha256)


def is_the_agents(action: Action) -> bool:
    """Whether a model could have chosen this. A page's own pictures, frames and trackers say nothing of it."""
    if action.kind not in ("http", "tunnel", "host_port", "tool", "browser"):
        return False
    if action.compartment == "code" or action.permission or action.secrets:
        return True
    headers = {name.lower(): value for name, value in action.headers}
    if headers.get(b"accept", b"").startswith(b"text/html"):
        return headers.get(b"sec-fetch-dest", b"document") == b"document"
    return not action.is_read and (
        headers.get(b"origin") == action.origin.encode() or headers.get(b"sec-fetch-site") == b"same-site"
    )


class Quarantine:
    def __init__(self, home: Path) -> None:
        self._folder = home / "quarantine"

    def place(self, tenant: str, ident: str) -> Path:
        return self._folder / tenant / ident

    def hold(self, held: Held, files: Path) -> None:
        """Moves the run's copies here, if it kept any."""
        with building(self.place(held.tenant, held.id)) as folder:
            (folder / _NOTE).write_bytes(msgspec.json.encode(held))
            with contextlib.suppress(FileNotFoundError):
                files.rename(folder / "files")

    def get(self, tenant: str, ident: str) -> Held | None:
        note = self.place(tenant, ident) / _NOTE
        try:
            held = msgspec.json.decode(note.read_bytes(), type=Held)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError, UnicodeDecodeError:
            raise RecordError(f"{note} is damaged; remove its folder") from None
        if held.format > _FORMAT:
            raise RecordError(f"{note} was written by a newer fumehood; upgrade this one")
        return held

    def all(self) -> list[Held]:
        """Newest first."""
        notes = (self.get(folder.parent.name, folder.name) for folder in self._folder.glob("*/[0-9a-f]*"))
        return sorted(filter(None, notes), key=lambda held: -held.time)

    def find(self, prefix: str) -> Held:
        found = [held for held in self.all() if prefix and held.id.startswith(prefix)]
        if len(found) != 1:
            problem = "more than one item in quarantine starts" if found else "nothing in quarantine starts"
            raise UsageError(f"{problem} with {one_line(prefix)!r}; `fumehood quarantine list` shows them")
        return found[0]

    def remove(self, held: Held) -> None:
        remove_tree(self.place(held.tenant, held.id))
