"""What a run gives back. All its text is masked."""

from typing import Any, Literal

import msgspec

Status = Literal["passed", "failed", "error", "timeout"]
Judge = Literal["check", "model", "cache"]  # "cache": a model's earlier verdict, on a page that still fits it
EXIT_CODES: dict[Status, int] = {"passed": 0, "failed": 1, "error": 2, "timeout": 3}


class Failed(Exception):
    """A step did not hold, though everything worked."""


class Denied(Failed):
    """By the policy."""


class Verdict(Failed):
    """By the model's word."""


class Step(msgspec.Struct, kw_only=True):
    step: int
    status: Literal["running", "passed", "failed"]  # "running" is one action within a test's step
    action: str
    remark: str
    text: str = ""  # as the test has it
    by: Judge = "check"
    asserts: bool = False
    test: str = ""


class RunResult(msgspec.Struct, kw_only=True):
    status: Status
    summary: str
    title: str = ""
    test: str = ""  # the file, for a Markdown test
    run: str = ""  # the id; empty if no sandbox started
    steps: list[Step] = []
    not_run: list[str] = []  # the steps after the one that failed
    values: dict[str, str] = {}
    output: Any = None  # where an output schema was given
    denials: list[str] = []
    verdict_by: Judge = "check"
    duration_ms: int = 0
    provider: str = "local"
    cache: Literal["hit", "miss", "off"] = "off"
    model: str = ""  # empty if none was needed
    model_calls: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float | None = 0  # in dollars; None where the model's price is unknown

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]


class SuiteResult(msgspec.Struct):
    results: list[RunResult]
    duration_ms: int

    @property
    def status(self) -> Status:
        """A failure comes first, so that a job which retries errors does not retry it away."""
        found = {each.status for each in self.results}
        return next((each for each in EXIT_CODES if each != "passed" and each in found), "passed")

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    @property
    def summary(self) -> str:
        statuses = [each.status for each in self.results]
        counts = [f"{statuses.count(each)} {each}" for each in EXIT_CODES if each in statuses]
        return ", ".join(counts) or "no test in this shard"
