"""The guest's kernel and first program, taken from the distribution's packages without installing them."""

import contextlib
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fumehood.errors import HostError
from fumehood.isolation.process.host import read_setting
from fumehood.record.home import building, remove_tree

_VERSION = "1"  # of what `prepare` writes
_MOST_BOOTED = 6  # of about 100MiB each; one for each memory limit in use
_MODULES = ("virtio_mmio", "virtio_console", "9pnet_fd", "9p")
_KERNEL_PACKAGES = ("linux-image-amd64", "linux-image-virtual")  # Debian's and Ubuntu's
_WANTED = re.compile(
    r"(boot/vmlinuz-.*|(usr/)?bin/busybox|.*/modules\.builtin|.*/kernel/(drivers/(virtio|char)|net/9p|fs)/.*\.ko.*)"
)

# The kernel cannot read a serial port itself, so dd joins each to two pipes. It is static and lies in
# memory, so it never waits for the file system that it carries.
_INIT = """#!/busybox sh
set -e
/busybox mkdir -p /bin /dev /host
/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
share() {
    until [ -e /dev/vport*p$1 ]; do sleep 0.01; done
    exec 3<>$(echo /dev/vport*p$1)
    mkfifo /in$1 /out$1
    (while :; do dd bs=64k status=none; done <&3 >/in$1) &
    dd bs=64k status=none if=/out$1 >&3 &
    exec 4</in$1 5>/out$1 # each one way, or the kernel misses that a full pipe has room again
    mount -t 9p -o trans=fd,rfdno=4,wfdno=5,version=9p2000.L,msize=262144,access=any,noxattr,nosuid,nodev,$3 host $2
    exec 3>&- 4>&- 5>&-
}
share 2 /host ro,cache=loose
share 3 /host/run/direct cache=mmap
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 cgroup /host/sys/fs/cgroup
mount -t tmpfs -o size=1m tmp /host/tmp
mount -t devtmpfs dev /host/dev
mkdir /dev/pts
. /host/run/start
cd /host
mount --move . /
exec chroot . "$@"
"""


def folder() -> Path:
    """Not in the state folder: it is the same for all of them, and holds nothing of the owner's."""
    xdg = os.environ.get("XDG_DATA_HOME", "")
    default = os.path.join(xdg if os.path.isabs(xdg) else "~/.local/share", "fumehood")
    return Path(os.path.realpath(os.path.expanduser(os.environ.get("FUMEHOOD_VM") or default)), "guest")


def find() -> Path:
    kit = folder()
    if not (kit / f"version-{_VERSION}").exists():
        raise HostError("the VM tier's guest is not prepared; run `fumehood setup --vm`")
    return kit


def overlaps(writable: str) -> bool:
    """Whoever can write there chooses the kernel and the memory of every later VM."""
    kit = folder()
    return kit.exists() and (kit.is_relative_to(writable) or Path(writable).is_relative_to(kit))


def release(kit: Path) -> str:
    return (kit / "release").read_text()


def accepts_emulation(kit: Path) -> bool:
    return (kit / "emulate").exists()


def booted(kit: Path, hardware: object, code: str, *programs: str) -> Path:
    """Where a guest that has just booted is kept. It serves until the host restarts or a program changes."""
    stamps = [(path, os.stat(path).st_mtime_ns) for path in programs]
    key = repr((hardware, code, stamps, read_setting("/proc/sys/kernel/random/boot_id")))
    return kit / "booted" / hashlib.sha256(key.encode()).hexdigest()[:16]


def prune(kit: Path) -> None:
    with contextlib.suppress(OSError):
        for old in sorted((kit / "booted").iterdir(), key=os.path.getmtime)[:-_MOST_BOOTED]:
            remove_tree(old)


def prepare(packages: Sequence[str] = (), *, emulate: bool) -> Path:
    """From .deb files of a kernel and a static BusyBox. With none, apt fetches the distribution's."""
    kit = folder()
    if any(kit.glob("*")) and not any(kit.glob("version-*")):
        raise HostError(f"{kit} holds something else; move it away, or set FUMEHOOD_VM to another folder")
    kit.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kit.parent) as temporary:
        work = Path(temporary)
        for package in packages or _download(work):
            _unpack(package, work / "tree")
        with building(work / "new") as new:
            _assemble(work / "tree", new)
            if emulate:
                (new / "emulate").touch()
        remove_tree(kit)
        (work / "new").rename(kit)
    return kit


def _apt(*command: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise HostError("this system has no apt; name Debian's kernel and busybox-static with --package")
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def _download(work: Path) -> list[str]:
    def depends(*packages: str) -> list[str]:
        listed = _apt("apt-cache", "depends", *packages).stdout
        return re.findall(r"Depends: (linux-(?:image|modules|binary)-\d\S+)", listed)

    if not (kernel := next(filter(None, map(depends, _KERNEL_PACKAGES)), None)):
        raise HostError("apt knows no kernel package; run `sudo apt-get update`, or name one with --package")
    fetched = _apt("apt-get", "download", "busybox-static", *{*kernel, *depends(*kernel)}, cwd=work)
    if fetched.returncode:
        cause = fetched.stderr.strip().rpartition("\n")[2]
        raise HostError(f"the kernel could not be fetched: {cause}; run `sudo apt-get update`, and try again")
    return [str(path) for path in work.glob("*.deb")]


def _unpack(package: str, tree: Path) -> None:
    import tarfile

    if not shutil.which("dpkg-deb"):
        raise HostError("dpkg-deb is not installed; install the package dpkg")
    command = ["dpkg-deb", "--fsys-tarfile", os.path.abspath(package)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
        try:
            with tarfile.open(fileobj=reader.stdout, mode="r|") as archive:
                for member in archive:
                    if member.isfile() and _WANTED.fullmatch(member.name.removeprefix("./")):
                        archive.extract(member, tree, filter="data")
        except tarfile.TarError:
            raise HostError(f"{package} is not a Debian package") from None


def _only(tree: Path, pattern: str, what: str) -> Path:
    found = list(tree.rglob(pattern))
    if len(found) != 1:
        raise HostError(f"the packages must hold one {what}, and hold {len(found)}")
    return found[0]


def _assemble(tree: Path, kit: Path) -> None:
    kernel = _only(tree, "vmlinuz-*", "kernel")
    files = {"init": _INIT.encode(), "busybox": _only(tree, "busybox", "BusyBox").read_bytes()}
    files |= {f"modules/{number:02}.ko": code for number, code in enumerate(modules(tree, _MODULES))}
    (kit / "kernel").write_bytes(_unpacked_kernel(kernel.read_bytes()))
    (kit / "initrd").write_bytes(_cpio(files))
    (kit / "release").write_text(kernel.name.removeprefix("vmlinuz-"))
    (kit / f"version-{_VERSION}").touch()
    for path in (kit, *kit.iterdir()):  # root's QEMU runs as another user
        path.chmod(0o755 if path.is_dir() else 0o644)


def _decompressed(data: bytes) -> bytes:
    if data.startswith(b"\xfd7zXZ"):
        import lzma

        return lzma.LZMADecompressor().decompress(data)
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        from compression import zstd

        return zstd.ZstdDecompressor().decompress(data)
    return data


def _unpacked_kernel(image: bytes) -> bytes:
    """QEMU starts a plain kernel directly. One that unpacks itself takes seconds under emulation."""
    if image[0x202:0x206] != b"HdrS":
        raise HostError("the kernel in the packages is not one for x86-64")
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    plain = _decompressed(image[start : start + length])
    return plain if plain.startswith(b"\x7fELF") else image


def modules(tree: Path, names: Sequence[str]) -> Iterator[bytes]:
    """Each after those that it needs."""
    paths = {path.name.partition(".")[0].replace("-", "_"): path for path in tree.rglob("*.ko*")}
    seen = {Path(line).stem for path in tree.rglob("modules.builtin") for line in path.read_text().split()}

    def load(name: str) -> Iterator[bytes]:
        if name in seen:
            return
        seen.add(name)
        if name not in paths:
            raise HostError(f"this kernel lacks the module {name}; use the general kernel, not a cloud one")
        code = _decompressed(paths[name].read_bytes())
        needs = re.search(rb"\0depends=([\w,-]+)", code)
        for other in needs[1].decode().replace("-", "_").split(",") if needs else ():
            yield from load(other)
        yield code

    for name in names:
        yield from load(name)


def _cpio(files: dict[str, bytes]) -> bytes:
    archive = bytearray()
    entries = [("modules", 0o40755, b""), *((name, 0o100755, data) for name, data in files.items())]
    for number, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        fields = (number, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (b"070701" + b"%08x" * len(fields) % fields + name.encode() + b"\0", data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
