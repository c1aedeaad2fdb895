"""One go at a whole sequence: forwards, or backwards through its compensations."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from fumehood.errors import UsageError
from fumehood.policy.actions import Action
from fumehood.policy.decide import decide
from fumehood.record.freeze import is_frozen
from fumehood.record.home import state_home
from fumehood.sandbox.options import Settings
from fumehood.text import some
from fumehood.workflows.sequences.journal import DONE, NO_EFFECT, Journal, Outcome, Status, Transition
from fumehood.workflows.sequences.mover import Failure, Mover
from fumehood.workflows.sequences.stage import Halt, Stage
from fumehood.workflows.sequences.steps import Step, with_compensations


class Terms(NamedTuple):
    name: str
    steps: list[Step]
    needs: dict[str, list[Action]]  # by step
    settings: Settings
    compensates: bool
    max_cost: float
    max_seconds: float
    on_transition: Callable[[Transition], object] | None


class Course:
    def __init__(self, terms: Terms, journal: Journal, stage: Stage) -> None:
        self._terms = terms
        self._journal = journal
        self._states = journal.outcome.states
        self._stage = stage
        self._job = terms.settings.owner.job
        self._mover = Mover(terms.name, journal, stage, self._job, terms.on_transition)

    async def run(self) -> Outcome:
        outcome = self._journal.outcome
        if outcome.status in ("completed", "compensated"):
            return outcome
        outcome.status, outcome.reason = "unfinished", ""
        try:
            await self._pick_up()
            if not self._journal.saved.compensating:
                try:
                    await self._forwards()
                    return await self._end("completed", "")
                except Failure as failure:
                    if not self._turn_back(str(failure)):
                        return await self._end("failed", str(failure))
            await self._backwards()
            return await self._end("compensated", self._journal.saved.compensating)
        except (Halt, Failure) as halt:
            return await self._end("handed_over", str(halt))

    async def _pick_up(self) -> None:
        for step in with_compensations(self._terms.steps):
            await self._mover.pick_up(step)

    async def compensate(self) -> Outcome:
        await self._pick_up()
        for step in self._terms.steps:
            with contextlib.suppress(Halt):  # it is then among the unsure
                await self._mover.reconsider(step, giving_up=True)
        if unsure := [
            each.name for each in self._terms.steps if self._states[each.name] not in NO_EFFECT + DONE
        ]:
            raise UsageError(f"{some(unsure)} has not settled; run the sequence again, or resolve that step")
        saved = self._journal.saved
        saved.compensating, saved.outcome.status = (
            saved.compensating or "the owner asked for it",
            "unfinished",
        )
        return await self.run()

    async def resolve(self, step: Step, *, took_effect: bool) -> Outcome:
        await self._mover.pick_up(step)
        state, why = self._states[step.name], "the owner says so"
        if state in (*NO_EFFECT, "verified") or (took_effect and state in DONE):
            raise UsageError(f"the step {step.name} is {state}, so there is nothing to resolve")
        self._journal.forget_doubts()
        if took_effect and state != "took_effect":
            await self._mover.move(step, "took_effect", why)
        await self._mover.move(step, "settled" if took_effect else "absent", why)
        return self._journal.outcome

    async def _forwards(self) -> None:
        steps, previous, is_fresh = self._terms.steps, None, False
        can_turn_back = any(each.compensate for each in steps)

        async def admit(step: Step) -> None:
            nonlocal is_fresh
            self._check_budget(step)
            await self._admit(step, None if is_fresh else previous)
            is_fresh = False

        for at, step in enumerate(steps, 1):
            if self._states[step.name] != "verified":
                keep = any(each.sandbox or can_turn_back for each in steps[at:])
                await self._mover.advance(step, admit, keep=keep)
                is_fresh = True
            previous = step

    def _turn_back(self, failure: str) -> bool:
        done = [each for each in self._terms.steps if self._states[each.name] in DONE]
        if not self._terms.compensates:
            raise Halt(failure)
        if not any(each.compensate for each in done):
            return False
        if lasting := [each.name for each in done if not (each.compensate or each.repeatable)]:
            raise Halt(f"{failure}; nothing was compensated, because {some(lasting)} cannot be")
        self._journal.saved.compensating = failure
        return True

    async def _backwards(self) -> None:
        await self._mover.save()
        for step in reversed(self._terms.steps):
            if step.compensate and self._states[step.name] in DONE:
                await self._mover.advance(step.compensate, self._admit, keep=True)

    def _check_budget(self, step: Step) -> None:
        """A compensation is exempt."""
        terms = self._terms
        spent = sum(each.cost for each in terms.steps if self._states[each.name] not in NO_EFFECT)
        if round(spent + step.cost, 9) > terms.max_cost:
            raise Halt(
                f"{step.name} would bring the cost to {spent + step.cost:g}; max_cost is {terms.max_cost:g}"
            )
        if self._journal.seconds > terms.max_seconds:
            raise Halt(f"the time was up before {step.name}; max_seconds is {terms.max_seconds:g}")

    def _check_authority(self, step: Step) -> None:
        """The gateway decides each request anyway. This keeps a step from getting half way, and covers the host."""
        settings, state = self._terms.settings, self._job.state
        state.frozen = is_frozen(state_home())
        state.dry_run |= settings.owner.dry_run
        if not step.repeatable and (state.frozen or state.dry_run):
            raise Halt(
                f"{step.name} was not submitted: {'writes are frozen' if state.frozen else 'this is a dry run'}"
            )
        for action in self._terms.needs[step.name]:
            decision = decide([settings.policy, *settings.owner.narrow], state, action)
            if decision.verdict == "deny":
                raise Halt(f"{step.name} was not submitted: {action} is denied, as {decision.reason}")

    async def _admit(self, step: Step, previous: Step | None = None) -> None:
        """`previous` is the last verified step, if anything may have changed since its check."""
        await self._stage.enter(step)
        can_check = previous and (step.sandbox or not previous.sandbox)
        if previous and can_check and not await self._mover.holds(previous, previous.check, "check"):
            raise Halt(f"{step.name} was not submitted: the check of {previous.name} no longer passes")
        if step.precondition and not await self._mover.holds(step, step.precondition, "precondition"):
            raise Failure(f"the precondition of {step.name} does not hold")
        self._check_authority(step)

    async def _end(self, status: Status, reason: str) -> Outcome:
        outcome = self._journal.outcome
        outcome.status, outcome.reason = status, self._job.masker.text(reason)
        await self._mover.save()
        await self._stage.note("sequence.end", sequence=self._terms.name, status=status, why=outcome.reason)
        await self._stage.close()
        await self._stage.drop_snapshots(but_last=status not in ("completed", "compensated"))
        await self._mover.save()
        return outcome
