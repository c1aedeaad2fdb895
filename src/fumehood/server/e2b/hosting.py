"""What the adapter keeps with each of its sandboxes."""

import asyncio
import base64
import hashlib
import hmac
import os
import secrets
import time

import msgspec
from starlette.datastructures import QueryParams

from fumehood.errors import FumehoodError, HostError
from fumehood.sandbox.remote.wire import Order
from fumehood.sandbox.watchdog import resources_for
from fumehood.server.e2b.code import Contexts
from fumehood.server.e2b.commands import Commands
from fumehood.server.e2b.files import Files
from fumehood.server.e2b.network import Rules
from fumehood.server.e2b.ports import Ports
from fumehood.server.e2b.watching import Watchers
from fumehood.server.e2b.wire import Json, stamp, unsupported
from fumehood.server.narrowing import narrowed
from fumehood.server.registry import Hosted
from fumehood.server.tokens import Tokens

# The SDKs choose what to ask for by it. Later versions add file metadata, which they now refuse themselves.
_ENVD_VERSION = "0.6.1"


def same(given: str | None, wanted: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), wanted.encode())


class Key:
    """Opens one sandbox, for as long as the tenant's token that it was given for is good."""

    def __init__(self, tokens: Tokens, given_for: str) -> None:
        self.secret = secrets.token_hex(24)
        self.label = secrets.token_hex(16)  # in a host name, which is passed around; it opens ports alone
        self._tokens, self._given_for = tokens, given_for

    def check(self) -> None:
        self._tokens.identify(self._given_for)

    def has_signed(self, query: QueryParams, operation: str) -> bool:
        parts = [query.get("path", ""), operation, query.get("username", ""), self.secret]
        if until := query.get("signature_expiration"):
            if not (until.isdecimal() and len(until) < 20 and int(until) >= time.time()):
                return False
            parts.append(until)
        digest = hashlib.sha256(":".join(parts).encode(errors="replace")).digest()
        return same(query.get("signature"), "v1_" + base64.b64encode(digest).decode().rstrip("="))


class Adapted:
    def __init__(
        self, hosted: Hosted, template: str, metadata: dict[str, str], rules: Rules, order: Order
    ) -> None:
        self.order = order  # for its forks
        self.pauses_at_the_end = False
        self.hosted = hosted
        self.box = box = hosted.box
        self.template, self.metadata, self.rules = template, metadata, rules
        self.started = self.ends = time.time()
        self.keys: dict[str, Key] = {}  # by the id of the token that each was given for
        self.commands, self.files, self.watchers = Commands(box), Files(box), Watchers(box)
        self.contexts, self.ports = Contexts(box), Ports(box, rules.mask_request_host)
        self._timer: asyncio.TimerHandle | None = None
        box._session.guest.at_end(self._stop_timer)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def end_in(self, seconds: float) -> None:
        self._stop_timer()
        self.ends = time.time() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._time_is_up)

    def _time_is_up(self) -> None:
        if self.box.is_paused:
            return
        if self.pauses_at_the_end:
            self.box._session.guest.background(self._pause_or_end())
        else:
            self.hosted.end("the sandbox reached the timeout that its client had set")

    async def _pause_or_end(self) -> None:
        try:
            await self.box.pause()
        except FumehoodError as error:
            self.hosted.end(f"the sandbox reached its timeout, and could not be paused: {error}")

    @property
    def state(self) -> str:
        return "paused" if self.box.is_paused else "running"

    @property
    def is_public(self) -> bool:
        return self.rules.allow_public_traffic is not False

    def check_stores_memory(self, aim: str) -> None:
        try:
            self.box._session.memory.check()
        except HostError as error:
            place = " in the tenant's policy" * (self.box.policy.isolation == "process")
            raise unsupported(f"{aim} this sandbox", f"{error}{place}") from None

    def set_rules(self, rules: Rules) -> None:
        """They take the place of the client's earlier ones. The tenant's policy is always decided too."""
        session = self.box._session
        _, narrow = narrowed(self.box.policy, {"network": (network := rules.network())})
        session.recorder.commit("network.narrowed", network=network)
        session.boundary.judge.policies = (self.box.policy, *narrow)
        # Who may reach its ports is not a rule for the way out, so an update that is silent leaves it alone.
        public = (self.rules if rules.allow_public_traffic is None else rules).allow_public_traffic
        self.rules = msgspec.structs.replace(
            rules, allow_public_traffic=public, mask_request_host=self.rules.mask_request_host
        )

    def described(self) -> Json:
        limits, resources = self.box.policy.limits, resources_for(self.box.policy)
        return {
            "sandboxID": self.hosted.id,
            "templateID": self.template,
            "clientID": "fumehood",
            "envdVersion": _ENVD_VERSION,
            "state": self.state,
            "startedAt": stamp(self.started),
            "endAt": stamp(self.ends),
            "expiresAt": None,
            "pausedRetentionSeconds": None,
            "lifecycle": {"onTimeout": "pause" if self.pauses_at_the_end else "kill", "autoResume": False},
            "cpuCount": max(round(limits.cpus or len(os.sched_getaffinity(0))), 1),
            "memoryMB": resources.memory >> 20,
            "diskSizeMB": limits.disk >> 20,
            "metadata": self.metadata,
            "allowInternetAccess": self.rules.allow_internet_access,
            "network": self.rules.shown(),
        }
