"""A report as Markdown. All that came from the run is code, so it cannot link, mention or pose as our words."""

import re
from collections.abc import Iterator

from fumehood.review.report import Check, Dependency, Finding, Report
from fumehood.text import count, harmless, one_line

_SECTIONS: dict[Check, tuple[str, str]] = {
    "dependency": ("Dependencies", "No change found."),
    "secret": ("Secrets", "None found."),
    "planted": ("Planted credentials", "Not seen in what the run sent or changed."),
    "host": ("Files that will run outside the sandbox", "None found."),
    "static": ("Static scan", "No scanner ran."),
    "tests": ("Tests", "Not run."),
    "private": ("Private data", ""),
}


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    text = one_line(text, 300) or " "
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{text}{pad}{ticks}"


def block(text: str, language: str = "text") -> str:
    text = harmless(text).strip("\n")
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _finding(each: Finding) -> str:
    detail = f": {code(each.detail)}" if each.detail else ""
    return f"{'**Flag** ' * each.holds}{code(each.place)}: {each.what}{detail}"


def _dependency(each: Dependency) -> str:
    parts = [f"{each.change} {code(f'{each.name} {each.version}'.strip())} in {code(each.file)}"]
    if each.was and each.was != each.version:
        parts.append(f"was {code(each.was)}")
    if each.change != "removed":
        origins = sorted({"/".join(source.split("/")[:3]) for source in each.sources})
        source = code(", ".join(origins)) if origins else "the default registry"
        more = f" and {len(each.hashes) - 1} more" * (len(each.hashes) > 1)
        parts.append(f"from {source} ({'approved' if each.approved else '**not approved**'})")
        parts.append(f"hash {code(each.hashes[0])}{more}" if each.hashes else "no hash")
    return "; ".join(parts)


def _listed(lines: list[str], most: int) -> str:
    more = [f"and {len(lines) - most:,} more, which `fumehood review --json` lists"] * (len(lines) > most)
    return "\n".join(f"- {line}" for line in lines[:most] + more)


def _section(report: Report, check: Check, most: int) -> Iterator[str]:
    found = sorted((each for each in report.findings if each.check == check), key=lambda each: not each.holds)
    if check == "static" and report.scanners:
        yield f"Scanned with {', '.join(map(code, report.scanners))}." + " Nothing new found." * (not found)
    if found:
        yield _listed([_finding(each) for each in found], most)
    if check == "dependency" and report.dependencies:
        yield "All changes:"
        yield _listed([_dependency(each) for each in report.dependencies], most)
    if check == "tests" and (tests := report.tests):
        outcome = f"failed with exit code {tests.exit_code}" if tests.exit_code else "passed"
        yield f"{code(tests.command)} {outcome} in a fresh sandbox, after {tests.seconds:.1f} s."
        if tests.output.strip("\n"):
            yield block(tests.output)


def _verdict(report: Report) -> str:
    if decision := report.decision:
        note = f": {code(decision.note)}" if decision.note else ""
        return f"**{decision.verdict}** by {code(decision.reviewer)} at {decision.at}{note}"
    void = f" (an earlier one is void: {report.void})" * bool(report.void)
    return f"none{void}; " + ("**held** until the owner accepts it" if report.held else "nothing is flagged")


def markdown(report: Report, most: int = 50) -> str:
    """With at most `most` lines in each list."""
    summary = [
        f"Diff: {count(report.files, 'file')}, {code(report.diff)}",
        f"Target: {code(report.target)}",
        f"Flags: {len(report.flags):,}",
        f"Decision: {_verdict(report)}",
    ]
    blocks = [f"# Review of run {report.run}", _listed(summary, len(summary))]
    for check, (heading, otherwise) in _SECTIONS.items():
        if body := list(_section(report, check, most)) or [otherwise] * bool(otherwise):
            blocks += [f"## {heading}", *body]
    gaps = [what + f": {code(names)}" * bool(names) for what, names in report.unchecked]
    return "\n\n".join([*blocks, "## Not checked", _listed(gaps, max(most, 20))]) + "\n"
