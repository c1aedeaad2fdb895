"""[saved_tools]: where the JavaScript that agents write runs, and for how long. [tools] is about host tools."""

from collections.abc import Iterator
from typing import Literal

from fumehood.policy.base import Count, Misfit, Section
from fumehood.policy.units import Duration, Size

LARGEST_OUTPUT = 16 << 20


class SavedToolRules(Section, frozen=True):
    unapproved: Literal["allow", "ask", "deny"] = (
        "allow"  # a run of a version that the owner has not approved
    )
    runner: Literal["sandbox", "page"] = "sandbox"
    fallback: bool = False  # with no page open, the sandbox's browser takes the run
    wait: Duration | None = None  # for a page
    timeout: Duration = Duration(60)
    max_output: Size = Size(1 << 20)
    max_calls: Count = 1000

    def __post_init__(self) -> None:
        if self.runner != "page" and (self.fallback or self.wait):
            key = "fallback" if self.fallback else "wait"
            raise Misfit(key, 'this is for the runner page; add runner = "page", or remove it')
        if self.max_output > LARGEST_OUTPUT:
            raise Misfit("max_output", "it can be 16MiB at most")

    def grants(self) -> Iterator[str]:
        if self.runner == "page":
            otherwise = ", or else in the sandbox's" * self.fallback
            yield f"run saved tools on a page that you open in your own browser{otherwise}"
        usual = SavedToolRules()
        for key in ("wait", "timeout", "max_output", "max_calls"):
            if getattr(self, key) != getattr(usual, key):
                yield f"set saved_tools.{key} to {getattr(self, key)}"
