"""What the owner is told about a run: what stayed out, what was refused, and what changed."""

from collections.abc import Iterator, Mapping

from fumehood.record.refusals import refusals_of
from fumehood.record.store import Run, Store
from fumehood.text import count, one_line, some

_MOST_REFUSALS = 10
_WITHHELD = {
    "ignored": "ignored by git",
    "credential": "may hold credentials",
    "tracked credential": "may hold credentials; git's history still shows them",
    "unreadable": "unreadable",
    "special": "not regular files",
    "foreign git": "not this project's own repository",
    "outer git": "its history covers more than this folder, so git inside has one commit",
}


def _by_reason(paths: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path, reason in sorted(paths.items()):
        groups.setdefault(reason, []).append(path)
    return groups


def withheld(paths: Mapping[str, str]) -> Iterator[str]:
    if groups := _by_reason(paths):
        parts = "; ".join(f"{some(names)} ({_WITHHELD[reason]})" for reason, names in groups.items())
        can_show = any("git" not in reason for reason in groups)
        yield (
            f"stayed out: {parts}" + ". To bring one in, name it in show = [...] under [workspace]" * can_show
        )


def beside_the_files(store: Store, run: Run, *, ignored: bool = True) -> Iterator[str]:
    """All that a run has changed and `apply` does not bring home."""
    for event in store.events(run, "changes") if run.changes != "discarded" else ():
        for reason, names in _by_reason(event["left"]).items():
            yield f"not among the changes: {some(names)} ({reason})"
        if event["behind"] and ignored:
            remedy = f"To bring one home: fumehood apply {run.id} --include PATH"
            yield f"ignored files changed, and stay behind: {some(event['behind'])}. {remedy}"
        if event["private"] and event["count"]:
            yield f"the changed files may hold private data from {some(event['private'])}"


def refusals(store: Store, run: Run) -> Iterator[str]:
    found = refusals_of(store, run)
    for refusal in found[:_MOST_REFUSALS]:
        more = f" and {refusal.count - 1:,} more like it" if refusal.count > 1 else ""
        remedy = f"\n  to allow it: {one_line(str(refusal.remedy), 700)}" if refusal.remedy else ""
        yield f"refused {one_line(refusal.action, 120)}{more}: {one_line(refusal.reason, 400)}{remedy}"
    if len(found) > _MOST_REFUSALS:
        yield f"{count(len(found) - _MOST_REFUSALS, 'more refusal')}; see `fumehood runs events {run.id}`"


def troubles(store: Store, run: Run) -> Iterator[str]:
    """Each limit that was hit and each allowed host that could not be reached, once."""
    events = (event for event in store.events(run, containing='"reason":"') if event["type"] != "decision")
    reasons = dict.fromkeys(one_line(event["reason"], 600) for event in events if "reason" in event)
    yield from list(reasons)[:_MOST_REFUSALS]


def changes(store: Store, run: Run) -> Iterator[str]:
    yield from beside_the_files(store, run)
    files, name = count(run.changed_files, "file"), run.id
    for event in store.events(run, "changes") if run.changes == "pending" else ():
        for kept in event["commits"]:
            place = f" in {one_line(kept['folder'])}" * bool(kept["folder"])
            yield f"commits were made on {some(kept['branches'])}{place}; fumehood apply {name} brings them as a branch"
    if not run.changed_files:
        return
    if run.changes == "pending":
        yield f"{files} changed in the copy. Next: fumehood diff {name}, then apply {name} or discard {name}"
    elif run.changes != "none":
        yield f"{files} changed ({run.changes}); see `fumehood diff {name}`"


def after(store: Store, run: Run) -> Iterator[str]:
    for part in (refusals, troubles, changes):
        yield from part(store, run)
