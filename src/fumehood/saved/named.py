"""Named workspaces: folders that outlive a run, each with one tenant and one writer at a time."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fumehood.errors import RecordError, UsageError, WorkspaceError
from fumehood.policy.units import Duration, Size
from fumehood.record.home import discard_folder, write_whole
from fumehood.record.locks import Lock
from fumehood.record.tenants import check_name

FORMAT = 1
_USUAL_SIZE, _USUAL_KEEP = Size(5 << 30), Duration(30 * 86400)
_SWEEP_SECONDS = 600


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    size: int = int(_USUAL_SIZE)
    keep: float = float(_USUAL_KEEP)  # after its last use
    used: float = 0
    writer: str = ""  # the last run
    private: list[str] = []


class Named:
    def __init__(self, home: Path, tenant: str, name: str) -> None:
        self.tenant, self.name = check_name(tenant, "tenant"), check_name(name, "workspace")
        self.folder = home / "workspaces" / tenant / name
        self.files = self.folder / "files"

    @property
    def terms(self) -> Terms:
        try:
            terms = msgspec.msgpack.decode((self.folder / "terms").read_bytes(), type=Terms)
        except FileNotFoundError:
            return Terms(used=time.time())
        except msgspec.DecodeError:
            raise RecordError(
                f"{self.folder}/terms is damaged; remove that file to keep the workspace"
            ) from None
        if terms.format != FORMAT:
            raise RecordError(f"{self.folder} has format {terms.format}; upgrade fumehood")
        return terms

    @property
    def has_expired(self) -> bool:
        return (terms := self.terms).used + terms.keep < time.time()

    def update(self, **fields: object) -> None:
        terms = msgspec.structs.replace(self.terms, **{key: value for key, value in fields.items() if value})
        write_whole(self.folder / "terms", msgspec.msgpack.encode(terms))

    def set_terms(self, size: Size | None, keep: Duration | None) -> None:
        self.update(size=size and int(size), keep=keep and float(keep))

    def lock(self) -> Lock:
        if not self.folder.exists():
            raise UsageError(
                f"the tenant {self.tenant} has no workspace {self.name}; see `fumehood workspace list`"
            )
        if not (lock := Lock.if_free(self.folder)):
            raise WorkspaceError(
                f"the workspace {self.name} is in use by run {self.terms.writer}, and has one writer at a time; "
                "wait for that run, or stop it"
            )
        return lock

    def open(self, home: Path, run: str) -> Lock:
        """Makes it if there is none. Its private-data marks are then in `terms`."""
        with Lock(home, shared=True):  # or it could be swept between being made and being locked
            if self.has_expired:
                self.remove()
            self.files.mkdir(parents=True, exist_ok=True)
            lock = self.lock()
        try:
            self.note_use((), run)
        except BaseException:
            lock.release()
            raise
        return lock

    def note_use(self, private: Iterable[str], run: str = "") -> None:
        self.update(used=time.time(), writer=run, private=sorted({*self.terms.private, *private}))

    def remove(self) -> None:
        with self.lock():
            discard_folder(self.folder)


def every(home: Path, tenant: str | None = None) -> list[Named]:
    folders = home.glob(f"workspaces/{check_name(tenant, 'tenant') if tenant else '*'}/*")
    return [Named(home, folder.parent.name, folder.name) for folder in sorted(folders)]


def sweep(home: Path, *, now: bool = False) -> None:
    """Remove those whose time has passed. Unless `now`, this looks only now and then."""
    marker = home / "workspaces" / ".swept"
    if not marker.parent.exists():
        return
    if now or not marker.exists() or marker.stat().st_mtime < time.time() - _SWEEP_SECONDS:
        marker.touch()
        for each in every(home):
            with contextlib.suppress(WorkspaceError, RecordError, UsageError):
                if each.has_expired:
                    each.remove()
