"""Puts one sandbox's gateway together."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fumehood.errors import SecretError
from fumehood.gateway.approvals import Approver, Desk
from fumehood.gateway.authority import Authority
from fumehood.gateway.clock import Clock
from fumehood.gateway.commands import HostCommands
from fumehood.gateway.job import Job
from fumehood.gateway.planted import planted_for
from fumehood.gateway.secrets import Secrets
from fumehood.gateway.streams import Stream
from fumehood.gateway.tools import Tools
from fumehood.gateway.upstream import Upstream
from fumehood.policy.model import Policy
from fumehood.policy.units import Wait
from fumehood.record.control import is_watched
from fumehood.record.recorder import Recorder

if TYPE_CHECKING:
    from fumehood.gateway.gateway import Gateway
    from fumehood.gateway.judge import Judge

_USUAL_WAIT = 120


class Owner(NamedTuple):
    """What the owner brings beside the policy."""

    job: Job
    tools: Tools
    approver: Approver | None = None
    dry_run: bool = False
    supervised: bool = False
    narrow: tuple[Policy, ...] = ()  # of callers; each action must pass these too
    secrets: Mapping[str, str] = {}  # the values of those that the policy marks as given


class Boundary:
    judge: Judge
    desk: Desk
    gateway: Gateway

    def __init__(self, policy: Policy, owner: Owner, home: Path, project: str | None) -> None:
        """Blocks while it reads certificates and secrets."""
        self._policy = policy
        self._owner = owner
        self._home = home
        self._upstream = Upstream([policy])
        writable = [policy.path(mount.source) for mount in policy.workspace.mounts if mount.writable]
        writable += [project] if project and policy.workspace.mode == "direct" else []
        self.commands = HostCommands(policy, project, writable)
        self.secrets = Secrets(policy, self.commands, owner.job.masker, owner.secrets)
        self.authority = Authority(home)
        self.planted_files = planted_for(self.authority.certificate).files if policy.review.plant else {}

    def checked(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Variables on their way in. A secret's own get its placeholder."""
        placeholders = self.secrets.placeholders
        for name, value in variables.items():
            if name not in placeholders and self._owner.job.masker.text(value) != value:
                raise SecretError(
                    f"the variable {name} holds a secret, which must stay outside; use a service for it"
                )
        return {name: placeholders.get(name, value) for name, value in variables.items()}

    def open(
        self,
        recorder: Recorder,
        clock: Clock,
        dial_inside: Callable[[int], Awaitable[Stream]],
        background: Callable[[Coroutine[Any, Any, None]], object],
        home_loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        # Here, so that a process's first sandbox boots while these load.
        from fumehood.gateway import announce
        from fumehood.gateway.credentials import Credentials
        from fumehood.gateway.gateway import Gateway
        from fumehood.gateway.judge import Judge
        from fumehood.policy.rules.job import private_sources

        policy, (job, tools, approver, dry_run, supervised, narrow, _) = self._policy, self._owner
        job.state.dry_run |= dry_run
        job.state.supervised |= supervised
        wait, notify = policy.approvals.wait, policy.approvals.notify
        if wait is None:
            wait = Wait(_USUAL_WAIT * bool(approver or notify or is_watched(self._home)))
        self.desk = desk = Desk(job, recorder, clock, wait)
        if approver:
            desk.listeners.append(
                lambda each: background(announce.consult(approver, home_loop, desk, recorder, each))
            )
        if notify:
            desk.listeners.append(
                lambda each: background(
                    announce.notify(notify, self.commands, self._upstream, recorder, each)
                )
            )
        tools.home = home_loop
        self.judge = Judge([policy, *narrow], job, desk, recorder, self._upstream, self._home)
        for source in private_sources(policy, job.state):
            self.judge.mark_private(source)
        credentials = Credentials(self.secrets, job.masker, self._upstream, recorder)
        self.gateway = Gateway(self.judge, self._upstream, credentials, tools, self.authority, dial_inside)
