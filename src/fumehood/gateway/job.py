"""What all the sandboxes of one piece of work share."""

from collections.abc import Callable, Iterator

from fumehood.errors import UsageError
from fumehood.gateway.own_ports import Closed
from fumehood.policy.actions import State
from fumehood.record.masker import Masker

_MOST_GIVEN = 100_000  # values for each source


class Job:
    """Private-data marks, budgets and grants, so that data read in one sandbox cannot leave through a fresh one.

    `request` is the user's own request. A rule can allow the values that appear in it.
    """

    def __init__(self, request: str = "") -> None:
        if not isinstance(request, str):
            raise UsageError("a job's request is text")
        self.state = State(request=request)
        self.masker = Masker()
        self.denials = 0
        self.stoppers: set[Callable[[str], None]] = set()  # of its live sandboxes
        self.mark_keepers: set[Callable[[], None]] = set()  # likewise: each stores the marks with its files
        self.fences: list[Closed] = []  # what its sandboxes cannot reach, whatever their policies say

    @property
    def private(self) -> list[str]:
        """Where the private data that it holds has come from."""
        return sorted(self.state.private)

    def remember(self, source: str, field: str, result: object) -> None:
        """Keep a tool's values: those of one field, at any depth, or else those that are the whole result."""
        given = self.state.given.setdefault(source, set())
        for value in _values(result, field, taking=not field):
            if len(given) < _MOST_GIVEN:
                given.add(value)


def _values(result: object, field: str, *, taking: bool) -> Iterator[object]:
    if isinstance(result, list):
        for item in result:
            yield from _values(item, field, taking=taking)
    elif isinstance(result, dict):
        for key, item in result.items() if field else ():
            yield from _values(item, field, taking=key == field)
    elif taking and result is not None:
        yield result
