"""A client's project. Its archive is opened inside the sandbox, so nothing in it can name the server's files."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import msgspec

from fumehood.errors import WorkspaceError
from fumehood.policy.packages import Locked
from fumehood.policy.sections import CommandLimits
from fumehood.policy.units import Size
from fumehood.record.store import UNFETCHED
from fumehood.sandbox import options
from fumehood.sandbox.binding import needs_locks
from fumehood.sandbox.changes import GuestTree
from fumehood.sandbox.remote.delta import Baseline
from fumehood.sandbox.remote.problems import NotFoundError
from fumehood.sandbox.session import Session
from fumehood.server.api import Api, Ask
from fumehood.server.registry import Hosted
from fumehood.server.runs import hosted_run, own_run
from fumehood.server.service import Service
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.wire import frames
from fumehood.workspace.trees import HostTree, Tree

_UNPACK = '[ -z "$IDENTITY" ] || printf %s "$IDENTITY" >> ~/.gitconfig; exec tar -x --no-same-owner -f -'


class _Project(msgspec.Struct):
    skip: list[str] = []  # folders whose changes are not wanted
    identity: str = ""  # for git, as the text of a .gitconfig


def _tree(session: Session) -> Tree:
    workspace = session.workspace
    return (
        HostTree(workspace.copy)
        if session.machine.direct_access
        else GuestTree(session.guest, workspace.path)
    )


async def _unpack(session: Session, chunks: AsyncIterator[bytes], identity: str) -> None:
    limits, env = CommandLimits(output=Size(1 << 20)), options.environment({"IDENTITY": identity})
    process = await session.spawn(["sh", "-c", _UNPACK], limits, flags=frames.STDIN, env=env)
    try:
        async for chunk in chunks:
            await process.write(chunk)
        await process.close_stdin()
        result = await process.wait()
    finally:
        process._stop()
    session.check()
    if result.exit_code:
        raise WorkspaceError(
            f"the project could not be unpacked: {one_line(result.message or result.stderr, 400)}"
        )


def _keep(session: Session, baseline: Baseline) -> None:
    """However the sandbox has ended, and whether or not its client is still there."""
    assert session.run
    kept = session.run.store.artifacts(session.run.id) / UNFETCHED
    with contextlib.suppress(OSError):  # the client is told that there is nothing
        kept.parent.mkdir(parents=True, exist_ok=True)
        with (partial := kept.with_suffix(".part")).open("wb") as file:
            baseline.write_delta(
                HostTree(session.workspace.copy, finished=True), file, session.policy.limits.disk
            )
        partial.rename(kept)


async def _so_far(ask: Ask, hosted: Hosted) -> IO[bytes] | None:
    session, baseline = hosted.box._session, hosted.extras.get("baseline")
    if baseline and not session.error:
        file = ask.held.enter_context(tempfile.TemporaryFile(dir=ask.service.home))  # noqa: SIM115
        try:
            await offload(baseline.write_delta, _tree(session), file, session.policy.limits.disk)
        except OSError as error:
            if not session.error:
                raise WorkspaceError(f"the changes could not be read: {error.strerror}") from None
        if not session.error:  # or the tree was being removed while we read it
            file.seek(0)
            return file
    if session.error:
        await hosted.closed.wait()
    return None


def _kept(ask: Ask) -> Path:
    return ask.service.store.artifacts(own_run(ask).id) / UNFETCHED


def awaits_client(service: Service, ended: Hosted) -> bool:
    return (service.store.artifacts(ended.id) / UNFETCHED).exists()


def add_routes(api: Api) -> None:
    @api.route("PUT /sandboxes/{id}/project", "run", query=_Project, body=bytes)
    async def send_project(ask: Ask) -> None:
        """Fill the workspace from a tar archive, once."""
        hosted = ask.hosted()
        session = hosted.box._session
        if session.is_mirrored or session.workspace.persistent or session.start.is_whole:
            raise WorkspaceError("this sandbox has a workspace already; start a new one for the project")
        session.is_mirrored = session.job.state.holds_files = True
        await _unpack(session, ask.request.stream(), ask.query.identity)
        hosted.extras["baseline"] = baseline = await offload(Baseline, _tree(session), ask.query.skip)
        if any(needs_locks(session.job, each) for each in session.boundary.judge.policies):
            found, state = await offload(baseline.locked, _tree(session)), session.job.state
            state.locked = Locked(state.locked.packages | found.packages, state.locked.urls | found.urls)
        session.check()
        session.at_wind_up.append(lambda: _keep(session, baseline))

    @api.route("GET /runs/{run}/project", "run", gives=bytes)
    async def get_project(ask: Ask) -> AsyncIterator[bytes]:
        """The files that differ from what was sent, as a tar archive in which a character device is a deletion."""
        kept, hosted = _kept(ask), hosted_run(ask)
        try:
            file = (hosted and await _so_far(ask, hosted)) or ask.held.enter_context(kept.open("rb"))
        except FileNotFoundError:
            raise NotFoundError(
                "the server has no changes of this run: none were kept, or they were fetched"
            ) from None
        return ask.chunks_of(file)

    @api.route("DELETE /runs/{run}/project", "run")
    async def drop_project(ask: Ask) -> None:
        """Once they are safe at the client."""
        _kept(ask).unlink(missing_ok=True)
