"""The quick checks, the record of reviews and decisions, and the hold that follows from them."""

import hashlib
import time
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from fumehood.errors import HeldError, RecordError
from fumehood.policy.reviewing import ReviewRules
from fumehood.record.home import write_whole
from fumehood.record.log import Log
from fumehood.review.dependencies import check_dependencies
from fumehood.review.diff import CommitReader, Diff, as_flags
from fumehood.review.hostfiles import host_files, only_in_commits
from fumehood.review.leaks import check_leaks
from fumehood.review.report import Decision, Finding, Report, SlowResults
from fumehood.review.secrets import redacted
from fumehood.text import count, one_line, some
from fumehood.workspace.changes import Change
from fumehood.workspace.kept import Kept

_MOST_TOLD = 10


class _Stored(msgspec.Struct):
    report: Report
    slow: SlowResults | None
    format: int = 1


def _key(flag: Finding) -> str:
    return hashlib.sha256(msgspec.json.encode(flag)).hexdigest()[:16]


def _clean(findings: list[Finding], *, may_quote: bool) -> list[Finding]:
    return [
        replace(each, place=redacted(each.place), detail=redacted(each.detail) * may_quote)
        for each in dict.fromkeys(findings)
    ]


def _clean_gaps(gaps: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(what, redacted(names)) for what, names in gaps]


def _redact(report: Report, *, may_quote: bool) -> None:
    if report.dependencies and not may_quote:
        report.dependencies = []
        report.unchecked.append(("The list of dependencies is left out, since it could hold a secret", ""))
    report.target = redacted(report.target)
    report.findings = _clean(report.findings, may_quote=may_quote)
    report.unchecked = _clean_gaps(report.unchecked)
    report.dependencies = [
        replace(
            each,
            **{field: redacted(getattr(each, field)) for field in ("file", "name", "version", "was")},
            sources=tuple(map(redacted, each.sources)),
        )
        for each in report.dependencies
    ]


class Gate:
    """Between one diff and one target: the project, unless a repository's address is given."""

    def __init__(self, diff: Diff, rules: ReviewRules, target: str | None = None) -> None:
        self.diff = diff
        self._rules = rules
        self._target = target or diff.project
        self._may_quote = not diff.kept.changes().unmasked
        self.slow = self._kept_results()

    def _kept_results(self) -> SlowResults | None:
        diff = self.diff
        if not (same := [event for event in diff.events("review") if event["files"] == diff.files_digest]):
            return None
        path = diff.folder / f"review-{same[-1]['report']}.json"
        data = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(data).hexdigest() != same[-1]["report"]:
            raise RecordError(f"a review of run {diff.kept.run.id} was edited or removed")
        return msgspec.json.decode(data, type=_Stored).slow

    def keep(self, results: SlowResults) -> None:
        findings = _clean(results.findings, may_quote=self._may_quote)
        self.slow = replace(results, findings=findings, unchecked=_clean_gaps(results.unchecked))

    def report(self) -> Report:
        """Runs the quick checks, and adds what is known from a full review of the same diff."""
        diff = self.diff
        report = Report(run=diff.kept.run.id, diff=diff.digest, target=self._target, files=len(diff.files))
        check_leaks(diff, report)
        check_dependencies(diff, self._rules, report)
        report.findings += host_files(diff, self._rules)
        if diff.additions:
            report.findings += only_in_commits(diff)
            report.unchecked.append(("The commits' own versions of files, other than for credentials", ""))
        if sources := diff.private:
            leaves = self._target != diff.project
            report.findings.append(
                Finding("private", some(sources), "the diff may hold its data", holds=leaves)
            )
        report.findings += msgspec.convert(diff.task.get("findings", []), list[Finding])
        if slow := self.slow:
            report.findings += slow.findings
            report.unchecked += slow.unchecked
            report.scanners, report.tests = slow.scanners, slow.tests
        else:
            report.unchecked.append(("The static scan and the tests, which `fumehood review` runs", ""))
        report.unchecked.append(("Whether the code does what was asked, and only that: read the diff", ""))
        _redact(report, may_quote=self._may_quote)
        self._add_decision(report)
        return report

    def _add_decision(self, report: Report) -> None:
        """The last one on this diff. A no holds for every target; a yes for its own, and no later flag."""
        made = [msgspec.convert(event, Decision) for event in self.diff.events("review.decision")]
        alike = {
            each["diff"] for each in self.diff.events("review") if each["files"] == self.diff.files_digest
        }
        same = [
            each
            for each in made
            if (
                each.diff == report.diff
                if each.target == report.target
                else each.verdict == "rejected" and each.diff in alike
            )
        ]
        if same and (same[-1].verdict == "rejected" or set(same[-1].flags) >= set(map(_key, report.flags))):
            report.decision = same[-1]
        elif made:
            report.void = "more was flagged since" if same else "it was about another diff or target"

    def record(self, report: Report) -> None:
        data = msgspec.json.encode(_Stored(report, self.slow))
        digest = hashlib.sha256(data).hexdigest()
        self.diff.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.diff.folder / f"review-{digest}.json", data)
        log = Log(self.diff.kept.store, self.diff.kept.run)
        log.add(
            "review",
            diff=report.diff,
            files=self.diff.files_digest,
            target=report.target,
            report=digest,
            flags=len(report.flags),
            dependencies=len(report.dependencies),
            scanners=report.scanners,
            tests=report.tests and report.tests.exit_code,
        )
        log.commit(artifact_bytes=len(data))

    def decide(self, verdict: Literal["accepted", "rejected"], reviewer: str, note: str) -> Report:
        report, now = self.report(), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        flags = sorted(map(_key, report.flags))
        report.void = ""
        report.decision = Decision(
            verdict, one_line(reviewer), report.target, report.diff, flags, one_line(note, 2000), now
        )
        self.record(report)
        log = Log(self.diff.kept.store, self.diff.kept.run)
        log.add("review.decision", **msgspec.structs.asdict(report.decision))
        log.commit()
        return report

    def require(self, same_options: str = "") -> Report:
        """Raises unless nothing is flagged or the owner has accepted it. `same_options` go in the remedy."""
        report = self.report()
        if not report.held:
            return report
        self.record(report)
        flags, run = report.flags, report.run
        if report.decision:
            cause = f"{report.decision.reviewer} rejected the changes of run {run}"
        else:
            cause = f"the changes of run {run} are held, for {count(len(flags), 'flag')}"
            cause += f" (the earlier decision is void: {report.void})" * bool(report.void)
        lines = [*map(str, flags[:_MOST_TOLD]), *["and more"] * (len(flags) > _MOST_TOLD)]
        command = f"fumehood review {run} {same_options}".strip()
        raise HeldError(
            cause
            + "".join(f"\n  - {line}" for line in lines)
            + f"\nNothing was changed. See `{command}`; then add --accept to it, or correct the changes"
            f" with `fumehood exec --resume {run}`"
        )


def check_before_apply(
    kept: Kept, chosen: list[Change], options: Mapping[str, Any], read_commits: CommitReader
) -> None:
    """`options` are those of `apply`."""
    commits = options.get("commits", True)
    if chosen or (commits and kept.waiting_commits()):
        diff = Diff(kept, chosen, read_commits if commits else None)
        same = as_flags(options.get("include", ()), options.get("skip", ()), commits)
        Gate(diff, diff.owners_rules()).require(same)
