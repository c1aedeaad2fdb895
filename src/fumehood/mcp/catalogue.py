"""Which tools the owner's server offers."""

from collections.abc import Sequence

from fumehood.errors import UsageError
from fumehood.text import one_line
from fumehood.workflows.tools import BROWSER, COMMANDS, FILES, LOOKUP, SAVED, STANDARD, Tool


def offered(chosen: Sequence[str], errands: Sequence[Tool]) -> list[Tool]:
    """`chosen` names tools and groups, with commas or apart. None means all."""
    every = (*STANDARD, *errands)
    groups = {"commands": COMMANDS, "files": FILES, "lookup": LOOKUP, "browser": BROWSER, "saved": SAVED}
    known = groups | {"errands": errands} | {each.name: (each,) for each in every}
    names = [name.strip() for entry in chosen for name in entry.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise UsageError(
            f"there is no tool or group {one_line(unknown[0])!r}; choose from {', '.join(known)}"
        )
    return [each for each in every if not names or any(each in known[name] for name in names)]
