"""A system that is not the host's: a root filesystem from a template, which need have no Python."""

import functools
import os
import sys
from pathlib import Path

from fumehood.errors import HostError
from fumehood.isolation.backend import HOME, OWN_FILES, USER, Volume
from fumehood.isolation.process.image import BUNDLE, JAVA_ROOTS
from fumehood.isolation.process.keeper import INSIDE_ID
from fumehood.isolation.process.summon import PYTHON
from fumehood.record.home import real_file, real_folder

HOST = "/run/host"  # the host's programs, for the supervisor
PATH = f"{HOME}/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FROM_OURS = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf", BUNDLE, JAVA_ROOTS)
_ACCOUNTS = {
    "etc/passwd": f"{USER}:x:{INSIDE_ID}:{INSIDE_ID}::{HOME}:/bin/sh\n",
    "etc/group": f"{USER}:x:{INSIDE_ID}:\n",
}


@functools.cache
def python() -> list[str]:
    """Our interpreter, started by the host's own loader and on the host's own libraries."""
    with open("/proc/self/maps") as maps:
        mapped = {line.split(None, 5)[-1].strip() for line in maps}
    loader = next((path for path in mapped if os.path.basename(path).startswith("ld-")), None)
    if loader is None:
        raise HostError("this Python's loader was not found, so a template's base must be the host")
    prefix = PYTHON.rsplit("/", 2)[0]
    folders = (f"{prefix}/lib", f"{prefix}/{sys.platlibdir}", os.path.dirname(loader))
    return [HOST + loader, "--library-path", ":".join(HOST + folder for folder in folders), HOST + PYTHON]


def shell(system: Volume) -> str:
    has_bash = any(_holds(system.source, path) for path in ("bin/bash", "usr/bin/bash"))
    return "/bin/bash" if has_bash else "/bin/sh"


def _holds(top: str, path: str) -> bool:
    return os.path.realpath(f"{top}/{path}") == f"{top}/{path}" and os.path.isfile(f"{top}/{path}")


def furnish(system: Volume, image: Path, links: dict[str, str], owner: int) -> None:
    """Our names, accounts and certificates, laid over the system's own."""
    top = Path(system.writes_to)
    files = {path: (image / path[1:]).read_bytes() for path in _FROM_OURS}
    # Or update-ca-certificates would drop it from the bundle.
    files["usr/local/share/ca-certificates/fumehood.crt"] = (image / "own/gateway.pem").read_bytes()
    files["etc/apt/apt.conf.d/00fumehood"] = b'APT::Sandbox::User "root";\n'
    for path, ours in _ACCOUNTS.items():
        known = Path(system.source, path).read_bytes() if _holds(system.source, path) else b""
        files[path] = ours.encode() + known.replace(ours.encode(), b"")
    for path, content in files.items():
        real_file(top, path, content, owner)
    for path in ("/proc", "/dev", OWN_FILES):
        real_folder(top, path, owner)
    for path, target in links.items():
        (link := real_file(top, path, b"", owner)).unlink()
        link.symlink_to(target)
