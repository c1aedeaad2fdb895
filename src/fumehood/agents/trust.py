"""What the owner has let a project's tests and variable files name."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from fumehood.errors import PolicyError
from fumehood.record.store import Store
from fumehood.text import one_line

_FORMAT = 1
# True trusts for one run. A function is shown the path and the claims, and its yes is kept.
Trust = bool | Callable[[str, list[str]], bool]


def _key(path: Path) -> str:
    """The file's own name is not resolved: a link to a trusted test elsewhere is not trusted."""
    place = path if path.is_dir() else path.parent
    return os.path.join(os.path.realpath(place), "" if path.is_dir() else path.name) + "#origins"


def trusted(path: Path) -> set[str]:
    kept = json.loads(Store().trusted_digest(_key(path)) or "{}")
    return set(kept["claims"]) if kept.get("format") == _FORMAT else set()


def remember(path: Path, claims: Sequence[str]) -> None:
    Store().trust(_key(path), json.dumps({"format": _FORMAT, "claims": sorted(set(claims))}))


def require(path: Path, claims: list[str], trust: Trust) -> None:
    """`path` is the test, or for an objective the project."""
    known, name = trusted(path), one_line(os.path.relpath(path))
    new = [claim for claim in claims if claim not in known]
    if not new or trust is True:
        return None
    if callable(trust) and trust(name, new):
        return remember(path, [*known, *new])
    lines = "".join(f"\n  - {one_line(claim, len(claim))}" for claim in new)
    raise PolicyError(
        f"{'the project' if path.is_dir() else name} names places that are not trusted yet. It would:{lines}\n"
        f"If you accept that, run `fumehood trust {name}`, or add --trust for one run."
    )
