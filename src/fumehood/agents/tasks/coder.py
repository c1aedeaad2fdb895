"""The built-in coding agent: a model, the standard tools, and the bounds of its loop."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from pydantic_ai import UnexpectedModelBehavior, UsageLimits
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart

from fumehood.agents.models import Mind
from fumehood.agents.outcome import Failed
from fumehood.agents.tasks import briefing
from fumehood.agents.tasks.order import Order
from fumehood.agents.toolset import adapted
from fumehood.errors import ModelError
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import count, one_line
from fumehood.workflows import tools
from fumehood.workflows.toolkit.definition import Progress

_WINDOW, _MOST_REPEATS = 8, 4  # the same call with the same reply, among the latest
_CHARACTERS_A_TOKEN = 2  # about half of the context is for what tools have said
_PICTURE = 4000  # as characters
_DROPPED = "(Dropped to save room. Call the tool again if you need this.)"
_BROKEN_CALLS = 5
_FLEETING = re.compile(r"<<\w{8}|\w{8}>>|\d+\.\d+ ?m?s\b")  # labels' tags, and timings


class _Watched(tools.Toolbox):
    def __init__(self, box: AsyncSandbox, order: Order) -> None:
        super().__init__(
            box, [each for each in tools.STANDARD if order.vision or each.name != "browser_screenshot"]
        )
        self._order = order
        self._steps = 0
        self._latest: deque[tuple[str, str]] = deque(maxlen=_WINDOW)

    async def call(
        self, name: str, arguments: Mapping[str, Any], progress: Progress | None = None
    ) -> tools.Reply:
        if self._steps == (most := self._order.manner.max_steps):
            raise Failed(f"the model did not finish within {count(most, 'action')}; raise --max-steps")
        self._steps += 1
        shown = one_line(self.box.job.masker.text(str(next(iter(arguments.values()), ""))))
        self._order.tell(f"{name} {shown}".strip())
        reply = await super().call(name, arguments, progress)
        recorder, status = self.box._session.recorder, "failed" if reply.failed else "passed"
        content = {"remark": shown} if recorder.content else {}
        recorder.note("agent.step", step=self._steps, status=status, action=name, by="model", **content)
        self._latest.append(seen := (f"{name} {arguments}", _FLEETING.sub("", reply.text)))
        if self._latest.count(seen) >= _MOST_REPEATS and name != "check_command":  # that one is for waiting
            raise Failed(f"the model is going round in circles with {name}; try a larger model")
        return reply if self._order.vision else tools.Reply(reply.text, failed=reply.failed)


def make_room(messages: list[ModelMessage], room: int) -> None:
    """Past `room`, old replies go until half is free: a history that changes seldom can be cached."""
    said: list[Any] = [
        part
        for message in messages[1:-1]
        for part in message.parts
        if isinstance(part, ToolReturnPart | UserPromptPart)
    ]
    sizes = [len(part.content) if isinstance(part.content, str) else _PICTURE for part in said]
    if (left := sum(sizes)) > room:
        for part, size in zip(said, sizes, strict=True):
            if left > room // 2:
                part.content, left = _DROPPED, left - size


async def work(box: AsyncSandbox, mind: Mind, order: Order, prompt: str) -> str:
    """The model's last words. Raises Failed if it had to be stopped."""
    choice, room = await mind.choice(), await mind.context() * _CHARACTERS_A_TOKEN
    if "tools" not in (choice.capabilities or ("tools",)):
        raise ModelError(f"{choice} cannot call tools; choose another with --model")

    async def fitting(messages: list[ModelMessage]) -> list[ModelMessage]:
        make_room(messages, room)
        return messages

    toolbox = _Watched(box, order)
    agent = await mind.agent(
        instructions=briefing.INSTRUCTIONS,
        tools=[adapted(toolbox, each) for each in toolbox.tools.values()],
        capabilities=[ProcessHistory(fitting)],
        retries=_BROKEN_CALLS,
    )
    try:
        return str((await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output)
    except UnexpectedModelBehavior as error:
        raise Failed(f"{choice} gave no usable answer: {one_line(error.message)}") from None
