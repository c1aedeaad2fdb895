"""The routes for the chat."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query

from fumehood.agents.conversation import Conversation, Event
from fumehood.dashboard.replies import Reply
from fumehood.errors import FumehoodError
from fumehood.policy.model import Policy
from fumehood.threads import offload


class Chat:
    """One conversation at a time. It outlasts the page, and starts with the first question."""

    def __init__(self, policy: Callable[[], Policy], flags: dict[str, Any]) -> None:
        self._policy = policy
        self._flags = flags
        self._talk: Conversation | None = None
        self._events: list[Event] = []
        self._following: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()

    @property
    def runner(self) -> str | None:
        is_open = self._talk and self._talk.box.is_open
        return next((each.text for each in self._events if each.type == "runner" and is_open), None)

    async def state(self, run: str, after: int) -> dict[str, object]:
        """The events since `after`, if the page has the same `run`; or else all."""
        if talk := self._talk:
            events = self._events[after if run == talk.id else 0 :]
            return {"run": talk.id, "busy": talk.busy, "events": events, "runner": self.runner}
        idle: dict[str, object] = {"run": None, "busy": False, "events": []}
        try:
            return idle | {"services": list((await offload(self._policy)).services)}
        except FumehoodError as error:
            return idle | {"problem": str(error)}

    async def send(self, question: str) -> None:
        async with self._changing:
            if not (self._talk and self._talk.box.is_open):
                await (talk := Conversation(await offload(self._policy), title="chat", **self._flags)).start()
                self._talk, self._events = talk, []
                self._following = asyncio.create_task(_follow(talk, self._events))
            await self._talk.send(question)

    async def interrupt(self) -> None:
        if self._talk:
            await self._talk.interrupt()

    async def close(self) -> None:
        async with self._changing:
            if self._talk:
                await self._talk.close()
            self._talk, self._events = None, []


async def _follow(talk: Conversation, events: list[Event]) -> None:
    async for event in talk.events():
        events.append(event)


def chat_routes(policy: Callable[[], Policy], flags: dict[str, Any]) -> APIRouter:
    """The policy and the flags come from the command line. The page can name neither."""
    chat = Chat(policy, flags)

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        yield
        await chat.close()

    router = APIRouter(prefix="/chat", lifespan=lifespan)

    @router.get("")
    async def state(run: str = "", after: Annotated[int, Query(ge=0)] = 0) -> Reply:
        return Reply(await chat.state(run, after))

    @router.get("/runner")
    async def runner() -> Reply:
        return Reply({"runner": chat.runner})

    @router.post("")
    async def send(question: Annotated[str, Body(embed=True)]) -> Reply:
        await chat.send(question)
        return Reply({})

    router.add_api_route("/interrupt", chat.interrupt, methods=["POST"])
    router.add_api_route("/close", chat.close, methods=["POST"])
    return router
