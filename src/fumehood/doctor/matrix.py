"""The confinement matrix: permitted and forbidden operations side by side, in real sandboxes."""

from collections.abc import Iterator

import msgspec

from fumehood.doctor import authority, browsing, limits, traffic, wall
from fumehood.doctor.lab import open_lab
from fumehood.errors import FumehoodError

_AREAS = (
    wall.files,
    wall.environment,
    wall.processes,
    traffic.network,
    authority.secrets,
    authority.private_data,
    authority.approvals,
    authority.controls,
    browsing.browser,
    limits.limits,
    wall.neighbours,
    wall.teardown,
)


class Row(msgspec.Struct, frozen=True):
    area: str
    permitted: str
    worked: bool
    forbidden: str
    stopped: bool
    note: str


def run(*, browser: bool, isolation: str = "process") -> Iterator[Row]:
    for trials in _AREAS:
        if trials is browsing.browser and not browser:
            continue
        area = trials.__name__.replace("_", " ")
        try:
            with open_lab(isolation) as lab:
                for trial in trials(lab):
                    yield Row(area, *trial)
        except FumehoodError as error:
            yield Row(area, "finish these trials", False, "the rest were not tried", False, str(error))
