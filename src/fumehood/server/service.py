"""What every route of the server has at hand."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator

from starlette.requests import HTTPConnection

from fumehood.errors import QuotaError
from fumehood.sandbox.remote.wire import Right
from fumehood.sandbox.runs import open_store
from fumehood.server.registry import Registry
from fumehood.server.settings import Settings
from fumehood.server.tokens import Caller, Tokens

_SPARE = 16
_HOLD = "fumehood.hold"
_ALWAYS_HELD = 64 << 10  # so that stopping and answering work with the quota used up


def hold(request: HTTPConnection, size: int) -> None:
    """Count bytes that a request keeps in memory against its tenant's quota, until it has been answered."""
    if count := request.scope.get(_HOLD):  # a webhook's has no tenant yet
        count(size)


class Service:
    def __init__(self, settings: Settings, owners_token: str) -> None:
        self.settings = settings
        self.store = open_store()
        self.home = self.store.home
        self.tokens = Tokens(self.home, owners_token)
        settings.token_holders = self.tokens.holders
        self.registry = Registry(settings, self.home)
        self.requests: Counter[str] = Counter()  # by tenant, under way
        self.buffered: Counter[str] = Counter()  # by tenant, their bytes in memory
        self.working = 0  # of those, the ones that a shutdown waits for

    def caller(self, request: HTTPConnection, *any_of: Right) -> Caller:
        """By the bearer token. A front that has its token elsewhere calls `tokens.identify`."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        caller = self.tokens.identify(token.strip() if scheme.lower() == "bearer" else None)
        if any_of:
            caller.need(*any_of)
        return caller

    def end_orphans(self) -> None:
        """A token is checked when a request begins, and a command that it began could run on for an hour."""
        stands = functools.cache(self.tokens.still_stands)
        for tenant in self.registry.places:
            for hosted in self.registry.every(tenant):
                if hosted.callers and not any(map(stands, hosted.callers)):
                    hosted.end("the sandbox's token has expired, or was revoked")

    @contextlib.contextmanager
    def counted(
        self, request: HTTPConnection, tenant: str, *, only_waits: bool = False, frees: bool = False
    ) -> Iterator[None]:
        """A request that `frees` ends others, so it is served even when they have used up the quota."""
        terms, held = self.settings.tenant(tenant), 0

        def count(size: int) -> None:
            nonlocal held
            if held + size > _ALWAYS_HELD and self.buffered[tenant] + size > terms.max_buffered:
                raise QuotaError(
                    f"{tenant}'s requests fill its quota of {terms.max_buffered} in memory; send less at once"
                )
            held += size
            self.buffered[tenant] += size

        request.scope[_HOLD] = count
        if self.requests[tenant] >= (most := terms.max_requests) + frees * _SPARE:
            raise QuotaError(f"{tenant} has its quota of {most} requests under way; wait for some to end")
        self.requests[tenant] += 1
        self.working += not only_waits
        try:
            yield
        finally:
            self.requests[tenant] -= 1
            self.buffered[tenant] -= held
            self.working -= not only_waits
