"""Checks the host by really starting a sandbox and a browser."""

import os
import subprocess
from collections.abc import Callable

import msgspec

from fumehood.doctor.lab import Lab, open_lab
from fumehood.errors import FumehoodError, HostError
from fumehood.isolation.process import host
from fumehood.isolation.tiers import backend_for
from fumehood.policy.model import Policy
from fumehood.record.database import FORMAT
from fumehood.record.home import state_home
from fumehood.record.store import Store
from fumehood.workspace.gitfind import git


class Check(msgspec.Struct, frozen=True):
    name: str
    passed: bool
    detail: str  # if it failed, the cause and the remedy


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, check())
    except FumehoodError as error:
        return Check(name, False, str(error))


def _bubblewrap() -> str:
    version = subprocess.run(
        [host.find_bubblewrap(), "--version"], capture_output=True, text=True, check=False
    )
    return version.stdout.strip()


def _git() -> str:
    if version := git("--version", check=False).decode().strip():
        return version
    raise HostError("git is not installed, and checkouts need it; run `fumehood setup`")


def _sandbox(lab: Lab) -> str:
    if (result := lab.sandbox().exec("uname -r")).exit_code:
        raise HostError(f"a sandbox starts, but cannot run a shell: {result.stderr.strip()}")
    user = f"as the unprivileged user {host.UNPRIVILEGED_ID}" if host.user_to_become() else "as you"
    # gVisor's answer is made up.
    kernel = (
        f"its own Linux {result.stdout.strip()}" if lab.isolation == "vm" else f"Linux {os.uname().release}"
    )
    return f"starts on {kernel}, and runs {user}"


def enforcement(lab: Lab) -> tuple[str, dict[str, str]]:
    box, store = lab.sandbox(Policy(limits={"cpus": 1})), Store()
    start = next(store.events(store.find(box.id), "run.start"))
    return start["mechanism"], start["enforcement"]


def _limits(lab: Lab) -> str:
    mechanism, limits = enforcement(lab)
    groups = {how: [name for name, each in limits.items() if each == how] for how in ("enforced", "watched")}
    detail = "; ".join([mechanism, *(f"{how}: {', '.join(names)}" for how, names in groups.items())])
    if limits["memory"] == "watched" and "no cgroup" in mechanism:
        detail += ". To have the kernel enforce more, run in a systemd user session or a delegated cgroup"
    return detail


def _browser(lab: Lab) -> str:
    server = lab.server()
    page = lab.sandbox(host_port=server.port).browser.open(f"http://localhost:{server.port}")
    if server.page not in page.observe().text:
        raise HostError("Chromium starts, but shows no text; install a font, or run `fumehood setup`")
    return f"{host.find_browser()} renders, with its own sandbox on"


def _tier(isolation: str) -> list[Check]:
    """A fault that the tier works with is named, and fails nothing."""
    try:
        lines = backend_for(isolation).describe(state_home())
    except FumehoodError as error:
        return [Check(isolation, False, str(error))]
    return [Check("fault" if at else isolation, True, line) for at, line in enumerate(lines)]


def run(*, browser: bool, isolation: str = "process") -> list[Check]:
    checks = [
        _attempt("state", lambda: f"{Store().home}, store format {FORMAT}, {len(Store().runs())} runs"),
        _attempt("bubblewrap", _bubblewrap),
        _attempt("git", _git),
    ]
    checks += (tier := _tier(isolation))
    if all(check.passed for check in (*checks[:2], *tier)):
        with open_lab(isolation) as lab:
            checks.append(_attempt("sandbox", lambda: _sandbox(lab)))
            if checks[-1].passed:
                checks.append(_attempt("limits", lambda: _limits(lab)))
                checks += [_attempt("browser", lambda: _browser(lab))] if browser else []
    return checks
