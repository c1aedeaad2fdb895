"""How a run of a saved tool ended."""

from typing import Any, Literal

import msgspec

Status = Literal["done", "failed", "timeout", "stopped", "interrupted", "unclaimed"]


class SentWrite(msgspec.Struct, frozen=True):
    action: str
    status: int | None  # None if nobody knows whether it took effect

    def __str__(self) -> str:
        return f"{self.action} ({'outcome unknown' if self.status is None else f'answered {self.status}'})"


class ToolResult(msgspec.Struct, frozen=True, kw_only=True):
    """A tool that fails is a result. All its text is masked."""

    id: str
    tool: str  # NAME@VERSION
    status: Status
    value: Any = None
    error: str = ""
    logs: list[str] = []
    writes: list[SentWrite] = []
    runner: str = ""  # "sandbox" or "page"
    attempts: int = 0
    seconds: float = 0

    @property
    def ok(self) -> bool:
        return self.status == "done"
