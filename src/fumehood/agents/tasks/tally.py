"""How many tests a runner says it has run. An exit code of 0 alone is also what an early exit gives."""

import re
from collections.abc import Iterator

import msgspec

from fumehood.workflows.toolkit.output import uncoloured

_N = r"\d{1,9}"
_OUTCOME = "(x?passed|x?failed|skipped|deselected|warnings?|errors?)"
_SKIPPED = r"\bN (?:skipped|xfailed|ignored|pending|todo)"
_LONGEST_LINE = 400
_SUMMARY = re.compile(
    "|".join(
        (
            rf"=* ?{_N} {_OUTCOME}(, {_N} [a-z ]+)* in [\d.]+s.*",  # pytest
            rf" *Tests:? +{_N} [a-z]+.*",  # Jest, Vitest
            r"test result: .*",  # Cargo
            rf" +{_N} (passing|failing|pending)( \(\w+\))?",  # Mocha
        )
    )
)


class Tally(msgspec.Struct, frozen=True):
    passed: int
    failed: int
    errors: int = 0  # these may be whole files, or the second outcome of one test
    skipped: int = 0  # or expected to fail

    @property
    def ran(self) -> int:
        return self.passed + self.failed

    def __str__(self) -> str:
        return f"{self.passed:,} of {self.ran:,} tests passed" + f"; errors: {self.errors:,}" * bool(
            self.errors
        )


def _number(pattern: str, line: str) -> int:
    return sum(int(each) for each in re.findall(pattern.replace("N", f"({_N})"), line))


def _parts(lines: list[str]) -> Iterator[tuple[int, int, int, int]]:
    ran = None
    for line in lines:
        if _SUMMARY.fullmatch(line):
            words = (r"\bN pass(?:ed|ing)", r"\bN fail(?:ed|ing)", r"\bN errors?", _SKIPPED)
            passed, failed, errors, skipped = (_number(each, line) for each in words)
            yield passed, failed, errors, skipped
        elif line.startswith("SUBFAILED"):  # pytest counts each among its failures
            yield 0, -1, 0, 0
        elif re.fullmatch(rf"[#\u2139] (pass|fail|skipped|todo) {_N}", line):  # node --test, and TAP
            yield _number("pass N", line), _number("fail N", line), 0, _number("(?:skipped|todo) N", line)
        elif found := re.fullmatch(rf"Ran ({_N}) tests? in [\d.]+s", line):  # unittest
            ran = int(found[1])
        elif ran is not None and re.fullmatch(r"(OK|FAILED|NO TESTS RAN)( \(.*\))?", line):
            skipped = _number("(?:skipped|expected failures)=N", line)
            ran = max(0, ran - skipped)
            failed = min(ran, _number("(?:(?<!expected )failures|errors)=N", line))
            yield ran - failed, failed, 0, skipped
            ran = None


def tally_of(output: str) -> Tally | None:
    """None if no known runner has summed up. Several runs in one command are added."""
    lines = [line.rstrip() for line in uncoloured(output).split("\n") if len(line) <= _LONGEST_LINE]
    if not (parts := list(_parts(lines))):
        return None
    return Tally(*(max(0, sum(column)) for column in zip(*parts, strict=True)))


def shortfall(before: Tally | None, after: Tally | None) -> str:
    """Why a run that ended with exit code 0 has not passed, if it has not."""
    if after is None:
        return "the test runner ended without its summary, which it gives without the patch" * bool(before)
    if after.failed or after.errors:
        return f"the exit code is 0, but only {after}"
    if before and after.passed < before.ran:
        return f"{after.passed:,} tests passed, but {before.ran:,} run without the patch"
    return "the exit code is 0, but no test has passed" * (not after.passed)
