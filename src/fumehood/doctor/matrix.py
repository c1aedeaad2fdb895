"""The confinement matrix: permitted and forbidden operations side by side, in real sandboxes."""

from collections.abc import Callable, Iterator

import msgspec

from fumehood.doctor import authority, browsing, limits, traffic, wall
from fumehood.doctor.lab import Lab, open_lab
from fumehood.doctor.probes import Trial, Untried
from fumehood.errors import FumehoodError

Group = Callable[[Lab], Iterator[Trial | Untried]]

_QUICK: dict[str, list[Group]] = {
    "files": [wall.files],
    "environment": [wall.environment],
    "processes": [wall.processes],
    "network": [traffic.network],
    "secrets": [authority.secrets],
    "private data": [authority.private_data],
    "approvals": [authority.approvals],
    "controls": [authority.controls],
    "browser": [browsing.browser],
    "limits": [limits.limits],
    "neighbours": [wall.neighbours],
    "teardown": [wall.teardown],
}
_NEED_A_BROWSER = ("browser", "saved tools")


class Row(msgspec.Struct, frozen=True):
    area: str
    permitted: str
    worked: bool
    forbidden: str
    stopped: bool
    note: str


class Gap(msgspec.Struct, frozen=True):
    """What was not tried. It is `broken` if its trials began and could not finish, which fails the run."""

    area: str
    what: str
    why: str
    broken: bool = False


def areas(*, whole: bool) -> dict[str, list[Group]]:
    if not whole:
        return _QUICK
    from fumehood.doctor.cases import FURTHER

    return {area: _QUICK.get(area, []) + FURTHER.get(area, []) for area in FURTHER | _QUICK}


def run_group(area: str, group: Group, isolation: str = "process") -> Iterator[Row | Gap]:
    try:
        with open_lab(isolation) as lab:
            for found in group(lab):
                yield Row(area, *found) if isinstance(found, Trial) else Gap(area, *found)
    except (FumehoodError, OSError, LookupError) as error:
        what = f"the rest of the group “{group.__name__.replace('_', ' ')}”"
        yield Gap(area, what, f"it broke off: {error}", broken=True)


def run(
    *, sandbox: bool, browser: bool, isolation: str = "process", whole: bool = False
) -> Iterator[Row | Gap]:
    """`sandbox` and `browser` say whether those start on this machine."""
    for area, groups in areas(whole=whole).items():
        if not sandbox or (area in _NEED_A_BROWSER and not browser):
            yield Gap(area, "every case", f"no {'browser' if sandbox else 'sandbox'} starts on this machine")
            continue
        for group in groups:
            yield from run_group(area, group, isolation)
