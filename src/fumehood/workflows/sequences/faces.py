"""AsyncSequence, and its blocking face."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal, Unpack

from fumehood.errors import UsageError
from fumehood.policy.described import action_of
from fumehood.policy.model import Policy
from fumehood.record.home import discard_folder, state_home
from fumehood.record.tenants import OWNER, check_name
from fumehood.sandbox.bridge import Bound, Facade, blocking, on_loop
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options, settings
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.workflows.sequences.course import Course, Terms
from fumehood.workflows.sequences.journal import Journal, Outcome, Transition, load
from fumehood.workflows.sequences.stage import Place, Stage
from fumehood.workflows.sequences.steps import Step, with_compensations

_MOST_STEPS = 1000  # the journal is written whole at each transition
_Loop = asyncio.AbstractEventLoop | None


def _checked(given: Iterable[Step]) -> list[Step]:
    steps = list(given) if isinstance(given, Iterable) else []
    if not 0 < len(steps) <= _MOST_STEPS or not all(isinstance(each, Step) for each in steps):
        raise UsageError(f"a sequence takes a list of 1 to {_MOST_STEPS:,} Steps")
    every = with_compensations(steps)
    for what in ("name", "key"):
        used = [value for each in every if (value := getattr(each, what))]
        if len(set(used)) < len(used):
            twice = one_line(max(used, key=used.count))
            raise UsageError(f"two steps have the {what} {twice}; give each its own")
    return steps


class AsyncSequence(Bound):
    """Steps under a name. Whoever runs that name again, in any process, goes on where it stands."""

    def __init__(
        self,
        name: str,
        steps: Iterable[Step],
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        *,
        on_failure: Literal["compensate", "hand_over"] = "compensate",
        max_cost: float = math.inf,
        max_seconds: float = math.inf,
        on_transition: Callable[[Transition], object] | None = None,
        **flags: Unpack[Options],
    ) -> None:
        super().__init__()
        steps, chosen = _checked(steps), settings(policy, flags)
        if on_failure not in ("compensate", "hand_over"):
            raise UsageError('on_failure is "compensate" or "hand_over"')
        if not all(isinstance(each, int | float) and each >= 0 for each in (max_cost, max_seconds)):
            raise UsageError("max_cost and max_seconds are numbers, 0 or more")
        if workspace is not None and chosen.policy.workspace.mode == "direct":
            raise UsageError(
                'a project in direct mode cannot be rolled back; use mode = "copy" under [workspace]'
            )
        self._steps = {each.name: each for each in with_compensations(steps)}
        needs = {
            each.name: [action_of(chosen.policy, *str(need).partition(" ")[::2], "") for need in each.needs]
            for each in self._steps.values()
        }
        folder = state_home() / "sequences" / (chosen.origin.tenant or OWNER) / check_name(name, "sequence")
        self._path = folder / "journal.json"
        self._job = chosen.owner.job
        self._terms = Terms(
            name, steps, needs, chosen, on_failure == "compensate", max_cost, max_seconds, on_transition
        )
        self._place = Place(
            policy or Policy(), workspace, {"title": f"sequence {name}", **flags, "job": self._job}
        )

    @on_loop
    async def _take(self, home: _Loop, work: Callable[[Course], Awaitable[Outcome]]) -> Outcome:
        journal = await offload(self._journal)
        with journal.lock:
            stage = Stage(self._place, journal, home)
            try:
                return await work(Course(self._terms, journal, stage))
            finally:
                await stage.close()

    def _journal(self) -> Journal:
        return Journal(self._path, [(name, each.key) for name, each in self._steps.items()], self._job)

    async def run(self) -> Outcome:
        """From where it stands. One that has completed, or was compensated, does nothing more."""
        return await self._take(asyncio.get_running_loop(), Course.run)

    async def compensate(self) -> Outcome:
        """Run the compensations of all that was done, the latest first."""
        return await self._take(asyncio.get_running_loop(), Course.compensate)

    async def resolve(self, step: str, *, took_effect: bool) -> Outcome:
        """A person's answer in place of the probe's. The step's check must still pass at the next `run`."""
        if step not in self._steps or not isinstance(took_effect, bool):
            raise UsageError(f"resolve takes one of {', '.join(self._steps)}, and True or False")
        return await self._take(
            None, lambda course: course.resolve(self._steps[step], took_effect=took_effect)
        )

    async def outcome(self) -> Outcome:
        """Where it stands, also while another process runs it."""
        saved = await offload(load, self._path)
        return saved.outcome if saved else Outcome(states=dict.fromkeys(self._steps, "new"))

    @on_loop
    async def forget(self) -> None:
        """Remove its journal and snapshots. Its name would then start from the first step."""
        journal = await offload(self._journal)
        with journal.lock:
            await Stage(self._place, journal, None).drop_snapshots(but_last=False)
            await offload(discard_folder, self._path.parent)


class Sequence(Facade[AsyncSequence]):
    """The blocking face of AsyncSequence, with the same arguments."""

    def __init__(
        self,
        name: str,
        steps: Iterable[Step],
        policy: Policy | None = None,
        workspace: StrPath | None = None,
        **options: Any,
    ) -> None:
        super().__init__(AsyncSequence(name, steps, policy, workspace, **options))

    _take = blocking(AsyncSequence._take)
    resolve = blocking(AsyncSequence.resolve)
    outcome = blocking(AsyncSequence.outcome)
    forget = blocking(AsyncSequence.forget)

    def run(self) -> Outcome:
        return self._take(None, Course.run)

    def compensate(self) -> Outcome:
        return self._take(None, Course.compensate)
