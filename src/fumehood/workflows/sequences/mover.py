"""Takes one step from wherever it stands to verified."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fumehood.gateway.job import Job
from fumehood.sandbox.results import Result
from fumehood.text import count, one_line
from fumehood.threads import offload
from fumehood.workflows.sequences.journal import NO_EFFECT, Journal, State, Transition
from fumehood.workflows.sequences.stage import Halt, Stage
from fumehood.workflows.sequences.steps import Step, Work

_ANSWERS = ("absent", "pending", "settled", "rejected")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 5


class Failure(Exception):
    """A step did not succeed, and what it has done is known."""


def _said(answer: str) -> str:
    return f"the probe says {answer}"


class Mover:
    def __init__(
        self, name: str, journal: Journal, stage: Stage, job: Job, tell: Callable[[Transition], object] | None
    ) -> None:
        self._name = name
        self._journal = journal
        self._states = journal.outcome.states
        self._stage = stage
        self._job = job
        self._tell = tell

    async def save(self) -> None:
        await offload(self._journal.write, self._journal.encoded())

    async def move(self, step: Step, state: State, why: str = "") -> None:
        moved = self._journal.move(step.name, state, one_line(self._job.masker.text(why), 500))
        await self.save()
        await self._stage.note(
            f"sequence.{state}", sequence=self._name, step=step.name, key=step.key, why=moved.why
        )
        if self._tell:
            await self._stage.call_back(self._tell, moved)

    async def pick_up(self, step: Step) -> None:
        """After its owner has died."""
        if self._states[step.name] == "submitted":
            await self.move(step, "unknown", "its owner ended before the action had returned")
        if step.repeatable and self._states[step.name] not in (*NO_EFFECT, "verified"):
            await self.move(step, "absent", "it was cut short, and is rolled back")

    async def advance(self, step: Step, admit: Callable[[Step], Awaitable[None]], *, keep: bool) -> None:
        """`admit` raises unless it may be submitted now. With `keep`, its verified files are needed again."""
        tries = 0
        await self.reconsider(step, giving_up=False)
        while (state := self._states[step.name]) != "verified":
            if state in NO_EFFECT:
                try:
                    if tries == step.attempts or (tries and state == "rejected"):
                        why = self._journal.outcome.transitions[-1].why
                        raise Failure(f"{step.name} failed after {count(tries, 'attempt')}: {why}")
                    await admit(step)
                except Failure:
                    await self.reconsider(step, giving_up=True)
                    if self._states[step.name] in NO_EFFECT:
                        raise
                else:
                    tries += 1
                    await self._submit(step)
            elif state in ("settled", "wrong") or (state == "acknowledged" and not step.probe):
                await self._verify(step, keep=keep)
            elif step.repeatable:
                await self._undo(step, "absent", self._journal.outcome.transitions[-1].why)
            else:
                await self._settle(step)

    async def reconsider(self, step: Step, *, giving_up: bool) -> None:
        """The probe's last answer may be out of date. A key makes a hasty retry safe, but not a hasty retreat."""
        state, history = self._states[step.name], self._journal.history(step.name)
        if not (step.probe and state in NO_EFFECT and history and history[-1].why == _said(state)):
            return
        if not (giving_up and step.key and state == "absent"):
            await self._stage.enter(step)
            if await self._ask(step, step.probe) in NO_EFFECT:
                return
        await self.move(step, "unknown", "its request may have arrived late")
        await self._settle(step, can_retry=False)

    async def _try(self, step: Step, work: Work) -> tuple[Any, Exception | None]:
        try:
            return await self._stage.call(step, work), None
        except Exception as error:  # noqa: BLE001 - whatever the owner's code raised, the state must be kept
            return None, error

    async def holds(self, step: Step, work: Work, what: str) -> bool:
        """A check that breaks says nothing about the state, so it starts neither a retry nor a compensation."""
        answer, error = await self._try(step, work)
        self._stage.check()
        if isinstance(answer, Result) and not answer.limit:
            return not answer.exit_code
        if not isinstance(answer, bool):
            said = (
                repr(error)
                if error
                else answer.message
                if isinstance(answer, Result)
                else type(answer).__name__
            )
            raise Halt(f"the {what} of {step.name} gave neither True nor False, but: {one_line(said, 300)}")
        return answer

    async def _submit(self, step: Step) -> None:
        self._journal.saved.doubted = self._journal.doubts()
        await self.move(step, "submitted")
        answer, error = await self._try(step, step.action)
        if error:
            doubt = f"the action raised {error!r}"
        elif isinstance(answer, Result) and answer.exit_code:
            said = answer.message or answer.stderr[-300:] * self._stage.keeps_content
            doubt = f"the action ended with exit code {answer.exit_code}. {said}"
        else:
            is_lost = not step.repeatable and bool(self._journal.new_doubts())
            doubt = "the gateway saw a write go unanswered" * is_lost
        await self.move(step, "unknown" if doubt else "acknowledged", doubt.strip())
        self._stage.check()
        if isinstance(error, TimeoutError):  # what it has started must not go on sending
            self._stage.is_spoilt = True
            if not (step.key or step.repeatable or isinstance(step.action, str)):
                raise Halt(f"the action of {step.name} timed out, has no key, and may still be running")

    async def _undo(self, step: Step, state: State, why: str) -> None:
        self._stage.is_spoilt = True
        await self.move(step, state, why)

    async def _ask(self, step: Step, probe: Work) -> str:
        answer, _ = await self._try(step, probe)
        self._stage.check()
        if isinstance(answer, Result):
            answer = None if answer.exit_code else answer.stdout.strip()
        return answer if isinstance(answer, str) and answer in _ANSWERS else "no answer"

    async def _settle(self, step: Step, *, can_retry: bool = True) -> None:
        if not step.probe and self._states[step.name] == "took_effect":
            return await self.move(step, "settled")
        if not step.probe:
            why = self._journal.outcome.transitions[-1].why
            raise Halt(f"nobody knows whether {step.name} took effect ({why}), and it has no probe")
        await self._stage.enter(step)
        end, pause = time.monotonic() + float(step.patience), _FIRST_PAUSE
        while True:
            is_last = time.monotonic() >= end
            answer = await self._ask(step, step.probe)
            if await self._heed(step, answer, is_last=is_last, is_safe=can_retry and bool(step.key)):
                return None
            if is_last:
                state = self._states[step.name]
                raise Halt(
                    f"{step.name} is {state}, and after {step.patience} its probe still gives: {answer}"
                )
            await asyncio.sleep(max(0, min(pause := min(pause * 2, _LONGEST_PAUSE), end - time.monotonic())))

    async def _heed(self, step: Step, answer: str, *, is_last: bool, is_safe: bool) -> bool:
        """Whether the answer settles it. Unless it `is_safe`, a request that is still on its way could do harm."""
        state = self._states[step.name]
        # Until the request arrives, the other side goes on reporting an earlier attempt's rejection.
        is_stale = state != "took_effect" and any(
            each.state == "rejected" for each in self._journal.history(step.name)
        )
        is_rejected = answer == "rejected" and (is_last or not is_stale)
        if answer in ("pending", "settled") and state != "took_effect":
            await self.move(step, "took_effect", _said(answer))
        if answer == "settled":
            self._journal.forget_doubts()
            await self.move(step, "settled", _said(answer))
        elif is_rejected or (answer == "absent" and state == "unknown" and (is_safe or is_last)):
            self._journal.forget_doubts()
            await self._undo(step, "rejected" if is_rejected else "absent", _said(answer))
        else:
            return False
        return True

    async def _verify(self, step: Step, *, keep: bool) -> None:
        await self._stage.enter(step)
        if not await self.holds(step, step.check, "check"):
            if step.repeatable:
                return await self._undo(step, "absent", "its check fails")
            if self._states[step.name] != "wrong":
                await self.move(step, "wrong", "its check fails")
            raise Failure(f"{step.name} was done, but its check fails")
        if self._states[step.name] == "acknowledged":
            await self.move(step, "took_effect", "its check passes")
            await self.move(step, "settled")
        if keep:
            await self._stage.checkpoint()
        await self.move(step, "verified")
        return await self._stage.drop_snapshots(but_last=True)
