"""Who sees what: the file server, QEMU, and the compartments inside the guest.

The file server has the host's programs at their own paths and the sandbox's volumes under VIEW. The
guest mounts that tree twice: as its root, cached, and under DIRECT, where every write goes to the host.
"""

import dataclasses
import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fumehood.isolation.backend import BootSpec, Volume
from fumehood.isolation.process import image
from fumehood.isolation.process.launcher import SECCOMP_FD
from fumehood.isolation.process.plan import Plan, host_volumes
from fumehood.isolation.process.summon import PYTHON
from fumehood.isolation.process.toolchains import SYSTEM
from fumehood.isolation.vm.steward import BOOT_ID
from fumehood.record.home import building

VIEW, DIRECT = "/view", "/run/direct"
CODE, IMAGE, KIT, START = "/run/code", "/run/image", "/run/kit", "/run/start"
BUBBLEWRAP = "/run/bwrap"
_PACKAGE = Path(__file__).parents[2]
_MODULES = """guest/*.py wire/*.py isolation/process/launcher.py isolation/process/syscalls.py
    isolation/vm/files.py isolation/vm/ninep.py isolation/vm/steward.py"""
_WALL = "--unshare-user --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try --disable-userns"
_WALL += f" --cap-drop ALL --as-pid-1 --die-with-parent --new-session --seccomp {SECCOMP_FD}"
_WALL += " --uid 1000 --gid 1000"


def code_for(home: Path) -> Path:
    """This tier's own modules, compiled, and readable whatever the installation's modes are."""
    sources = sorted(path for pattern in _MODULES.split() for path in _PACKAGE.glob(pattern))
    code = {path.relative_to(_PACKAGE.parent): path.read_bytes() for path in sources}
    target = home / "images" / hashlib.sha256(repr((sys.version, code)).encode()).hexdigest()[:16]
    try:
        os.utime(target)
    except FileNotFoundError:
        with building(target) as folder:
            image.install(folder, CODE, code)
            for path in (folder, *folder.rglob("*")):
                path.chmod(0o755 if path.is_dir() else 0o644)
    return target


def python_running(module: str) -> list[str]:
    start = f"import sys; sys.path.append('{CODE}'); import fumehood.isolation.vm.{module} as s; s.main()"
    return [PYTHON, "-I", "-S", "-X", "utf8", "-c", start]


class HostPlan(Plan):
    """For a process of the host's that the guest talks to, and so might take over."""

    def device(self, source: str, target: str) -> list[str]:
        return ["--dev-bind", self._staged(source), target]

    def confined(
        self,
        programs: Sequence[str],
        files: dict[str, Path],
        volumes: Sequence[Volume] = (),
        more: Sequence[str] = (),
    ) -> list[str]:
        """bubblewrap's arguments, up to the command. `files` are shown read-only, by their place inside."""
        moved = [dataclasses.replace(each, target=(VIEW + each.target).rstrip("/")) for each in volumes]
        moved += [Volume("shared", str(source), place, read_only=True) for place, source in files.items()]
        seen = [each for each in host_volumes(self._spec, programs, moved) if each.target[:5] != "/sys/"]
        covered = ["/"]
        argv = [*_WALL.split(), "--ro-bind", self._staged(str(self._image / "etc")), "/etc"]
        for volume in seen:
            self._clear_way(volume.target, seen, is_folder=not os.path.isfile(volume.source))
            argv += self.mount(volume, covered)
        for path in filter(os.path.islink, SYSTEM):
            argv += ["--symlink", os.readlink(path), path]
        argv += more
        for path in covered:
            argv += ["--remount-ro", path]
        return [*argv, "--chdir", "/", "--"]


class GuestPlan(Plan):
    """The process tier's own layout, with each source as the guest finds it."""

    def __init__(self, spec: BootSpec, image: Path, drop_to: int) -> None:
        super().__init__(spec, image, drop_to)
        self._own = set(spec.volumes)

    def _staged(self, source: str, **step: object) -> str:
        return IMAGE + source.removeprefix(str(self._image))

    def mount(self, volume: Volume, covered: list[str], under: str = "") -> list[str]:
        if volume.target == "/":
            self.own_folder(Path(volume.writes_to))
        elif volume.kind in ("hidden", "layer"):
            return []  # the host has laid it over the volume that holds it, where no guest can lift it
        elif volume.kind == "own" and volume not in self._own:  # the browser's: out of the code's reach
            return ["--size", str(self._spec.resources.memory), "--tmpfs", volume.target]
        source = DIRECT + VIEW + volume.target if volume in self._own else volume.source
        if source.startswith("/tmp/"):  # in the guest's root, its own /tmp covers the host's
            source = DIRECT + source
        return ["--ro-bind" if volume.read_only else "--bind", source, volume.target]

    def tree(
        self, volumes: Sequence[Volume], kernel: list[str], *, nesting: bool, under: str = ""
    ) -> list[str]:
        identity = [] if nesting else ["--ro-bind", BOOT_ID, "/proc/sys/kernel/random/boot_id"]
        return super().tree(volumes, kernel + identity, nesting=nesting, under=under)
