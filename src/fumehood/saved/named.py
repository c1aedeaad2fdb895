"""Named workspaces: folders that outlive a run, each with one tenant and one writer at a time."""

import contextlib
import math
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fumehood.errors import RecordError, UsageError, WorkspaceError
from fumehood.policy.units import Duration, Size
from fumehood.record.home import discard_folder, write_whole
from fumehood.record.locks import Lock
from fumehood.record.log import Log
from fumehood.record.sightings import Sighting, sightings_of
from fumehood.record.tenants import check_name

FORMAT = 1
_USUAL_SIZE, _USUAL_KEEP = Size(5 << 30), Duration(math.inf)  # its files are nowhere else
_SWEEP_SECONDS = 600
_MOST_SIGHTINGS = 100


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    size: int = int(_USUAL_SIZE)
    keep: float = float(_USUAL_KEEP)  # after its last use
    used: float = 0
    writer: str = ""  # the last run
    private: list[str] = []
    nearby: list[str] = []
    planted: list[Sighting] = []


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
        given = {key: value for key, value in fields.items() if value is not None}
        terms = msgspec.structs.replace(self.terms, **given)
        write_whole(self.folder / "terms", msgspec.msgpack.encode(terms))

    def set_terms(self, size: Size | None, keep: Duration | None) -> None:
        self.update(size=int(size) if size else None, keep=float(keep) if keep else None)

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
            self.note_use((), (), run)
        except BaseException:
            lock.release()
            raise
        return lock

    def note_use(self, private: Iterable[str], nearby: Iterable[str], run: str = "") -> None:
        terms = self.terms
        self.update(
            used=time.time(),
            writer=run or None,
            private=sorted({*terms.private, *private}),
            nearby=sorted({*terms.nearby, *nearby}),
        )

    def remove(self) -> None:
        with self.lock():
            discard_folder(self.folder)


def every(home: Path, tenant: str | None = None) -> list[Named]:
    folders = home.glob(f"workspaces/{check_name(tenant, 'tenant') if tenant else '*'}/*")
    return [Named(home, folder.parent.name, folder.name) for folder in sorted(folders)]


def keep_sightings(log: Log) -> None:
    """As a run ends, however it does: what it tried to disclose goes with the workspace that it could write."""
    store, run = log.store, log.run
    if not (store.home / "workspaces" / run.tenant).exists():
        return
    log.commit()  # a sighting may still be waiting in it
    name = next(store.events(run, "run.start"), {}).get("named_workspace")
    if name and (seen := sightings_of(store, run)):
        workspace = Named(store.home, run.tenant, name)
        with contextlib.suppress(FileNotFoundError, RecordError):  # removed since, or no run can open it
            workspace.update(planted=[*dict.fromkeys(workspace.terms.planted + seen)][:_MOST_SIGHTINGS])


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
