"""Unpacks a root filesystem from a tar file, or from an image in the OCI or `docker save` layout."""

import lzma
import os
import platform
import posixpath
import stat
import tarfile
import zlib
from typing import IO, Any

import msgspec

from fumehood.errors import WorkspaceError
from fumehood.saved.trees import Writer
from fumehood.text import one_line
from fumehood.wire import trees
from fumehood.wire.trees import Entry

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MOST_LINKS, _MOST_INDEXES, _LARGEST_DOCUMENT = 40, 4, 4 << 20
_LARGEST_HEADER, _LONGEST_PATH = 1 << 20, 4096
_MALFORMED = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, KeyError, TypeError, IndexError)


def unpack(path: str, writer: Writer) -> dict[str, str]:
    """Returns the variables that the image sets."""
    try:
        with open(path, "rb") as file, _opened(file, "r:*") as archive:
            names = {posixpath.normpath(member.name): member for member in archive}
            if not {"oci-layout", "manifest.json"} & names.keys():
                _unpack_layer(archive, writer, whiteouts=False)
                return {}
            image = _Image(archive, names)
            for layer in image.layers:
                with _opened(image.member(layer), "r|*") as inner:
                    _unpack_layer(inner, writer, whiteouts=True)
            return image.variables
    except (*_MALFORMED, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it is not a whole tar file or image ({one_line(str(error).splitlines()[0] if str(error) else '')})"
    except (OSError, WorkspaceError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise WorkspaceError(f"cannot use {one_line(path)} as a template's base: {problem}")


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It would read a header of any size into memory."""
        if self.type in b"LKxXg" and self.size > _LARGEST_HEADER:
            raise ValueError("a header is over 1MiB")
        return super()._proc_member(archive)  # type: ignore[misc]


def _opened(file: IO[bytes], mode: Any) -> tarfile.TarFile:
    if file.read(4) == _ZSTD:
        raise WorkspaceError("it is compressed with zstd; save it with gzip, or uncompressed")
    file.seek(0)
    archive: tarfile.TarFile = tarfile.open(fileobj=file, mode=mode, tarinfo=_Member)  # noqa: SIM115
    return archive


class _Image:
    def __init__(self, archive: tarfile.TarFile, names: dict[str, tarfile.TarInfo]) -> None:
        self._archive = archive
        self._names = names
        self._architecture = _ARCHITECTURES.get(platform.machine(), platform.machine())
        config, self.layers = self._as_oci() if "oci-layout" in names else self._as_docker()
        settings = self._document(config)
        if (built_for := settings.get("architecture", self._architecture)) != self._architecture:
            raise WorkspaceError(
                f"it is for {one_line(str(built_for))}, and this machine is {self._architecture}"
            )
        listed = (settings.get("config") or {}).get("Env") or []
        self.variables = {name: value for name, _, value in (entry.partition("=") for entry in listed)}

    def member(self, name: str) -> IO[bytes]:
        if not (file := self._archive.extractfile(self._names[posixpath.normpath(name)])):
            raise KeyError(name)
        return file

    def _document(self, name: str) -> Any:
        return msgspec.json.decode(self.member(name).read(_LARGEST_DOCUMENT))

    def _as_docker(self) -> tuple[str, list[str]]:
        manifest = self._document("manifest.json")[0]
        return manifest["Config"], manifest["Layers"]

    def _as_oci(self) -> tuple[str, list[str]]:
        def blob(descriptor: dict[str, Any]) -> str:
            return f"blobs/{descriptor['digest'].replace(':', '/')}"

        document = self._document("index.json")
        for _ in range(_MOST_INDEXES):
            if "manifests" in document:
                ours = [
                    each
                    for each in document["manifests"]
                    if each.get("platform", {}).get("architecture") in (None, self._architecture)
                ]
                if not ours:
                    raise WorkspaceError(f"it holds no image for {self._architecture}")
                document = self._document(blob(ours[0]))
        return blob(document["config"]), [blob(layer) for layer in document["layers"]]


def _within(name: str, writer: Writer) -> bytes:
    """Where a name leads if the tree is the root: `..` and links stop at its top. The last part is not followed."""
    if len(name) > _LONGEST_PATH:
        raise WorkspaceError(f"the path {one_line(name, 80)} is too long")
    *waiting, last = os.fsencode(posixpath.normpath(f"/{name}")).split(b"/")
    walked: list[bytes] = []
    links = 0
    while waiting:
        part = waiting.pop(0)
        item = writer.listing.get(b"/".join([*walked, part]))
        if part == b"..":
            walked = walked[:-1]
        elif item and stat.S_ISLNK(item.mode):
            if (links := links + 1) > _MOST_LINKS:
                raise WorkspaceError(f"the links on the way to {one_line(name)} form a loop")
            walked, waiting = [] if item.target[:1] == b"/" else walked, item.target.split(b"/") + waiting
        elif part not in (b"", b"."):
            walked.append(part)
    return b"/".join([*walked, last])


def _make_folders(folder: bytes, writer: Writer) -> None:
    if not writer.is_folder(folder):
        _make_folders(folder.rpartition(b"/")[0], writer)
        writer.add(Entry(folder, stat.S_IFDIR | 0o755))


def _unpack_layer(archive: tarfile.TarFile, writer: Writer, *, whiteouts: bool) -> None:
    below = set(writer.listing)  # a whiteout hides only what earlier layers hold
    for member in archive:
        path = _within(member.name, writer)
        folder, _, name = path.rpartition(b"/")
        if whiteouts and name == _OPAQUE:
            for hidden in [each for each in below if each.startswith(folder + b"/" * bool(folder))]:
                writer.remove(hidden)
        elif whiteouts and name.startswith(_WHITEOUT):
            writer.remove(path.removesuffix(name) + name.removeprefix(_WHITEOUT))
        elif name and not member.isdev():
            _make_folders(folder, writer)
            _unpack_member(archive, member, path, writer)
            while below and path:
                below.discard(path)
                path = path.rpartition(b"/")[0]


def _unpack_member(archive: tarfile.TarFile, member: tarfile.TarInfo, path: bytes, writer: Writer) -> None:
    if member.isdir() and writer.is_folder(path):
        return
    writer.remove(path)
    if member.isdir():
        writer.add(Entry(path, stat.S_IFDIR | member.mode & 0o7777))
    elif member.issym():
        writer.add(Entry(path, stat.S_IFLNK, target=os.fsencode(member.linkname)))
    elif member.islnk():
        source = _within(member.linkname, writer)
        if source not in writer.listing or not writer.share(
            path, writer.stored(source), writer.listing[source]
        ):
            raise WorkspaceError(f"the hard link {one_line(member.name)} cannot be made")
    elif file := archive.extractfile(member):
        writer.reserve(member.size)
        entry = Entry(path, stat.S_IFREG | member.mode & 0o777, member.size, int(member.mtime) * 10**9)
        writer.add(entry, trees.content(file, member.size))
