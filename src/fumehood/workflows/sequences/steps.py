"""What the owner writes: steps, and the functions in them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fumehood.errors import UsageError
from fumehood.policy.units import Duration
from fumehood.text import one_line


@dataclass(frozen=True)
class Context:
    """What each function of a step is called with."""

    box: Any  # a Sandbox for a plain function, an AsyncSandbox for a coroutine function
    key: str | None
    values: dict[str, Any]  # JSON, shared by all steps, and stored at each transition


Work = str | Callable[[Context], Any]  # a string is a shell command


@dataclass(frozen=True)
class Step:
    name: str
    action: Work
    check: Work  # of the resulting state: True or False
    _: KW_ONLY
    precondition: Work | None = None
    probe: Work | None = None  # asks the other side: "absent", "pending", "settled" or "rejected"
    key: str | None = None  # an idempotency key that the other side honours
    compensate: Step | None = None
    repeatable: bool = False  # it changes nothing but the sandbox's files, so a rollback undoes it
    needs: str | Iterable[str] = ()  # "METHOD URL" of the requests that the policy must not deny
    cost: float = 0
    attempts: int = 3
    patience: float | str = 60  # for the probe
    timeout: float | str = 600  # for each call of a function
    sandbox: bool = True  # False closes the sandbox first, so that its changes can be reviewed or applied

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= 200 or not self.name.isprintable():
            raise UsageError("a step's name is one line of up to 200 characters")
        object.__setattr__(self, "needs", (self.needs,) if isinstance(self.needs, str) else tuple(self.needs))
        try:
            for name in ("patience", "timeout"):
                object.__setattr__(self, name, Duration.parse(getattr(self, name)))
            self._check()
        except ValueError as error:
            raise UsageError(f"the step {one_line(self.name)}: {error}") from None

    def _check(self) -> None:
        optional = [each for each in (self.precondition, self.probe) if each is not None]
        for work in (self.action, self.check, *optional):
            if not (callable(work) or (isinstance(work, str) and work.strip() and self.sandbox)):
                raise ValueError(
                    f"{one_line(repr(work))} is neither a function nor a command for its sandbox"
                )
        if self.repeatable and self.probe:
            raise ValueError("one with a probe acts outside, so it is not repeatable; drop one")
        if not isinstance(self.compensate, Step | None) or (self.compensate and self.compensate.compensate):
            raise ValueError("compensate takes a Step, which has no compensation of its own")
        if self.key is not None and not (isinstance(self.key, str) and self.key and self.key.isprintable()):
            raise ValueError("its key is one line of text")
        if not (isinstance(self.attempts, int) and self.attempts > 0):
            raise ValueError("attempts is a number above 0")
        if not (isinstance(self.cost, int | float) and 0 <= self.cost < math.inf):
            raise ValueError("its cost is a number, 0 or more")


def with_compensations(steps: Iterable[Step]) -> list[Step]:
    return [each for step in steps for each in (step, step.compensate) if each]
