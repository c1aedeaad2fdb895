"""A task's report, fit for a pull request. All that came from the run is code, so it cannot pose as our words."""

from collections.abc import Iterator

from fumehood.agents.tasks.result import Check, TaskResult, Trial
from fumehood.review.markdown import block, code
from fumehood.review.secrets import redacted
from fumehood.text import count
from fumehood.workflows.toolkit.output import shortened

_MOST_LISTED, _MOST_OUTPUTS = 15, 3  # so that it fits GitHub's limit, with the review after it
_LONGEST_TEXT, _LONGEST_DIFF = 3000, 30_000
_TRIALS: dict[Trial, str] = {
    "restored": "With the patch, and the tests and their runner as they were:",
    "whole": "With the whole patch:",
    "base": "Without the patch, to compare:",
}


def _listed(lines: list[str], otherwise: str = "") -> str:
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
    return "\n".join(f"- {line}" for line in lines[:_MOST_LISTED] + more) or otherwise


def _line(check: Check) -> str:
    facts = [
        f"exit code {check.exit_code}" * bool(check.exit_code),
        str(check.tally or ""),
        f"{check.seconds:.1f} s",
    ]
    remark = f": {code(check.remark)}" * bool(check.remark)
    return f"**{check.status}** {check.kind} {code(check.command)} ({', '.join(filter(None, facts))}){remark}"


def _checks(result: TaskResult) -> Iterator[str]:
    yield "Each list ran in a fresh sandbox that the agent never used." if result.checks else "None ran."
    for trial, heading in _TRIALS.items():
        if lines := [_line(each) for each in result.checks if each.trial == trial]:
            yield from (heading, _listed(lines))
    failed = [each for each in result.checks if each.status != "passed" and each.trial != "base"]
    telling = failed or [each for each in result.checks if (each.trial, each.kind) == ("restored", "verify")]
    for check in [each for each in telling if each.output.strip()][:_MOST_OUTPUTS]:
        yield from (f"The end of {code(check.command)}:", block(check.output))


def _blocks(request: str, result: TaskResult, diff: str) -> Iterator[str]:
    yield from (f"# Task: {result.status}", block(result.summary))
    yield from ("## Request", block(shortened(request, _LONGEST_TEXT)))
    yield from ("## Checks", *_checks(result))
    yield "## Changes to tests, and other doubts"
    found = sorted(result.findings, key=lambda each: not each.holds)
    yield _listed(
        [f"{'**Flag** ' * each.holds}{code(each.place)}: {each.what}" for each in found], "None found."
    )
    yield from ("## Diff", _listed([code(path) for path in result.files], "No file changed."))
    if diff:
        yield block(shortened(diff, _LONGEST_DIFF), "diff")
    if result.video:
        yield from ("## Video", f"{code(f'runs/{result.run}/checks/video.webm')} in the state folder.")
    yield from ("## Denied actions", _listed([code(each) for each in result.denials], "None."))
    spent = [count(result.model_calls, "model call")] * bool(result.model_calls)
    spent += [count(result.tokens, "token")] * bool(result.tokens) + [f"${result.cost or 0:.2f}"] * bool(
        result.cost
    )
    yield from ("## The agent", ", ".join([code(result.agent or "none"), *spent]) + ".")
    if result.claim.strip():
        yield from (
            "Its own account, which nothing has checked:",
            block(shortened(result.claim, _LONGEST_TEXT)),
        )


def markdown(request: str, result: TaskResult, diff: str = "") -> str:
    """A pull request shows the `diff` itself."""
    return redacted("\n\n".join(_blocks(request, result, diff))) + "\n"
