"""What an owner and a node say to each other, beside the server's API."""

from typing import Any, NamedTuple

import msgspec

from fumehood.agents.forms import Form
from fumehood.agents.variables import Variable
from fumehood.browser.logins import Login
from fumehood.policy.actions import Spent, State
from fumehood.policy.model import Policy
from fumehood.record.store import Run
from fumehood.saved.templates import Name


class Card(NamedTuple):
    """How to reach a node. It travels through Ray, so only a holder of Ray's token gets it."""

    url: str
    authority: str  # of its certificate, as PEM
    key: str
    store: str
    tunnel: int  # a port, beside the url's

    def token(self, tenant: str) -> str:
        return f"{self.key}.{tenant}"


class Terms(msgspec.Struct):
    """A policy."""

    document: dict[str, Any]
    source: str
    base: str

    @classmethod
    def of(cls, policy: Policy) -> Terms:
        return cls(policy._document, policy.source, policy.base)

    def policy(self) -> Policy:
        return Policy.__new__(Policy)._fill(self.document, self.source, self.base)


class Caps(msgspec.Struct):
    """What holds a tenant of `serve --fleet` after the start."""

    commands: dict[str, Any]  # as [limits.command]
    snapshots: int
    idle: float


class Presence(msgspec.Struct):
    owner: str
    lease: float
    frozen: bool


class Legacy(msgspec.Struct):
    """What a job has seen, spent and perhaps sent, which a replacement must not start without."""

    private: set[str]
    nearby: set[str]
    spent: dict[str, Spent] = {}
    unknown: dict[str, dict[str, str]] = {}

    @classmethod
    def of(cls, state: State) -> Legacy:
        spent = {place: msgspec.structs.replace(each, calls=0) for place, each in state.spent.items()}
        return cls(state.private, state.nearby, spent, state.unknown)

    def bequeath(self, state: State) -> None:
        state.private |= self.private
        state.nearby |= self.nearby
        state.spent |= self.spent
        state.unknown |= self.unknown


class Ticket(msgspec.Struct):
    """A new sandbox."""

    presence: Presence
    policy: Terms
    narrow: list[Terms]
    flags: dict[str, Any]
    secrets: dict[str, str]
    title: str
    attended: bool
    project: bool
    warm: int
    idle: float | None
    caps: Caps | None
    template: Name | None  # the owner's own, whoever has given that name to another since
    lands_in: list[str]
    login: Login | None
    recovery: dict[str, Any] | None  # for the record of a replacement
    legacy: Legacy | None


class Piece(msgspec.Struct):
    """A run as it stands, and its events from number `after` + 1."""

    run: Run
    after: int
    lines: list[bytes]

    @property
    def is_last(self) -> bool:
        return self.run.ended is not None and self.after + len(self.lines) >= self.run.events


class Beat(msgspec.Struct):
    """Renews the owner's lease, and asks for the events that it lacks."""

    presence: Presence
    have: dict[str, int]
    late: float  # for how long the owner has been trying; that much of the lease is used up


class Erasure(msgspec.Struct):
    stamp: str  # tells it from an earlier one of the same tenant


class Assignment(msgspec.Struct):
    """A Markdown test, to be run beside its sandbox."""

    title: str
    test: str
    steps: list[Form]
    variables: dict[str, Variable]
    aliases: dict[str, str]
    url: str | None
    identity: str
    seconds: float
    max_steps: int
    model: dict[str, Any]
    cache: bool
