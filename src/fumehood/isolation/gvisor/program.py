"""Finds runsc, and knows what each build of it can do."""

import functools
import os
import re
import subprocess
from typing import NamedTuple

from fumehood.errors import HostError
from fumehood.isolation.process import host

NEWER = "install a current runsc (https://gvisor.dev/docs/user_guide/install/), or that of Debian 13"


class Runsc(NamedTuple):
    path: str
    version: str
    flags: frozenset[str]

    @property
    def is_old(self) -> bool:
        """From before mid-2023, as Debian 12's is. It needs --rootless, with which it cannot restore."""
        return "directfs" not in self.flags

    @property
    def faults(self) -> list[str]:
        old = [
            "this runsc cannot restore memory without root, so there is no pause and no memory snapshot",
            "`ls PATH` and `stat` of coreutils 9 fail with 'Invalid argument'",
            "it catches system calls with ptrace, which is several times slower",
            f"it lacks years of security fixes; {NEWER}",
        ]
        return old if self.is_old else []

    def options(self) -> list[str]:
        # The host fills and reads the workspace while gVisor runs, so nothing of a file may be cached.
        always = ["--ignore-cgroups", "--file-access=shared", "--overlay2=none", "--net-raw"]
        return always + ["--network=none"] + ["--rootless"] * self.is_old


def find(project: str = "") -> Runsc:
    named = os.environ.get("FUMEHOOD_RUNSC")
    if named and not (os.path.isfile(named) and os.access(named, os.X_OK)):
        raise HostError(f"FUMEHOOD_RUNSC names {named}, which is not a program; give runsc's full path")
    if not (path := named or host.find_wall("runsc", project)):
        raise HostError(
            "the gvisor tier needs runsc, which is not installed, and nothing falls back to a weaker tier; "
            "run `fumehood setup --gvisor`"
        )
    return _ask(path := os.path.realpath(path), os.stat(path).st_mtime_ns)


@functools.cache
def _ask(path: str, _changed: int) -> Runsc:
    try:
        version, flags = (
            subprocess.run(
                [path, word], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env={}, check=True, timeout=60
            ).stdout.decode(errors="replace")
            for word in ("--version", "flags")
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise HostError(f"{path} does not run ({error}); {NEWER}") from None
    found = frozenset(re.findall(r"^ +-+([\w-]+)", flags, re.MULTILINE))
    if "overlay2" not in found:
        raise HostError(f"{path} is not runsc, or is from before December 2022; {NEWER}")
    return Runsc(path, version.partition("\n")[0].rpartition(" ")[2], found)
