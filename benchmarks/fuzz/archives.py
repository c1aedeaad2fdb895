"""What is written to disk from a hostile source: images, a server's changes, and patches."""

import contextlib
import hashlib
import io
import itertools
import os
import stat
import subprocess
import tarfile
from collections.abc import Callable
from pathlib import Path

from targets import scratch, target

from fumehood.errors import WorkspaceError
from fumehood.sandbox.remote.delta import lay_over
from fumehood.saved import archives
from fumehood.saved.trees import Writer, walk
from fumehood.workspace.base import EXECUTABLE, FILE, LINK, Version
from fumehood.workspace.changes import Change, ChangeSet
from fumehood.workspace.patch import patch as write_patch

_MEMBERS = [
    b"5|d\n0|d/f|text\n2|l|../outside\n0|l/canary|x\n1|h|d/f",
    b"2|a|OUTSIDE\n5|a/b\n1|c|a/canary\n3|a/canary\n0|d/.wh..wh..opq\n0|.wh.a\n6|p",
    b"0|f|x|mtime=1.5|size=1\n0|g|y|GNU.sparse.map=0,1|GNU.sparse.size=9|path=../outside/canary",
]
_WORDS = (
    b"../ /. OUTSIDE linkpath= mtime=inf mtime=1e30 size=-1 GNU.sparse.major=1 GNU.sparse.minor=0 hdrcharset="
)


def _tar(members: list[tuple[tarfile.TarInfo, bytes]]) -> bytes:
    return b"".join(head.tobuf() + body + bytes(-len(body) % 512) for head, body in members) + bytes(1024)


def _described(text: bytes) -> bytes:
    """An archive from lines of `type|name|content or target|pax=header`, since a fuzzer cannot mend checksums."""
    members = []
    for line in text.split(b"\n")[:30]:
        kind, name, body, *extra = *line.split(b"|"), b"", b""
        head = tarfile.TarInfo(os.fsdecode(name))
        head.type, head.linkname = kind[:1] or b"0", os.fsdecode(body)
        head.pax_headers = dict(each.decode("latin-1").split("=", 1) for each in extra if b"=" in each)
        head.size = 0 if head.type in b"123456" else len(body)
        members.append((head, body[: head.size]))
    return _tar(members)


def _image(layers: list[bytes]) -> bytes:
    parts = {str(at): layer for at, layer in enumerate(layers)}
    names = ",".join(f'"{name}"' for name in parts).encode()
    parts |= {"c": b"{}", "manifest.json": b'[{"Config": "c", "Layers": [%s]}]' % names}
    heads = [tarfile.TarInfo(name) for name in parts]
    for head in heads:
        head.size = len(parts[head.name])
    return _tar(list(zip(heads, parts.values(), strict=True)))


def _stays_within(data: bytes, unpack: Callable[[bytes, Path], None]) -> None:
    with scratch() as folder:
        (outside := folder / "outside").mkdir()
        (canary := outside / "canary").write_text("kept")
        before = canary.stat()
        with contextlib.suppress(WorkspaceError):
            unpack(data.replace(b"OUTSIDE", bytes(outside)), folder / "tree")
        assert set(os.listdir(folder)) <= {"outside", "tree", "tree.tar"} and os.listdir(outside) == [
            "canary"
        ]
        assert (canary.stat(), canary.stat().st_ctime_ns) == (before, before.st_ctime_ns)


@target([*_MEMBERS, b"\n\n".join(_MEMBERS)], _WORDS)
def image(data: bytes) -> None:
    """Only WorkspaceError; nothing changes outside; the listing is what lies on the disk."""

    def unpack(text: bytes, tree: Path) -> None:
        layers = [_described(each) for each in text.split(b"\n\n")[:4]]
        (path := tree.with_suffix(".tar")).write_bytes(_image(layers) if layers[1:] else layers[0])
        archives.unpack(str(path), writer := Writer(tree, 1 << 20))
        found = {os.fsencode(name): stat.S_IFMT(info.st_mode) for name, info in walk(tree)}
        assert found == {name: stat.S_IFMT(item.mode) for name, item in writer.listing.items()}

    _stays_within(data, unpack)


@target(_MEMBERS, _WORDS)
def delta(data: bytes) -> None:
    """Only WorkspaceError; nothing changes outside."""

    def unpack(text: bytes, tree: Path) -> None:
        tree.mkdir()
        lay_over(io.BytesIO(_described(text)), tree)

    _stays_within(data, unpack)


Files = dict[bytes, tuple[int, bytes]]
_NAMES = [b"a", b"b c", b"d/e", b'"\\\t\xff', b"-- f\n", b"d/g "]


def _files(text: bytes) -> Files:
    """Each starts with a byte for its name and a byte for its kind."""
    found = {}
    for each in text.split(b"\xfd"):
        if each[1:]:
            mode, content = (FILE, EXECUTABLE, LINK)[each[1] % 3], each[2:]
            content = content.replace(b"\0", b"")[:200] or b"t" if mode == LINK else content
            found[_NAMES[each[0] % len(_NAMES)]] = mode, content
    return found


def _read(tree: Path) -> Files:
    return {
        os.fsencode(name): (LINK, os.readlink(bytes(tree / name)))
        if stat.S_ISLNK(info.st_mode)
        else (EXECUTABLE if info.st_mode & stat.S_IXUSR else FILE, (tree / name).read_bytes())
        for name, info in walk(tree)
        if not stat.S_ISDIR(info.st_mode)
    }


@target(
    [
        b"\0\0a\nb\nc\nd\ne\nf\ng\nh\ni\xfd\1\2t\xfe\0\1a\nB\nc\nd\ne\nf\ng\nh\r\n\xfd\1\0t",
        b"\2\0one\ntwo\nthree\n\xfd\3\0\0\1\2\xfe\4\0one\ntwo\nthree\nfour\xfd\3\0\0\1\3\xfd\5\0",
    ]
)
def patch(data: bytes) -> None:
    """`git apply` turns the old files into exactly the new."""
    old, new = map(_files, data.partition(b"\xfe")[::2])
    with scratch() as blobs:
        (tree := blobs / "tree").mkdir()
        versions = {None: None}
        for mode, content in itertools.chain(old.values(), new.values()):
            (blobs / (digest := hashlib.sha256(content).hexdigest())).write_bytes(content)
            versions[mode, content] = Version(mode, digest, len(content))
        for name, (mode, content) in old.items():
            (path := tree / os.fsdecode(name)).parent.mkdir(exist_ok=True)
            os.symlink(content, path) if mode == LINK else (
                path.write_bytes(content),
                path.chmod(mode & 0o777),
            )
        names = sorted(name for name in old | new if old.get(name) != new.get(name))
        changes = [Change(name, versions[old.get(name)], versions[new.get(name)]) for name in names]
        text = b"".join(write_patch(ChangeSet(changes), blobs))
        git = subprocess.run(["git", "apply", "--allow-empty"], input=text, cwd=tree, capture_output=True)
        assert git.returncode == 0, git.stderr
        assert _read(tree) == new
