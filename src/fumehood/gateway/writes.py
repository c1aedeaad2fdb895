"""Follows a write to its outcome. One whose outcome is unknown is remembered, and never sent again by us."""

import hashlib
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

from fumehood.gateway.judge import Judge, Passage
from fumehood.policy.actions import Action

_MOST_REMEMBERED = 100_000
# Whoever makes requests on the owner's side can hear of each write among them, just before it is sent.
follower: ContextVar[Callable[[Action, Write], None] | None] = ContextVar("follower", default=None)


class Write:
    def __init__(self, judge: Judge, passage: Passage) -> None:
        self._judge = judge
        self._action = action = passage.action
        self._body = hashlib.sha256(action.payload.body if action.payload else b"")
        self._unknown = judge.job.state.unknown
        self._key = ""
        self._settled = False
        self.status: int | None = None  # once its outcome is known

    def idempotency_key(self, own: str) -> str:
        """The key that this write went with before, so that the server knows it again."""
        earlier = (
            self._unknown.get(self._action.line, {}).get(self._body.hexdigest())
            if self._action.payload
            else None
        )
        self._key = earlier or own or os.urandom(16).hex()
        return self._key

    def streamed(self, data: bytes) -> None:
        self._body.update(data)

    def in_doubt(self, *_: object) -> None:
        """Also while it is still under way, if its sender has given up and may try again."""
        if not self._settled and len(self._unknown) < _MOST_REMEMBERED:
            self._unknown.setdefault(self._action.line, {})[self._body.hexdigest()] = self._key

    def answered(self, status: int) -> None:
        if status in (502, 504):  # a proxy in between has lost the answer
            return
        self._settled, self.status = True, status
        bodies = self._unknown.get(self._action.line, {})
        bodies.pop(self._body.hexdigest(), None)
        if not bodies:
            self._unknown.pop(self._action.line, None)
        self._judge.report("outcome", self._action, outcome="answered", status=status)

    def __enter__(self) -> Self:
        if follow := follower.get():
            follow(self._action, self)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._settled:
            self.in_doubt()
            self._judge.report("outcome", self._action, outcome="unknown")
