"""Takes snapshots of a running sandbox, and puts them back."""

import asyncio
import contextlib
import io
import os
import time
from collections.abc import Callable, Coroutine
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from fumehood.errors import SandboxError, UsageError, WorkspaceError
from fumehood.isolation.backend import OWN_FILES, WORKSPACE, Volume, at_home
from fumehood.isolation.link import Channel
from fumehood.policy.rules.job import private_sources
from fumehood.record.home import remove_tree
from fumehood.record.sightings import as_fields, sightings_of
from fumehood.saved import bases, snapshots
from fumehood.saved.snapshots import About, Part, Stored
from fumehood.saved.start import PLACES
from fumehood.saved.transfer import UNLIKE, Likeness, Transfer
from fumehood.saved.trees import Listing, Writer
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.wire import frames, trees
from fumehood.workspace.survey import SMALL_BYTES, SMALL_FILES

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session

_START = f"import sys; sys.path.append('{OWN_FILES}'); import fumehood.guest.trees as t; t.main(sys.argv[1])"
_SILENCE_SECONDS = 300
_NOT_FILES = ("/proc", "/dev", "/sys", "/run/host", OWN_FILES, WORKSPACE)


class _Pipe(io.RawIOBase):
    """A channel, for a thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._rest = memoryview(b"")

    def _wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, _SILENCE_SECONDS), self._loop).result()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or memoryview(self._wait(self._channel.read()))
        size = min(len(data), len(buffer))
        buffer[:size], self._rest = data[:size], data[size:]
        return size

    def write(self, data: Any) -> int:
        if not self.closed:
            self._wait(self._channel.write(bytes(data)))
        return len(data)


class Snapshots:
    def __init__(self, session: Session) -> None:
        assert session.run
        self._session = session
        self._run = session.run
        self.turn = asyncio.Lock()
        start = session.start
        self._places: dict[Part, str] = PLACES | {"workspace": session.workspace.path}
        if not (start.source and start.source.has("root")):
            del self._places["root"]
        self._family = start.source.about.family if start.source and start.is_whole else self._run.id
        # By place, the snapshot that it was last equal to, and when.
        self._alike: dict[str, tuple[Stored, Part, int]] = {
            place: (start.source, part, start.since_ns)
            for part, place in self._places.items()
            if start.source
        }

    def _likeness(self, place: str) -> Likeness:
        if place not in self._alike:
            return UNLIKE
        stored, part, since_ns = self._alike[place]
        return stored.likeness(part, since_ns)

    def _place(self, path: str) -> str:
        session = self._session
        path = at_home(path)
        place = PurePosixPath(os.path.normpath(PurePosixPath(session.workspace.path, path)))
        if place.is_relative_to(WORKSPACE):
            place = session.workspace.path / place.relative_to(WORKSPACE)
        if str(place) == "/":
            raise UsageError("leave the folder out for a snapshot of the whole filesystem")
        return str(place)

    def _left_out(self, place: str) -> list[str]:
        """The host's own folders, and the parts that are taken apart."""
        mounts = [each.target for each in self._session.machine.volumes if each.kind != "layer"]
        top = place.rstrip("/") + "/"
        return [
            path.removeprefix(top) for path in (*mounts, *_NOT_FILES) if path.startswith(top) and path != top
        ]

    async def _carried[T](self, others: Literal["pause", "end", "stay"], work: Callable[[Transfer], T]) -> T:
        session, ended = self._session, asyncio.Event()
        argv = [*session.machine.python, "-I", "-S", "-c", _START, others]
        helper = await session.guest.spawn(argv, lambda _: ended.set(), flags=frames.STDIN, cwd="/")
        assert helper.stderr
        pipe = _Pipe(helper.stdio)
        transfer = Transfer(io.BufferedWriter(pipe, trees.CHUNK), io.BufferedReader(pipe, trees.CHUNK))

        def whole() -> T:
            with pipe:
                result = work(transfer)
                transfer.end()
                return result

        try:
            return await offload(whole)
        except TimeoutError:  # its processes may be paused, and we cannot tell
            session.abort(error := SandboxError("the sandbox stopped answering while its files were carried"))
            raise error from None
        except (OSError, EOFError) as error:
            session.check()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    ended.wait(), 1 if isinstance(error, EOFError | BrokenPipeError) else 0
                )
            said = helper.stderr.take().decode(errors="replace").strip().rpartition("\n")[2]
            cause = (
                session.watchdog.recent_limit()
                or said
                or getattr(error, "strerror", None)
                or "it was cut short"
            )
            raise WorkspaceError(f"the files could not be copied: {one_line(cause, 400)}") from None
        finally:
            helper.stdio.close()
            helper.stderr.close()

    async def take(
        self,
        folder: str | None,
        target: Path | None = None,
        *,
        without: Part | None = None,
        memory: bool = False,
    ) -> Stored:
        """Into `target`, if it is not to be listed with the others."""
        session, name = self._session, os.urandom(6).hex()
        if folder is None and session.workspace.is_direct:
            raise UsageError(
                'in direct mode the workspace is the project itself; name a folder, or use mode = "copy"'
            )
        if memory and folder is not None:
            raise UsageError("memory goes with the whole filesystem; leave the folder out")
        places: dict[Part, str] = {part: place for part, place in self._places.items() if part != without}
        if folder is not None:
            places = {"folder": self._place(folder)}
        partial = self._run.scratch / f"snapshot-{name}"
        target = target or self._run.store.home / "snapshots" / session.tenant / name

        def work(transfer: Transfer) -> tuple[About, dict[Part, Listing]]:
            listings, layers = {}, {}
            for part, place in places.items():
                listings[part], layers[part] = self._capture(transfer, part, place, partial)
            return self._about(target.name, places.get("folder"), layers), listings

        async def with_memory() -> tuple[About, dict[Part, Listing]]:
            async with session.memory.frozen():
                about, listings = await self._carried("stay", work)
                size = await session.memory.save(partial)
            # Private data may have reached a socket's buffer since the files were taken.
            private = sorted(private_sources(session.policy, session.job.state))
            about = replace(about, private=private, nearby=sorted(session.job.state.nearby))
            return replace(about, tier=session.policy.isolation, size=size), listings

        def store(about: About, listings: dict[Part, Listing]) -> Stored:
            planted = sightings_of(self._run.store, session.recorder.log.run)
            snapshots.describe(partial, replace(about, planted=planted), listings)
            target.parent.mkdir(parents=True, exist_ok=True)
            return Stored(partial.rename(target))

        async with self.turn:
            session.check()
            since_ns = time.time_ns()
            try:
                about, listings = await (with_memory() if memory else self._carried("pause", work))
                session.recorder.flush()
                stored = await offload(store, about, listings)
            except OSError as error:
                raise WorkspaceError(f"the snapshot could not be stored: {error.strerror}") from None
            finally:
                await offload(remove_tree, partial)
            self._alike |= {place: (stored, part, since_ns) for part, place in places.items()}
        session.recorder.commit("snapshot", snapshot=target.name, folder=stored.place, size=stored.about.size)
        return stored

    def _capture(
        self, transfer: Transfer, part: Part, place: str, partial: Path
    ) -> tuple[Listing, list[bytes]]:
        workspace = self._session.workspace
        present = transfer.list(place, self._left_out(place))
        writer = Writer(partial / part, self._session.policy.limits.disk)
        transfer.capture(place, present, writer, self._likeness(place))
        listing = writer.listing
        if part == "home":
            return listing, snapshots.big_trees(listing, lambda _: True)
        if part != "workspace":
            return listing, []
        layers = snapshots.big_trees(listing, lambda tree: bases.may_be_layer(workspace.base, listing, tree))
        if workspace.base:
            layers += [at for at in workspace.base.layers if at not in layers and writer.is_folder(at)]
            bases.save(workspace, present, layers, partial)
        return listing, layers

    def _about(self, name: str, place: str | None, layers: dict[Part, list[bytes]]) -> About:
        session, workspace = self._session, self._session.workspace
        if place and PurePosixPath(place).is_relative_to(workspace.path):
            place = os.path.relpath(place, workspace.path)
        return About(
            id=name,
            run=self._run.id,
            tenant=session.tenant,
            created=time.time(),
            folder=None if place is None else os.fsencode(place),
            project=os.fsencode(workspace.project) if workspace.project else None,
            family=self._family,
            named=session.start.named.name if session.start.named else None,
            layers=layers,
            private=sorted(private_sources(session.policy, session.job.state)),
            nearby=sorted(session.job.state.nearby),
            locked=session.job.state.locked,
            launch=session.start.launch,
        )

    async def _put_back(
        self, stored: Stored, places: dict[Part, str], others: Literal["end", "stay"]
    ) -> None:
        def work(transfer: Transfer) -> None:
            for part, place in places.items():
                transfer.restore(place, self._left_out(place), stored.likeness(part), self._likeness(place))

        await self._carried(others, work)
        self._alike |= {place: (stored, part, time.time_ns()) for part, place in places.items()}

    async def roll_back(self, stored: Stored) -> None:
        session = self._session
        if stored.place is not None:
            return await self.mount(stored, stored.place)
        if stored.about.family != self._family:
            raise UsageError(
                f"the snapshot {stored.about.id} is of another sandbox; start from it with Sandbox(snapshot=...)"
            )
        if (
            (named := session.start.named)
            and not session.workspace.project
            and stored.about.named != named.name
        ):
            raise UsageError(
                f"the snapshot {stored.about.id} was not taken of the workspace {named.name}, whose own files a "
                "rollback would remove; take a snapshot here, and roll back to that"
            )
        async with self.turn:
            with stored.hold():
                session.take_in(stored.about)
                session.recorder.commit(
                    "rollback", snapshot=stored.about.id, **as_fields(stored.about.planted)
                )
                try:
                    await self._put_back(stored, self._places, "end")
                except WorkspaceError as error:  # the files are neither the old nor the new
                    session.abort(SandboxError(f"the rollback failed, so the sandbox was ended: {error}"))
                    raise
        return await session.start_services()

    async def mount(self, stored: Stored, path: str | None) -> None:
        session, about = self._session, stored.about
        if stored.place is None:
            raise UsageError(f"{about.id} is of a whole filesystem; start from it, or roll back to it")
        place = self._place(stored.place if path is None else path)
        # Changes to a project are read from its copy, and a named workspace is kept; a mount would hide from both.
        is_throwaway = not (session.workspace.project or session.workspace.persistent or session.is_mirrored)
        is_big = about.files > SMALL_FILES or about.size > SMALL_BYTES
        async with self.turn:
            session.start.held.enter_context(stored.hold())
            session.take_in(about)
            session.recorder.commit("mount", snapshot=about.id, path=place, **as_fields(about.planted))
            try:
                await session.guest.mkdir(place)
            except OSError as error:
                raise WorkspaceError(f"cannot mount at {one_line(place)}: {error.strerror}") from None
            writes = self._run.scratch / f"disk/mounted-{os.urandom(4).hex()}"
            layer = Volume("layer", str(stored.folder / "folder"), place, writes_to=str(writes))
            can_cover = is_throwaway and not self._left_out(place) and not await session.guest.list(place)
            if is_big and can_cover and await session.machine.attach(layer):
                self._alike[place] = stored, "folder", time.time_ns()
            else:
                await self._put_back(stored, {"folder": place}, "stay")
