"""The store that all machines share: a folder, or a bucket. Every method blocks."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from fumehood.errors import RecordError, UsageError
from fumehood.record.home import building, flush, remove_tree
from fumehood.text import one_line

VARIABLE = "FUMEHOOD_FLEET_STORE"
_PARTS = ("erased", "records", "snapshots", "templates", "tenants")
# Without one of these, the client would ask the cloud's metadata address.
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
)


def _tar(*arguments: str | Path) -> None:
    """GNU tar keeps nanoseconds and hard links, which snapshots rely on."""
    done = subprocess.run(["tar", "--numeric-owner", *arguments], capture_output=True, check=False)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace"))


class Shelf:
    def __init__(self, place: str | os.PathLike[str] | None = None, *, create: bool = True) -> None:
        self.place = place = os.fspath(place or os.environ.get(VARIABLE, "")).rstrip("/")
        self._store: Any
        if place.startswith("s3://"):
            if not any(map(os.environ.get, _CREDENTIALS)):
                raise UsageError(f"{place} needs credentials; set one of {', '.join(_CREDENTIALS)}")
            with self._reported():
                self._store = S3Store.from_url(place)
        elif os.path.isabs(place):
            if not create and not os.path.isdir(f"{place}/tenants"):  # such as a share that is not mounted
                raise RecordError(f"there is no fleet's store at {place}; check it")
            with self._reported():
                os.makedirs(place, 0o700, exist_ok=True)
                for part in _PARTS:  # a mount point may be open to all
                    os.makedirs(f"{place}/{part}", 0o700, exist_ok=True)
                self._store = LocalStore(place)
        else:
            raise UsageError(
                f"a fleet needs a store that all its machines share; set {VARIABLE} to s3://BUCKET/PREFIX, "
                "or to a folder's absolute path"
            )

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            cause = one_line(str(error).partition("\n")[0], 300)
            raise RecordError(f"the fleet's store {self.place} failed: {cause}; check it") from None

    def put(self, key: str, data: bytes) -> None:
        with self._reported():
            obstore.put(self._store, key, data)
            if isinstance(self._store, LocalStore):
                flush(Path(self.place, key))
                flush(Path(self.place, key).parent)

    def get(self, key: str) -> bytes | None:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            return bytes(obstore.get(self._store, key).bytes())
        return None

    def has(self, key: str) -> bool:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            return bool(obstore.head(self._store, key))
        return False

    def keys(self, folder: str) -> list[str]:
        with self._reported():
            return sorted(each["path"] for page in obstore.list(self._store, folder) for each in page)

    def remove(self, key: str) -> None:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            obstore.delete(self._store, key)

    def remove_folder(self, folder: str) -> None:
        if isinstance(self._store, LocalStore):  # with its name, and any upload that was cut short
            with self._reported():
                remove_tree(Path(self.place, folder))
        for key in self.keys(folder):
            self.remove(key)

    def put_tree(self, key: str, folder: Path, *names: str) -> None:
        with self._reported(), tempfile.NamedTemporaryFile(dir=folder.parents[1], prefix=".") as archive:
            _tar("--format=posix", "-cf", archive.name, "-C", folder, "--", *names or ["."])
            obstore.put(self._store, key, Path(archive.name))

    def get_tree(self, key: str, folder: Path) -> None:
        """The folder appears whole. One that is there already stays."""
        if folder.exists():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with self._reported(), tempfile.NamedTemporaryFile(dir=folder.parents[1], prefix=".") as archive:
            archive.writelines(obstore.get(self._store, key).stream())
            archive.flush()
            with building(folder) as partial:
                _tar("-xpf", archive.name, "-C", partial)
