"""The state folder."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from fumehood.errors import RecordError


def state_home() -> Path:
    """`$FUMEHOOD_HOME`, or the XDG state folder; made on first use and readable by its owner alone."""
    xdg = os.environ.get("XDG_STATE_HOME", "")
    default = os.path.join(xdg if os.path.isabs(xdg) else "~/.local/state", "fumehood")
    home = Path(os.path.realpath(os.path.expanduser(os.environ.get("FUMEHOOD_HOME") or default)))
    remedy = "set FUMEHOOD_HOME to a folder of its own"
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        info = home.stat()
        if info.st_uid != os.geteuid() or info.st_mode & stat.S_ISVTX:
            raise RecordError(f"the state folder {home} belongs to another user, or is shared; {remedy}")
        if info.st_mode & 0o077:
            home.chmod(0o700)
    except OSError as error:
        raise RecordError(f"cannot use the state folder {home}: {error.strerror}; {remedy}") from None
    return home


def write_whole(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write a file so that a reader, or a crash, finds the old content or the new. `durable`: a power cut too."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        if durable:
            flush(partial)
        partial.replace(path)
        if durable:
            flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with contextlib.suppress(PermissionError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


@contextlib.contextmanager
def building(target: Path) -> Iterator[Path]:
    """Fill a folder beside `target`, then put it in place. If another process was first, its own stays."""
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    partial.mkdir(parents=True)
    try:
        yield partial
        try:
            partial.rename(target)
        except OSError:
            if not target.exists():
                raise
    finally:
        remove_tree(partial)


def remove_tree(path: Path) -> None:
    """Remove a folder that a sandbox wrote: it may be unreadable, or deeper than Python can recurse."""
    import shutil

    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        import subprocess

        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*command, "--", path], env={"PATH": os.defpath}, capture_output=True, check=False)


def discard_folder(path: Path) -> None:
    """Remove a stored thing so that it is whole or absent. After a kill, the next start clears the rest."""
    (live := state_home() / "live").mkdir(exist_ok=True)
    remove_tree(path.rename(live / os.urandom(6).hex()))


def real_folder(top: Path, path: str, owner: int | None) -> Path:
    """Make the way to a folder in a tree that a sandbox once wrote, and none is writing. A link on it goes."""
    for name in filter(None, path.split("/")):
        os.chmod(top, os.stat(top).st_mode | 0o700)
        top = top / name
        if top.is_symlink() or not top.is_dir():
            top.unlink(missing_ok=True)
            top.mkdir()
            top.chmod(0o755)
            os.chown(top, owner or -1, owner or -1)
    return top


def real_file(top: Path, path: str, content: bytes, owner: int | None) -> Path:
    """Like `real_folder`, for a file, which replaces whatever has its name."""
    folder, _, name = path.rpartition("/")
    file = real_folder(top, folder, owner) / name
    os.chmod(file.parent, file.parent.stat().st_mode | 0o700)
    remove_tree(file) if file.is_dir() and not file.is_symlink() else file.unlink(missing_ok=True)
    file.write_bytes(content)
    file.chmod(0o644)
    os.utime(file, (0, 0))  # so that it is never taken for a sandbox's work
    os.chown(file, owner or -1, owner or -1)
    return file


def tree_size(path: Path) -> int:
    """For folders that fumehood wrote itself."""
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    size = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            size += os.lstat(file).st_size
    return size
