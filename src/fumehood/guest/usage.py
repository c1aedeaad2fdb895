"""Reads what processes use from a proc filesystem. The host reads its own mount with the same code."""

import os

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")


def _read(proc: int, pid: int, name: str) -> bytes:
    """A process can end, or hide a file, at any moment; then there is nothing to count."""
    try:
        fd = os.open(f"{pid}/{name}", os.O_RDONLY, dir_fd=proc)
        try:
            return os.read(fd, 8192)
        finally:
            os.close(fd)
    except OSError:
        return b""


def _field(text: bytes, name: bytes) -> int | None:
    _, found, rest = text.partition(b"\n" + name + b":")
    return int(rest.split(None, 1)[0]) if found else None


def pids(proc: int) -> list[int]:
    return [int(name) for name in os.listdir(proc) if name.isdigit()]


def basics(proc: int, pid: int) -> tuple[int, int, int]:
    """Resident bytes, threads, and CPU milliseconds with those of reaped children."""
    fields = _read(proc, pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return 0, 0, 0
    ticks = sum(map(int, fields[11:15]))
    return int(fields[21]) * _PAGE, int(fields[17]), ticks * 1000 // _TICKS


def own_memory(proc: int, pid: int, resident: int) -> int:
    """The process's share of memory that no file backs. Slow, and the resident size if it is hidden."""
    text = _read(proc, pid, "smaps_rollup")
    parts = [_field(text, name) for name in (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")]
    return resident if parts[0] is None else sum(part or 0 for part in parts) << 10


def written(proc: int, pid: int) -> int:
    """The kernel does not count what goes to a 9P server. There all that is written counts, pipes included."""
    mounts = _read(proc, os.getpid(), "mounts")
    is_served = b" /run/fumehood 9p " in mounts or b"none / 9p " in mounts  # in a VM, or in gVisor
    return _field(_read(proc, pid, "io"), b"wchar" if is_served else b"write_bytes") or 0
