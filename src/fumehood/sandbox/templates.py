"""Finds the template that a sandbox starts from, and builds it if its inputs are new."""

import asyncio
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fumehood.errors import SandboxError, WorkspaceError
from fumehood.isolation.backend import HOME, Backend
from fumehood.policy.base import plain
from fumehood.policy.sections import Template
from fumehood.record.home import real_folder
from fumehood.record.locks import Lock
from fumehood.record.refusals import refusals_of
from fumehood.record.tenants import OWNER
from fumehood.sandbox import options, services
from fumehood.sandbox.options import Settings
from fumehood.sandbox.session import Session
from fumehood.saved import archives, snapshots, templates
from fumehood.saved.snapshots import About, Launch, Stored
from fumehood.saved.start import Origin
from fumehood.saved.templates import Inputs, Name, Templates
from fumehood.saved.trees import Writer
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.workspace.placing import Placer

_POLL_SECONDS = 0.1
_MOST_REFUSALS = 5


async def choose(session: Session, settings: Settings, backend: Backend) -> None:
    assert session.run
    start, policy, home = session.start, session.policy, session.run.store.home
    store, template = Templates(home), policy.template
    if template and start.template in (None, template.name):
        inputs = await offload(templates.inputs_of, policy, session.workspace, home)
        key, listed = await offload(templates.key_of, policy, inputs), plain(template.services)
        if not (stored := store.built(key)):
            with await _turn(store.place(key)):
                stored = store.built(key) or await _Build(session, settings, backend, inputs).run(
                    store.place(key)
                )
            await offload(store.prune)
        if (
            template.name and start.tenant == OWNER
        ):  # a name is everybody's, and the inputs may be the tenant's
            store.give_name(template.name, Name(key, listed))
    else:
        stored, listed = store.named(start.template or "")
    start.source, start.launch = stored, replace(stored.about.launch, services=listed)


async def _turn(place: Path) -> Lock:
    """Of all who want the same template, one builds it."""
    (marker := place.with_name(f".{place.name}")).touch()
    while not (lock := Lock.if_free(marker)):
        await asyncio.sleep(_POLL_SECONDS)
    return lock


class _Build:
    """Always at /workspace, which leads to the project in every sandbox; so a virtualenv works in any."""

    def __init__(self, outer: Session, settings: Settings, backend: Backend, inputs: Inputs) -> None:
        assert outer.run and outer.policy.template
        self._outer = outer
        self._scratch = outer.run.scratch
        self._template: Template = outer.policy.template
        self._settings = settings
        self._backend = backend
        self._inputs = inputs
        self._tell = settings.progress

    async def run(self, target: Path) -> Stored:
        template = self._template
        self._tell("building the template; it is kept until its inputs change")
        stored = await offload(self._base)
        copied = {path: f"{stored.folder}/workspace/{path}" for path in self._inputs}
        if await offload(templates.key_of, self._outer.policy, copied) != target.name:
            raise WorkspaceError("the template's inputs changed while they were read; start again")
        if template.root_setup:
            stored = await self._stage(stored, template.root_setup, self._scratch / "installed", as_root=True)
        return await self._stage(stored, template.setup, target, as_root=False)

    def _base(self) -> Stored:
        template, folder, listings = self._template, self._scratch / "unpacked", {}
        (folder / "workspace").mkdir(parents=True)
        variables: dict[str, str] = {}
        if template.base != "host":
            writer = Writer(folder / "root", self._outer.policy.limits.disk)
            variables = archives.unpack(self._outer.policy.path(template.base), writer)
            if not {b"bin", b"usr"} & writer.listing.keys():
                raise WorkspaceError(
                    f"{one_line(template.base)} has no /bin or /usr at its top; pack a system with `tar -C ROOT .`"
                )
            listings["root"] = writer.listing
        placer = Placer(folder / "workspace", None)
        for path, source in self._inputs.items():
            real_folder(folder / "workspace", path.rpartition("/")[0], None)
            if stat.S_IFMT((info := os.lstat(source)).st_mode) in (stat.S_IFREG, stat.S_IFLNK):
                placer.file(source, path, info)
        if "PATH" in variables:
            variables["PATH"] = f"{HOME}/.local/bin:{variables['PATH']}"
        variables.pop("HOME", None)
        launch = Launch(variables | template.env, list(template.path))
        about = About(id="base", run="", tenant=OWNER, created=time.time(), launch=launch)
        return snapshots.describe(folder, about, listings | {"workspace": {}})  # type: ignore[arg-type]

    async def _stage(self, source: Stored, commands: Sequence[str], target: Path, *, as_root: bool) -> Stored:
        title = f"build the template {self._template.name or ''}".strip()
        settings = options.settings(
            self._outer.policy.for_setup(), {"title": title, "approver": self._settings.owner.approver}
        )
        settings.owner.job.fences = self._outer.job.fences
        session = Session(
            settings._replace(origin=Origin(self._outer.tenant, source, as_root=as_root)), None, self._backend
        )
        session.home_loop = self._outer.home_loop
        await session.open()
        try:
            for command in commands:
                self._tell(f"set-up: {one_line(command)}")
                await self._command(session, command)
            return await session.snapshots.take(None, target, without="tmp")
        finally:
            await session.close()

    async def _command(self, session: Session, command: str) -> None:
        result = await (process := await services.launch(session, command)).wait()
        if not result.exit_code:
            return
        session.recorder.flush()
        log = session.recorder.log
        refused = "".join(
            f"\nIt was refused {one_line(each.action)}"
            + (
                f"; allow it under [template.network], as with {one_line(str(each.remedy))}"
                if each.remedy
                else ""
            )
            for each in (await offload(refusals_of, log.store, log.run))[:_MOST_REFUSALS]
        )
        outcome = result.message or f"ended with exit code {result.exit_code}"
        hint = (
            "\nSet-up sees only manifests, files that its commands name, and inputs = [...] under [template]"
        )
        raise SandboxError(
            f"the template's set-up failed in run {log.run.id}: `{one_line(command)}` "
            f"{outcome}{services.last_words(process)}{refused or hint}"
        )
