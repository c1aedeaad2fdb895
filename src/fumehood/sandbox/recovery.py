"""After a breach: stop, keep the evidence, revoke, discard, and start clean."""

import contextlib
import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood.errors import FumehoodError, RecordError, SandboxError
from fumehood.record.home import building
from fumehood.record.log import Log
from fumehood.sandbox.changes import kept_of
from fumehood.sandbox.session import Session
from fumehood.threads import offload
from fumehood.workspace.kept import UNREVIEWED, Kept

if TYPE_CHECKING:
    from fumehood.sandbox.asynchronous import AsyncSandbox
    from fumehood.sandbox.options import Options

_STOPPED = "the run was stopped after a breach"
# Each of these could bring back what the breached run has written, or a login that it has used.
_LEFT_OUT = {
    "resume": "the run that it had resumed",
    "named_workspace": "the named workspace",
    "profile": "the login",
}


@dataclass(frozen=True)
class Recovery[B]:
    box: B  # the replacement, which has started; it is yours to close
    evidence: Path
    revoked: list[str]
    reissued: list[str]  # the secrets for which the replacement has got a new value
    to_do: list[str]  # what is left for a person

    def around[C](self, box: C) -> Recovery[C]:
        return Recovery(box, self.evidence, self.revoked, self.reissued, self.to_do)


def _seal(kept: Kept) -> Path:
    """Outside the record's retention. What the sandbox wrote is moved there, and never opened."""
    store, run = kept.store, kept.run
    target, source = store.home / "evidence" / run.tenant / run.id, store.artifacts(run.id)
    if not target.exists():
        with building(target) as folder:
            with (folder / "events.jsonl").open("wb") as file:
                file.writelines(line + b"\n" for line in store.lines(run))
            with (folder / "changes.patch").open("wb") as file:
                file.writelines(kept.patch() if run.changes != "discarded" else ())
            if source.exists():
                unreviewed = shutil.ignore_patterns(*UNREVIEWED)
                shutil.copytree(source, folder, symlinks=True, dirs_exist_ok=True, ignore=unreviewed)
    for name in UNREVIEWED if run.changes != "applied" else ():
        if (source / name).exists():
            (source / name).rename(target / name)
    kept.discard()
    return target


def _record(kept: Kept, **fields: object) -> None:
    log = Log(kept.store, kept.run)
    log.add("recovery", **fields)
    log.commit()


async def _contain(box: AsyncSandbox) -> list[Session]:
    """Its job's other sandboxes have shared its data and its grants, so they stop too. Returns those."""
    stoppers = list(box.job.stoppers)
    for stop in stoppers:
        stop(_STOPPED)
    owners = (getattr(stop, "__self__", None) for stop in stoppers)
    others = [each for each in owners if isinstance(each, Session) and each is not box._session]
    for session in (box._session, *others):  # or a late revocation could strike the replacement's secret
        await session.close()
    box.job.state.grants.clear()
    box.job.denials = 0
    return others


async def _replace(box: AsyncSandbox, changed: Options) -> AsyncSandbox:
    session, (policy, backend, given) = box._session, box._given
    flags: dict[str, Any] = {name: value for name, value in given.items() if name not in _LEFT_OUT}
    flags |= {"job": box.job, "tenant": session.tenant, "template": session.start.template, **changed}
    if session.workspace.is_direct:
        raise SandboxError("in direct mode its writes are in the project itself; restore that first")
    new = type(box)(policy, session.workspace.project, backend=backend, **flags)
    new._session.home_loop = session.home_loop
    await new.start()
    return new


async def recover(box: AsyncSandbox, changed: Options) -> Recovery[AsyncSandbox]:
    others, session = await _contain(box), box._session
    outcomes = session.revoked or await offload(session.boundary.secrets.revoke)
    kept = await offload(kept_of, session)
    evidence = await offload(_seal, kept)
    for other in others:
        with contextlib.suppress(RecordError):  # retention has removed it, with its changes
            await offload(_seal, await offload(kept_of, other))

    async def replace() -> tuple[AsyncSandbox, list[str], Options]:
        new = await _replace(box, changed)
        reissued = new._session.boundary.secrets.newer_than(session.boundary.secrets)
        new._session.recorder.commit("recovery.start", replaces=box.id, reissued=reissued)
        return new, reissued, new._given[2]

    return await start_clean(box, box._given[2], kept, evidence, outcomes, replace)


async def start_clean(
    box: AsyncSandbox,
    given: Options,
    kept: Kept,
    evidence: Path,
    outcomes: Mapping[str, str | None],
    replace: Callable[[], Awaitable[tuple[AsyncSandbox, list[str], Options]]],
) -> Recovery[AsyncSandbox]:
    """`replace` gives the new sandbox, the secrets for which it has a new value, and its options."""
    revoked = [name for name, problem in outcomes.items() if not problem]
    to_do = [
        f"revoke {name}: {outcomes.get(name) or 'it has no revoke command'}"
        for name in box.policy.secrets
        if name not in revoked
    ]
    await offload(_record, kept, evidence=str(evidence), revoked=revoked)
    try:
        new, reissued, flags = await replace()
    except FumehoodError as error:
        raise SandboxError(
            f"run {box.id} is stopped and its evidence is in {evidence}, but no replacement started: {error}"
            + "".join(f"\n  - {line}" for line in to_do)
        ) from None
    to_do += [
        f"reissue {name}: its source gives the old value"
        for name in new.policy.secrets
        if name not in reissued
    ]
    to_do += [
        f"check {what}, {value}, which the replacement does not have"
        for name, what in _LEFT_OUT.items()
        if (value := given.get(name))
    ]
    if snapshot := flags.get("snapshot"):
        name = getattr(snapshot, "id", snapshot)
        to_do.append(
            f"check that the snapshot {name}, which the replacement starts from, is older than the breach"
        )
    return Recovery(new, evidence, revoked, reissued, to_do)
