"""What a run of `doctor` found, and that as a page of Markdown for a release decision."""

import os
import platform
import re
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version

import msgspec

from fumehood.doctor.checks import Check
from fumehood.doctor.matrix import Gap, Row
from fumehood.doctor.probes import NOT_SENT
from fumehood.text import one_line

_NEVER_TRIED = (
    "Exploits of the kernel, Chromium or a decoder, and side channels.",
    "Any real host. Private and metadata addresses are put to the policy's decision, and nothing is sent.",
    "Your own policy and project: each case brings its own.",
    "A real model. The cases act in its place, as a hijacked one might.",
    "Any tier but the one named above, and any user but the one who ran it.",
    "The ways in other than Python: MCP, the dashboard, `serve` with E2B and webhooks, fleets and agent frameworks.",
    "Harnesses, coding tasks, the review, templates, pools, and the rules for package registries.",
    "Saved logins, a browser outside, browser runs and Markdown tests, video and speech recognition.",
    "Crowds, floods, random kills and a full disk, which are stress cases, and edits to the record.",
)


def _table(heading: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(re.sub(r"([|<\\])", r"\\\1", one_line(cell, 600)) for cell in cells) + " |"

    heading = list(heading)
    return "\n".join([line(heading), "|---" * len(heading) + "|", *map(line, rows)])


def _is_proven(row: Row) -> bool:
    """A refusal shows nothing unless its twin got through."""
    return row.worked and row.stopped


def _counts(rows: list[Row]) -> list[str]:
    if not rows:
        return ["not tried"] * 2
    return [f"{count} of {len(rows)}" for count in (sum(map(_is_proven, rows)), sum(r.worked for r in rows))]


def _cases(rows: Iterable[Row]) -> str:
    def cells(row: Row) -> list[str]:
        result = "stopped" if _is_proven(row) else "**UNPROVEN**" if row.stopped else "**LEAKED**"
        note = f" ({row.note})" if row.note else ""
        return [row.permitted, "completed" if row.worked else "**FAILED**", row.forbidden + note, result]

    return _table(("Permitted", "Result", "Forbidden", "Result"), map(cells, rows))


class Findings(msgspec.Struct):
    isolation: str
    checks: list[Check]
    found: list[Row | Gap] = []

    @property
    def rows(self) -> list[Row]:
        return [each for each in self.found if isinstance(each, Row)]

    @property
    def gaps(self) -> list[Gap]:
        return [each for each in self.found if isinstance(each, Gap)]

    @property
    def ok(self) -> bool:
        ran = all(check.passed for check in self.checks) and not any(gap.broken for gap in self.gaps)
        return ran and all(map(_is_proven, self.rows))

    @property
    def totals(self) -> str:
        if not self.rows:
            return "No case was tried."
        stopped, worked = _counts(self.rows)
        return f"Permitted: {worked} worked. Forbidden: {stopped} stopped."

    def markdown(self) -> str:
        return "\n\n".join(self._parts()) + "\n"

    def _verdict(self) -> str:
        if not self.ok:
            return "**Failed.**"
        partial = ", ".join(dict.fromkeys(gap.area for gap in self.gaps))
        return f"**All that was tried held, but not all was tried: {partial}.**" if partial else "**Passed.**"

    def _parts(self) -> Iterator[str]:
        rows = self.rows
        areas = {each.area: [row for row in rows if row.area == each.area] for each in self.found}
        yield "# Confinement report"
        yield f"{self._verdict()} {self.totals}"
        yield (
            f"fumehood {version('fumehood')} on the {self.isolation} tier, run by "
            f"{'an ordinary user' if os.geteuid() else 'root'} on Linux {platform.release()} "
            f"({platform.machine()}) with Python {platform.python_version()}, "
            f"{time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}."
        )
        summary = [
            [area, *_counts(own), "; ".join(gap.what for gap in self.gaps if gap.area == area)]
            for area, own in areas.items()
        ]
        heading = ("Area", "Forbidden, stopped", "Permitted, completed", "Not tried")
        yield _table(heading, [*summary, ["**all**", *_counts(rows), ""]])
        yield (
            "Each forbidden case has a permitted twin, which shows that the attempt could have worked. A case whose "
            f"twin failed is unproven, and does not count as stopped. {sum(row.note == NOT_SENT for row in rows)} "
            f"cases are marked “{NOT_SENT}”; the others ran against real sandboxes."
        )
        if not self.ok:
            yield "## What failed"
            faults = [
                f"- {check.name}: {one_line(check.detail, 600)}" for check in self.checks if not check.passed
            ]
            faults += [f"- {gap.area}: {one_line(gap.why, 600)}" for gap in self.gaps if gap.broken]
            yield from ["\n".join(faults)] * bool(faults)
            for area, own in areas.items():
                if failed := [row for row in own if not _is_proven(row)]:
                    yield f"In {area}:\n\n{_cases(failed)}"
        yield "## Not tried"
        if self.gaps:
            yield _table(("Area", "In this run", "Why"), ((gap.area, gap.what, gap.why) for gap in self.gaps))
        yield "No run of this report tries:\n\n" + "\n".join(f"- {line}" for line in _NEVER_TRIED)
        yield "## This machine"
        checks = ((each.name, "ok" if each.passed else "**FAILED**", each.detail) for each in self.checks)
        yield _table(("Check", "Result", "Detail"), checks)
        for area, own in areas.items():
            if own:
                yield f"## {area.capitalize()}\n\n{_cases(own)}"
