"""Lays out a compartment: the mounts that the launcher stages, and bubblewrap's arguments."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fumehood.isolation.backend import HOME, OWN_FILES, WORKSPACE, BootSpec, Volume
from fumehood.isolation.process import foreign, toolchains
from fumehood.isolation.process.image import HOSTNAME
from fumehood.isolation.process.keeper import INSIDE_ID
from fumehood.isolation.process.launcher import SECCOMP_FD, STAGE
from fumehood.isolation.process.toolchains import SYSTEM, is_within
from fumehood.record.home import real_file, real_folder

_CPU_FACTS = "/sys/devices/system/cpu"  # numerical libraries refuse to load without them
_LOCAL_SETTINGS = ("/usr/etc", "/usr/local/etc")  # where a global npmrc and the like keep tokens
_USUAL_HOME = "/home/user"  # code that was written for hosted sandboxes keeps its files there


def guest_command(python: Sequence[str], module: str, *arguments: str) -> list[str]:
    """Runs `main` of one of the guest's modules."""
    code = f"import sys; sys.path.append('{OWN_FILES}'); import fumehood.guest.{module} as s; s.main(*sys.argv[1:])"
    return [*python, "-I", "-S", "-X", "utf8", "-c", code, *arguments]


def _has_user(system: Volume | None) -> bool:
    return system is not None and os.path.lexists(system.source + _USUAL_HOME)


def host_volumes(
    spec: BootSpec, programs: Sequence[str], others: Sequence[Volume], under: str = ""
) -> tuple[Volume, ...]:
    """All that a compartment sees of the host, outermost first. The host's programs appear `under` a folder."""
    system = [path for path in (*SYSTEM, _CPU_FACTS) if os.path.isdir(path) and not os.path.islink(path)]
    volumes = [
        Volume("shared", path, under * (path != _CPU_FACTS) + path, read_only=True)
        for path in (*system, *programs)
    ]
    volumes += others
    private = [
        str(spec.home),
        *(path for path in _LOCAL_SETTINGS if os.path.isdir(path) and os.listdir(path)),
    ]
    for volume in [each for each in volumes if each.kind in ("shared", "layer")]:
        source = os.path.realpath(volume.source)
        # A project or a HOME under /usr must not show through the mount of /usr.
        nested = [spec.workspace, os.path.expanduser("~")] if volume.source in system else []
        for path in filter(os.path.isdir, private + nested):
            target = volume.target + path.removeprefix(source)
            if is_within(path, [source]) and all(each.target != target for each in volumes):
                volumes.append(Volume("hidden", path, target, read_only=True))
    return tuple(sorted(volumes, key=lambda volume: volume.target.rstrip("/").count("/")))


class Plan:
    def __init__(self, spec: BootSpec, image: Path, drop_to: int) -> None:
        self._spec = spec
        self._image = image
        self._drop_to = drop_to
        self.stage: list[dict[str, Any]] = []

    def own_folder(self, path: Path) -> str:
        if not path.is_file():
            path.mkdir(parents=True, exist_ok=True)
        if self._drop_to:
            os.chown(path, self._drop_to, self._drop_to)
        return str(path)

    def _staged(self, source: str, **step: object) -> str:
        if not step and (not self._drop_to or source in SYSTEM or source == _CPU_FACTS):
            return source
        self.stage.append({"source": source, **step})
        return f"{STAGE}/{len(self.stage) - 1}"

    def mount(self, volume: Volume, covered: list[str], under: str = "") -> list[str]:
        mapped = {"map_owner": True} if self._drop_to else {}
        if volume.kind == "hidden" and os.path.isdir(volume.source):
            covered.append(volume.target)
            return ["--size", "4096", "--tmpfs", under + volume.target]
        if volume.kind == "hidden":
            source = self._staged(str(self._image / "blank"))
        elif volume.kind == "own":
            source = self._staged(self.own_folder(Path(volume.source)))
        elif volume.kind == "layer":
            upper = self.own_folder(Path(volume.writes_to))
            os.chmod(upper, os.stat(volume.source).st_mode & 0o777 | 0o700)  # an overlay's top has this mode
            work = self.own_folder(self._spec.scratch / f"work-{os.path.basename(upper)}")
            source = self._staged(volume.source, upper=upper, work=work, **mapped)
        else:
            source = self._staged(volume.source, **({} if volume.read_only else mapped))
        return ["--ro-bind" if volume.read_only else "--bind", source, under + volume.target]

    def _clear_way(self, target: str, volumes: Sequence[Volume], *, is_folder: bool) -> None:
        """bubblewrap would follow a link on the way to a mount, and a restored tree can hold any."""
        outer = [each for each in volumes if each.target != target and is_within(target, [each.target])]
        if outer and (holder := outer[-1]).kind in ("own", "layer"):
            top = Path(self.own_folder(Path(holder.writes_to or holder.source)))
            folder, _, name = target.removeprefix(holder.target).rpartition("/")
            place = real_folder(top, f"{folder}/{name * is_folder}", self._drop_to) / name
            if not is_folder and not (place.is_file() and not place.is_symlink()):
                real_file(place.parent, name, b"", self._drop_to)

    def arguments(
        self, volumes: Sequence[Volume], python: list[str], *, nesting: bool, transport: str
    ) -> list[str]:
        system = None if nesting else self._spec.system
        inside = "0" if system and self._spec.as_root else str(INSIDE_ID)
        argv = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
        argv += ["--uid", inside, "--gid", inside, "--hostname", HOSTNAME, "--cap-drop", "ALL"]
        argv += ["--as-pid-1", "--die-with-parent", "--new-session", "--seccomp", str(SECCOMP_FD)]
        argv += [] if nesting else ["--disable-userns"]
        kernel = ["--proc", "/proc", "--dev", "/dev"]
        kernel += ["--perms", "1777", "--size", str(self._spec.resources.memory), "--tmpfs", "/dev/shm"]
        argv += [*self.tree(volumes, kernel, nesting=nesting), "--remount-ro", "/dev"]
        return [*argv, "--chdir", "/", "--", *guest_command(python, "supervisor", transport)]

    def tree(
        self, volumes: Sequence[Volume], kernel: list[str], *, nesting: bool, under: str = ""
    ) -> list[str]:
        """The arguments that mount a compartment's files `under` a folder. `kernel` makes /proc and /dev."""
        system = None if nesting else self._spec.system
        argv: list[str] = []
        covered: list[str] = []  # bubblewrap's own tmpfs mounts have no size, so they end up read-only
        links = {WORKSPACE: self._spec.workspace} if self._spec.workspace != WORKSPACE and not nesting else {}
        if self._spec.workspace == WORKSPACE and not nesting and not _has_user(system):
            links[_USUAL_HOME] = HOME
        if system:
            argv += self.mount(system, covered, under)
            foreign.furnish(system, self._image, links, self._drop_to)
            links = {}
        else:
            argv += ["--ro-bind", self._staged(str(self._image / "etc")), f"{under}/etc"]
            links |= {path: os.readlink(path) for path in SYSTEM if os.path.islink(path)} | {
                "/var/tmp": "/tmp"
            }
        argv += [*kernel, "--ro-bind", self._staged(str(self._image / "own")), under + OWN_FILES]
        for volume in (each for each in volumes if each is not system):
            self._clear_way(volume.target, volumes, is_folder=not os.path.isfile(volume.source))
            argv += self.mount(volume, covered, under)
        for path, target in links.items():
            if not any(is_within(volume.target, [path]) for volume in volumes):
                argv += ["--symlink", target, under + path]
        for path in covered + ["/"] * (not system):
            argv += ["--remount-ro", under + path]
        return argv

    def attachment(self, layer: Volume) -> dict[str, Any]:
        self.mount(layer, [])
        return {
            "stage": self.stage,
            "attach_at": layer.target,
            "drop_to": self._drop_to,
            "cgroup_parents": [],
        }


def with_interpreter(programs: Sequence[str]) -> list[str]:
    return [*programs, *(path for path in toolchains.interpreter_mounts() if not is_within(path, programs))]
