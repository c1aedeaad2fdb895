"""What this host has, and why it could not confine, in words that name the smallest fix."""

import os

from fumehood.errors import HostError
from fumehood.isolation.process.summon import PROFILED_ENV

# Root's sandboxes run as this user, whom no distribution and no service manager hands out.
UNPRIVILEGED_ID = 65529
SETUP_BROWSERS = "/usr/local/lib/fumehood"  # where `fumehood setup` puts one if the distribution has none

_BROWSERS = (
    "/usr/lib/chromium/chromium-headless-shell",
    "/usr/lib64/chromium-browser/headless_shell",
    f"{SETUP_BROWSERS}/chromium/chrome-headless-shell",
    f"{SETUP_BROWSERS}/chromium/headless_shell",
    "/usr/lib/chromium/chromium",
    "/opt/google/chrome/chrome",
)
_CONTAINER_FLAGS = " ".join(
    f"--security-opt {name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")
)


def read_setting(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def find_wall(name: str, project: str = "") -> str | None:
    """On PATH, but never in the project: an activated virtualenv must not be able to supply the wall."""
    for folder in os.get_exec_path():
        path = f"{folder}/{name}"
        if os.path.isabs(path) and os.access(path, os.X_OK):
            places = (os.path.normpath(folder), os.path.realpath(folder))
            if not project or not any(f"{place}/".startswith(f"{project}/") for place in places):
                return path
    return None


def find_bubblewrap(project: str = "") -> str:
    if path := find_wall("bwrap", project):
        return path
    raise HostError("bubblewrap (bwrap) is not installed, so nothing can be confined; run `fumehood setup`")


def find_browser() -> str:
    named = os.environ.get("FUMEHOOD_CHROMIUM")
    for path in [named] if named else _BROWSERS:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.realpath(path)
    if named:
        raise HostError(f"FUMEHOOD_CHROMIUM names {named}, which is not a program; give Chromium's full path")
    raise HostError("Chromium is not installed; run `fumehood setup`, or set FUMEHOOD_CHROMIUM to its path")


def user_to_become() -> int:
    """Zero if we are no true root. Otherwise a sandbox with our id would own every file of root's."""
    if os.geteuid() != 0 or os.stat("/proc/sys").st_uid != 0:
        return 0
    for first, _, count in map(str.split, read_setting("/proc/self/uid_map").splitlines()):
        if int(first) <= UNPRIVILEGED_ID < int(first) + int(count):
            return UNPRIVILEGED_ID
    raise HostError(
        "this is root in a user namespace that has no other user for the sandbox to become, as after "
        "`unshare --map-root-user`; run fumehood as an ordinary user, or use `unshare --net` alone"
    )


def apparmor_restricts() -> bool:
    return read_setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"


def _remedy(output: str) -> str:
    refused = (
        "Operation not permitted" in output or "Permission denied" in output or "No permissions" in output
    )
    namespaces = "namespace" in output
    if "Unknown option" in output:
        return "This bubblewrap is too old; install version 0.8 or newer."
    if "Microsoft" in os.uname().release or (
        namespaces and ("Invalid argument" in output or "not support" in output)
    ):
        return "This kernel has no user namespaces. On WSL1, convert with `wsl --set-version DISTRO 2`."
    if "map owners" in output:
        return "Root can share a writable folder only where mounts can be id-mapped; run as an ordinary user."
    if read_setting("/proc/sys/kernel/unprivileged_userns_clone") == "0":
        return "User namespaces are turned off; run `sudo sysctl kernel.unprivileged_userns_clone=1`."
    if namespaces and "No space left" in output:
        return "The limit on namespaces is reached or zero; run `sudo sysctl user.max_user_namespaces=65536`."
    if refused and (
        apparmor_restricts() or any(sign in output for sign in ("uid map", "RTM_NEW", "loopback"))
    ):
        again = " again" if os.path.exists(PROFILED_ENV) else ""
        return f"AppArmor restricts user namespaces here; run `fumehood setup`{again} to add a profile for fumehood."
    if refused and (namespaces or "mount" in output or "pivot_root" in output):
        return f"A container's defaults, such as Docker's, forbid nested sandboxes; start it with {_CONTAINER_FLAGS}."
    return "Run `fumehood doctor` to check this machine."


def explain_failed_start(output: str) -> str:
    cause = output.strip().splitlines()[-1][:400] if output.strip() else "it ended without a word"
    return f"the sandbox could not start, and nothing ran: {cause.rstrip('.')}. {_remedy(output)}"
