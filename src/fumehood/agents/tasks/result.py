"""What a task gives back."""

from typing import Literal

import msgspec

from fumehood.agents.outcome import EXIT_CODES, Status
from fumehood.agents.tasks.tally import Tally
from fumehood.review.report import Finding

# "restored": the patch, with the tests and their runner as they were. "whole": all of it. "base": none of it.
Trial = Literal["restored", "whole", "base"]


class Check(msgspec.Struct, kw_only=True):
    trial: Trial
    kind: Literal["setup", "services", "verify", "test"]
    command: str
    status: Status
    exit_code: int | None = None
    seconds: float = 0
    output: str = ""  # its end
    tally: Tally | None = None
    remark: str = ""


class TaskResult(msgspec.Struct, kw_only=True):
    status: Status = "failed"
    summary: str = ""
    run: str = ""
    files: list[str] = []
    patch: str = ""  # also of a task that has failed
    checks: list[Check] = []
    findings: list[Finding] = []  # changes to tests and their runner, and other doubts about the verdict
    denials: list[str] = []
    video: str = ""
    claim: str = ""  # the agent's last words, which decide nothing
    agent: str = ""
    model_calls: int = 0
    tokens: int = 0
    cost: float | None = None  # in dollars, where it is known
    held: bool = False  # by the review
    pull_request: str = ""
    report: str = ""  # Markdown

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]
