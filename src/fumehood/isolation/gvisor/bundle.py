"""What runsc is told to run, and the place that it runs in.

bubblewrap lays out a compartment's files under one folder, exactly as on the process tier, and that folder
is gVisor's root. So code that broke out of gVisor would find the same files, no network and no root.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from fumehood.isolation.backend import OWN_FILES, BootSpec, Volume
from fumehood.isolation.gvisor.program import Runsc
from fumehood.isolation.process.image import HOSTNAME
from fumehood.isolation.process.plan import Plan, guest_command, host_volumes, with_interpreter
from fumehood.isolation.process.summon import PYTHON
from fumehood.isolation.process.toolchains import SYSTEM

ROOT = "/sandbox"
STATE = "/state"  # the host's folder for one compartment: the bundle, and checkpoints
SAVED = "/saved"  # a memory snapshot to start from
BOOT_ID = "/proc/sys/kernel/random/boot_id"
_PROGRAM = "/runsc"
_CAPABILITIES = [
    "CAP_NET_ADMIN",
    "CAP_NET_RAW",
    "CAP_SETUID",
    "CAP_SETGID",
    "CAP_SETFCAP",
]  # until it has booted
_MOST_FILES = 65536


def configuration(
    spec: BootSpec, python: Sequence[str], user: int, profile: str, *, own_boot_id: bool
) -> dict[str, object]:
    """An OCI bundle's config.json. It names nothing of one run, so a fork's is the same."""
    filters = [f"{OWN_FILES}/filters/{name}.bpf" for name in ("gvisor", profile)]
    shared_memory = ["mode=1777", f"size={spec.resources.memory}"]
    # gVisor's own is part of its memory, so every fork would share it.
    identity = {"destination": BOOT_ID, "type": "bind", "source": ROOT + BOOT_ID, "options": ["rbind", "ro"]}
    return {
        "ociVersion": "1.0.0",
        "hostname": HOSTNAME,
        "root": {"path": ROOT},
        "process": {
            "args": guest_command(python, "gvisor", str(user), *filters),
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": _MOST_FILES, "hard": _MOST_FILES}],
        },
        "mounts": [
            {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": shared_memory},
            # Or runsc would keep an empty /tmp in memory.
            {"destination": "/tmp", "type": "bind", "source": f"{ROOT}/tmp", "options": ["rbind", "rw"]},
            *[identity] * own_boot_id,
        ],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
    }


def surroundings(
    plan: Plan, spec: BootSpec, program: Runsc, image: Path, state: Path, saved: Path | None
) -> list[str]:
    """bubblewrap's arguments, but for the compartment's own files."""
    argv = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    # runsc builds its own confinement, which takes these rights over our namespaces.
    argv += [
        "--uid",
        "0",
        "--gid",
        "0",
        "--cap-add",
        "ALL",
        "--as-pid-1",
        "--die-with-parent",
        "--new-session",
    ]
    argv += ["--proc", "/proc", "--dev", "/dev", "--size", str(1 << 20), "--tmpfs", "/tmp"]
    read_only = {_PROGRAM: program.path, OWN_FILES: image / "own"} | ({SAVED: saved} if saved else {})
    volumes = [Volume("shared", str(source), target, read_only=True) for target, source in read_only.items()]
    volumes += [*host_volumes(spec, with_interpreter([]), []), Volume("own", str(state), STATE)]
    for volume in volumes:
        argv += plan.mount(volume, [])
    for path in filter(os.path.islink, SYSTEM):
        argv += ["--symlink", os.readlink(path), path]
    return argv


def driver_command(program: Runsc) -> list[str]:
    return guest_command([PYTHON], "runsc", _PROGRAM, *program.options())
