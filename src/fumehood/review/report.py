"""What a review found, as it is stored."""

from typing import Literal

import msgspec

from fumehood.text import one_line

Check = Literal["secret", "planted", "dependency", "host", "static", "tests", "private"]


class Finding(msgspec.Struct, frozen=True):
    check: Check
    place: str  # a path with its line, a commit or a host; it comes from the run
    what: str  # our own words
    detail: str = ""  # from the run, or from a tool that read its files
    holds: bool = True

    def __str__(self) -> str:
        return f"{one_line(self.place)}: {self.what}" + f": {one_line(self.detail)}" * bool(self.detail)


class Dependency(msgspec.Struct, frozen=True):
    file: str
    ecosystem: str
    name: str
    change: Literal["added", "changed", "removed"]
    version: str
    was: str
    hashes: tuple[str, ...]
    sources: tuple[str, ...]  # none: the installer's default registry
    approved: bool


class Tested(msgspec.Struct, frozen=True):
    command: str
    exit_code: int
    seconds: float
    output: str  # its end


class SlowResults(msgspec.Struct):
    """What took a sandbox to learn. It counts for as long as the diff is the same."""

    findings: list[Finding] = []
    scanners: list[str] = []
    tests: Tested | None = None
    unchecked: list[tuple[str, str]] = []


class Decision(msgspec.Struct, frozen=True):
    verdict: Literal["accepted", "rejected"]
    reviewer: str
    target: str  # the project's folder, or a repository's address
    diff: str
    flags: list[str]  # a hash of each flag that the reviewer had before them
    note: str
    at: str


class Report(msgspec.Struct, kw_only=True):
    run: str
    diff: str  # the hash of exactly what was reviewed
    target: str
    files: int
    findings: list[Finding] = []
    dependencies: list[Dependency] = []
    scanners: list[str] = []  # each that ran, with its version
    tests: Tested | None = None
    unchecked: list[tuple[str, str]] = []  # our words, and the names from the run that they are about
    decision: Decision | None = None
    void: str = ""  # why an earlier decision does not count

    @property
    def flags(self) -> list[Finding]:
        """The findings that hold the change until it is accepted."""
        return [each for each in self.findings if each.holds]

    @property
    def held(self) -> bool:
        return self.decision.verdict == "rejected" if self.decision else bool(self.flags)

    @property
    def markdown(self) -> str:
        from fumehood.review.markdown import markdown

        return markdown(self)
