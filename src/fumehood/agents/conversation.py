"""The assistant behind `fumehood ask`: a conversation over the policy's services and the saved tools.

    async with Conversation(policy, model="auto") as chat:
        async for event in chat.ask("What did advertising cost last week?"):
            if event.approval and event.type == "approval":
                await chat.deny(event.approval.id)

A front that outlives its listeners calls `send`, and follows `events` from the last one that it has.
Any event loop may use it.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal, Self

import msgspec

from fumehood.agents.bounds import bounded, seconds_of
from fumehood.agents.models import Mind, take_model_options
from fumehood.errors import FumehoodError, UsageError
from fumehood.gateway.approvals import Approval
from fumehood.policy.model import Policy
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.text import harmless

LONGEST_QUESTION = 32_000
USUAL_STEPS = 30
Kind = Literal[
    "question",
    "model",  # which one was chosen
    "runner",  # the runner page's address, for the owner to open
    "text",  # what the model says along the way
    "call",
    "result",
    "approval",
    "approval_end",  # `text` is the outcome: yes, run, no, covered, expired, gone or lapsed
    "answer",  # this or an error ends a turn
    "error",
    "closed",  # the last
]


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """Its text is masked, and harmless to a terminal. It is still a model's or a server's: show it as text."""

    seq: int  # from 1
    type: Kind
    text: str = ""
    tool: str = ""  # of a call or its result
    arguments: dict[str, Any] = {}  # of a call, as the model gave them
    failed: bool = False  # of a result
    approval: Approval | None = None


class Conversation(Bound):
    """One job and one run, with an empty workspace. It takes the options of `Sandbox` and of the model.

    `timeout` and `max_steps` are for each question. An approval waits for `approve` or `deny`, unless
    `approver` is given, or is None because nobody is there.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        max_steps: int | None = None,
        timeout: float | str | None = None,
        **flags: Any,
    ) -> None:
        super().__init__()
        self._steps = USUAL_STEPS if max_steps is None else max_steps
        if not isinstance(self._steps, int) or self._steps < 1:
            raise UsageError("max_steps is a whole number above 0")
        self._seconds = seconds_of(timeout)
        self._model_options = take_model_options(flags)
        self.box = AsyncSandbox(policy, **{"title": "ask", "approver": lambda _: "later", **flags})
        self._events: list[Event] = []
        self._news = asyncio.Event()
        self._turn: asyncio.Task[None] | None = None
        self._life: asyncio.Task[None] | None = None

    @property
    def id(self) -> str:
        """The run's id."""
        return self.box.id

    @property
    def busy(self) -> bool:
        """A question is being answered."""
        return self._turn is not None

    async def start(self) -> None:
        await self.box.start()
        try:
            await self._begin()
        except BaseException:
            await self.box.close()
            raise

    @on_loop
    async def _begin(self) -> None:
        from fumehood.agents.assistant import Assistant

        if self._life:
            return
        self.mind = Mind(
            self.box, on_choice=lambda choice: self._emit("model", str(choice)), **self._model_options
        )
        self._assistant = Assistant(self.box, self.mind, self._emit)
        desk = self.box._session.boundary.desk
        desk.listeners.append(lambda each: self._emit("approval", each.action, approval=each))
        desk.end_listeners.append(lambda each, outcome: self._emit("approval_end", outcome, approval=each))
        self._life = asyncio.create_task(self._live())
        if self.box.policy.sections.saved_tools.runner == "page":
            from fumehood.workflows.saved_tools.sdk import AsyncSavedTools

            self._add("runner", await AsyncSavedTools(self.box).runner_url())

    async def _live(self) -> None:
        async with self.mind:
            await self.box._session.dead.wait()
            if self._turn:
                await asyncio.wait([self._turn])
        self._emit("closed", str(self.box._session.error))

    def _emit(self, kind: Kind, text: str = "", **fields: Any) -> None:
        masker = self.box.job.masker
        self._add(kind, harmless(masker.text(text)), **masker.value(fields))

    def _add(self, kind: Kind, text: str, **fields: Any) -> None:
        self._events.append(Event(len(self._events) + 1, kind, text, **fields))
        self._news.set()

    @on_loop
    async def send(self, question: str) -> int:
        """Start on a question, and return at once with the `seq` of its event."""
        session = self.box._session
        session.check()
        if not isinstance(question, str) or not question.strip() or len(question) > LONGEST_QUESTION:
            raise UsageError(f"a question is text of 1 to {LONGEST_QUESTION:,} characters")
        if self._turn:
            raise UsageError("the last question is still being answered; wait, or interrupt it")
        question = question.encode(errors="replace").decode()
        self.box.job.state.request += f"\n{question}"
        self._tell("question", question)
        seq, self._turn = len(self._events), asyncio.create_task(self._answer(question))
        self._turn.add_done_callback(self._ended)
        return seq

    def _tell(self, kind: Kind, text: str) -> None:
        recorder = self.box._session.recorder
        recorder.note(f"ask.{kind}", **{"text": text} if recorder.content else {})
        self._emit(kind, text)

    async def _answer(self, question: str) -> None:
        answer = await bounded(self.box, self._seconds, self._assistant.answer(question, self._steps))
        self._turn = None
        self._tell("answer", answer)

    def _ended(self, turn: asyncio.Task[None]) -> None:
        if self._turn is turn:
            self._turn, error = None, None if turn.cancelled() else turn.exception()
            said = str(error) if isinstance(error, FumehoodError) else f"fumehood failed: {error!r}"
            self._tell("error", said if error else "the question was interrupted")

    @on_loop
    async def _after(self, seq: int) -> list[Event]:
        while len(self._events) <= seq and not (self._events and self._events[-1].type == "closed"):
            self._news.clear()
            await self._news.wait()
        return self._events[seq:]

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Those that there have been since the `seq` given, then each new one, until the conversation closes."""
        while events := await self._after(max(after, 0)):
            after = events[-1].seq
            for event in events:
                yield event

    async def ask(self, question: str) -> AsyncIterator[Event]:
        """The events of one turn. The last is its answer, or an error."""
        async for event in self.events(await self.send(question) - 1):
            yield event
            if event.type in ("answer", "error"):
                return

    async def approve(self, approval: str, *, for_run: bool = False) -> None:
        await self.box.approve(approval, for_run=for_run)

    async def deny(self, approval: str) -> None:
        await self.box.deny(approval)

    @on_loop
    async def interrupt(self) -> None:
        """Give up the present question, with its tools and approvals. The conversation goes on."""
        if turn := self._turn:
            turn.cancel()
            await asyncio.wait([turn])

    @on_loop
    async def close(self, *, exit_code: int | None = None) -> None:
        """Safe to repeat."""
        await self.interrupt()
        await self.box.close(exit_code=exit_code)
        if self._life:
            await asyncio.shield(self._life)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
