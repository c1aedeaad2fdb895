"""What this machine lacks, as shell steps that the owner can read before they run."""

import ctypes
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from fumehood.errors import HostError
from fumehood.isolation.process import host
from fumehood.isolation.process.summon import PROFILED_ENV

PROFILE = "/etc/apparmor.d/fumehood"
_PLAYWRIGHT = "playwright==1.66.1"
_APT = "DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends"
_ROOT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Ubuntu's Chromium is a snap, which cannot run in a sandbox. Playwright's project publishes a plain build.
_FETCH_BROWSER = f"""\
work=$(mktemp -d)
python3 -m venv "$work/tool"
"$work/tool/bin/pip" install --quiet {_PLAYWRIGHT}
PLAYWRIGHT_BROWSERS_PATH="$work/browsers" "$work/tool/bin/playwright" install --with-deps --only-shell chromium
mkdir -p {host.SETUP_BROWSERS}
cp -RT "$work"/browsers/chromium_headless_shell-*/chrome-*/ {host.SETUP_BROWSERS}/chromium
rm -rf "$work\""""


class Step(NamedTuple):
    purpose: str
    script: str


class Host(NamedTuple):
    """The facts that the plan rests on."""

    family: list[str]  # the distribution, and those that it is like
    missing: list[str]  # by Debian's package names
    needs_profile: bool


def _has_library(name: str) -> bool:
    try:
        return bool(ctypes.CDLL(name))
    except OSError:
        return False


def _has_browser() -> bool:
    try:
        return bool(host.find_browser())
    except HostError:
        return False


def _profile() -> str:
    return Path(__file__).with_name("apparmor.profile").read_text()


def inspect_host() -> Host:
    release = dict(line.partition("=")[::2] for line in host.read_setting("/etc/os-release").splitlines())
    present = {
        "bubblewrap": shutil.which("bwrap"),
        "libseccomp2": _has_library("libseccomp.so.2"),
        "git": shutil.which("git"),
        "ca-certificates": os.path.isdir("/etc/ssl/certs") and os.listdir("/etc/ssl/certs"),
        "chromium-headless-shell": _has_browser(),
        "fonts-dejavu-core": any(Path("/usr/share/fonts").rglob("*.[ot]tf")),
    }
    installed = os.path.exists(PROFILED_ENV) and host.read_setting(PROFILE) == _profile().strip()
    return Host(
        f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".replace('"', "").split(),
        [package for package, found in present.items() if not found],
        host.apparmor_restricts() and not installed,
    )


def plan(*, browser: bool, vm: bool = False, gvisor: bool = False, facts: Host | None = None) -> list[Step]:
    family, packages, needs_profile = facts or inspect_host()
    if vm and not shutil.which("qemu-system-x86_64", path=_ROOT_PATH):
        packages = [*packages, "qemu-system-x86"]
    if gvisor and not (os.environ.get("FUMEHOOD_RUNSC") or shutil.which("runsc")):
        packages = [*packages, "runsc"]
    if not browser:
        packages = [name for name in packages if not name.startswith(("chromium", "fonts"))]
    if packages and "debian" not in family:
        raise HostError(
            f"setup knows Debian and Ubuntu; install your distribution's {', '.join(packages)} yourself"
        )
    fetch = "ubuntu" in family and "chromium-headless-shell" in packages
    if fetch:
        packages = [name.replace("chromium-headless-shell", "python3-venv") for name in packages]
    steps = []
    if packages:
        steps.append(Step("Install system packages", f"apt-get update --quiet\n{_APT} {' '.join(packages)}"))
    if fetch:
        steps.append(Step("Download Chromium, which Ubuntu has only as a snap", _FETCH_BROWSER))
    if needs_profile:
        script = f"install -D -m 755 /usr/bin/env {PROFILED_ENV}\ncat > {PROFILE} <<'END'\n{_profile()}END\n"
        purpose = f"Let {PROFILED_ENV} create user namespaces; any user of this machine can run it"
        steps.append(Step(purpose, f"{script}apparmor_parser --replace {shlex.quote(PROFILE)}"))
    return steps


def perform(step: Step) -> None:
    command = ["/bin/sh", "-ec", f"umask 022; PATH={_ROOT_PATH}\n{step.script}"]
    if os.geteuid():
        if not shutil.which("sudo"):
            raise HostError("this needs root, and sudo is not installed; run the steps above as root")
        command.insert(0, "sudo")
    if subprocess.run(command, stdout=2, cwd="/", check=False).returncode:
        raise HostError(f"this step failed: {step.purpose}; mend what it reported above, and run setup again")
