"""Starts and resumes the sessions of an agent run."""

import os
import uuid
from collections.abc import Sequence
from typing import Unpack

from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxClient, SandboxSession, SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from fumehood.errors import UsageError
from fumehood.gateway.job import Job
from fumehood.integrations.openai_agents.session import FumehoodSession, FumehoodSessionState
from fumehood.isolation.backend import WORKSPACE
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options
from fumehood.text import one_line


def _check(manifest: Manifest) -> None:
    if manifest.users or manifest.groups:
        raise UsageError("a fumehood sandbox has one user; drop run_as, and the manifest's users and groups")
    if manifest.mount_targets() or any(grant.host_path for grant in manifest.extra_path_grants):
        raise UsageError("a manifest cannot mount anything; name the folder in the policy's workspace.mounts")


class FumehoodSandboxClient(BaseSandboxClient[None]):
    """Takes what `Sandbox` takes. All its sandboxes share one job, so make a client for each piece of work."""

    backend_id = "fumehood"
    supports_default_options = True

    def __init__(
        self,
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        exposed_ports: Sequence[int] = (),
        **flags: Unpack[Options],
    ) -> None:
        if flags.get("resume") and workspace is None:
            raise UsageError("resume needs the run's project as well; give it as the workspace")
        self.job = flags["job"] = flags.get("job") or Job()
        self.sandboxes: list[AsyncSandbox] = []  # in order; a closed one still has its changes and refusals
        self._policy = policy
        self._project = None if workspace is None else os.path.realpath(workspace)
        # Where fumehood keeps the files itself, the SDK's archive of them would be a second, stale copy.
        self._place = self._project or flags.get("named_workspace")
        self._ports = tuple(exposed_ports)
        self._flags = flags

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        manifest, ident = manifest or Manifest(), uuid.uuid4()
        saved = resolve_snapshot(snapshot, str(ident))
        if self._place and not await self._is_restorable(saved):
            saved = resolve_snapshot(None, str(ident))
        if self._project and manifest.root == WORKSPACE:
            manifest = manifest.model_copy(update={"root": self._project})
        state = FumehoodSessionState(session_id=ident, manifest=manifest, snapshot=saved, place=self._place)
        return await self._session(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, FumehoodSessionState):
            raise UsageError(f"this is the state of a {state.type} session; resume it with that client")
        if state.place != self._place:
            theirs = one_line(state.place or "no workspace")
            raise UsageError(f"that session had {theirs}; resume it with a client that has the same")
        self.job.state.private.update(state.private)
        return await self._session(state)

    async def _is_restorable(self, snapshot: SnapshotBase) -> bool:
        return await snapshot.restorable(dependencies=self._resolve_dependencies())

    async def _session(self, state: FumehoodSessionState) -> SandboxSession:
        _check(state.manifest)
        state.exposed_ports = self._ports
        if (restores := await self._is_restorable(state.snapshot)) and self._place:
            raise UsageError("restoring a snapshot would replace the workspace; drop one of them")
        if restores or state.manifest.entries:
            self.job.state.holds_files = True  # they are as private as a project's
        flags = self._flags.copy()
        if self._project and state.run:
            flags.update({"resume": state.run, "snapshot": None})
        self.sandboxes.append(box := AsyncSandbox(self._policy, self._project, **flags))
        return self._wrap_session(FumehoodSession(box, state))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def serialize_session_state(self, state: SandboxSessionState) -> dict[str, object]:
        return super().serialize_session_state(state) | {"private": self.job.private}

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, FumehoodSessionState)
