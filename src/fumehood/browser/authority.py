"""The browser's side of each decision: it adds context to the gateway's, and asks for its own permissions."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from fumehood.errors import BrowserError, RefusedError, UsageError
from fumehood.gateway.judge import Judge, Refused
from fumehood.gateway.secrets import Secrets
from fumehood.policy import hosts
from fumehood.policy.actions import Action, PageContext
from fumehood.policy.model import Policy
from fumehood.policy.rules import browser as rules
from fumehood.policy.services import REFERENCE
from fumehood.record.masker import Masker

if TYPE_CHECKING:
    from fumehood.browser.frames import Frame
    from fumehood.browser.tab import Tab

_MOST_EXPECTED = 2000
_NEWS_SECONDS = 0.25  # the browser's word of a request races with the request itself
_PICTURE_SECONDS = 2


def action_at(origin: str, **fields: Any) -> Action:
    """An origin that is not a web origin, such as a data: page's, is one that no rule names."""
    try:
        parts = urlsplit(origin)
        host, port = hosts.parse_authority(parts.netloc, hosts.WEB_PORTS[parts.scheme])
    except ValueError, KeyError:
        return Action(
            kind="browser",
            compartment="browser",
            scheme="https",
            host="no-origin.invalid",
            port=443,
            **fields,
        )
    return Action(kind="browser", compartment="browser", scheme=parts.scheme, host=host, port=port, **fields)


class Authority:
    def __init__(
        self,
        judge: Judge,
        policy: Policy,
        secrets: Secrets,
        is_inside: Callable[[str, int], bool],
        keep: Callable[[str, bytes], str],
    ) -> None:
        """`keep` stores a picture with the run, and returns its path."""
        self.login = ""  # whose saved login this browser has
        self.typed = Masker()  # of the secrets that have been typed
        self._judge = judge
        self._policy = policy
        self.secrets = secrets
        self._is_inside = is_inside
        self._keep = keep
        self._expected: dict[tuple[str, str], tuple[Tab, Frame | None, str]] = {}
        self._news = asyncio.Event()
        self._pictures: dict[str, bytes | None] = {}  # by tab, from just before its last action
        self._tabs: dict[str, Tab] = {}
        judge.describe, judge.illustrate = self._describe, self._illustrate

    def expect(self, tab: Tab, event: dict[str, Any]) -> None:
        request = event["request"]
        self._expected.pop(key := (request["method"], request["url"][:4096]), None)
        self._expected[key] = tab, tab.frames.all.get(event.get("frameId", "")), str(event.get("type"))
        if len(self._expected) > _MOST_EXPECTED:
            del self._expected[next(iter(self._expected))]
        self._news.set()

    def _context(self, tab: Tab, frame: Frame | None, resource: str = "") -> PageContext:
        self._tabs[tab.session] = tab
        return PageContext(
            tab.origin,
            frame.origin if frame else "",
            resource,
            bool(frame and frame.takes_payment),
            self.login,
            tab.session,
        )

    async def _describe(self, action: Action) -> Action:
        """A request that the browser does not account for has no context, and so none of the exceptions."""
        key = action.method, (action.origin + action.target)[:4096]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if action.upgrade else _NEWS_SECONDS):
                while key not in self._expected:
                    self._news.clear()
                    await self._news.wait()
        known = self._expected.pop(key, None)
        return replace(action, page=self._context(*known)) if known else action

    async def before_submitting(self, tab: Tab) -> None:
        """A page that is waiting to navigate cannot be photographed, so an approval's picture is taken first."""
        if self._judge.can_ask and not self._is_free(action_at(tab.origin)):
            probe = replace(action_at(tab.origin), kind="http", method="POST", target="/")
            may_ask = (
                any(frame.takes_payment for frame in tab.frames.all.values())
                or not self._judge.preview(probe).allowed
            )
            self._pictures[tab.session] = await self._picture(tab) if may_ask else None

    async def _picture(self, tab: Tab) -> bytes | None:
        with contextlib.suppress(BrowserError, TimeoutError):
            async with asyncio.timeout(_PICTURE_SECONDS):
                return await tab.safe_picture(dots=True)
        return None

    async def _illustrate(self, action: Action) -> Action:
        if not action.page or action.page.screenshot or not (tab := self._tabs.get(action.page.tab)):
            return action
        picture = self._pictures.get(tab.session) if tab.frames.main.loading else await self._picture(tab)
        return (
            replace(action, page=replace(action.page, screenshot=self._keep("approval", picture)))
            if picture
            else action
        )

    def forget(self, tab: Tab) -> None:
        self._tabs.pop(tab.session, None)
        self._pictures.pop(tab.session, None)

    def _is_free(self, action: Action) -> bool:
        return (
            self._is_inside(action.host, action.port) and action.origin not in self._judge.job.state.signed_in
        )

    async def permit(
        self, permission: str, tab: Tab, frame: Frame | None, origin: str = "", **arguments: Any
    ) -> None:
        """For what only the browser does: "upload", "download", "clipboard", "script" and "secret"."""
        action = action_at(
            origin or (frame.origin if frame else ""),
            permission=permission,
            arguments=arguments,
            page=self._context(tab, frame),
        )
        if permission != "secret" and self._is_free(action):
            return
        try:
            await self._judge.permit(action, asyncio.get_running_loop().create_future(), known=[])
        except Refused as refusal:
            raise RefusedError(str(refusal)) from None

    def secret_named(self, text: str) -> str | None:
        """Other text in double braces is just text, as in a template that the agent is editing."""
        names = [name for name in re.findall(REFERENCE, text) if name in self._policy.secrets]
        if names and not re.fullmatch(REFERENCE, text):
            raise UsageError("a secret is typed alone, with no other text")
        return names[0] if names else None

    async def release(
        self, name: str, tab: Tab, frame: Frame, *, is_password: bool
    ) -> tuple[str, dict[str, object]]:
        """The text to type, and what the page's side must check again as it types."""
        origin, secret = frame.origin, self._policy.secrets[name]
        await self.permit("secret", tab, frame, secret=name, password_field=is_password)
        text = await self.secrets.typed(name)
        self.typed.add(text)
        self._signed_in_at(origin, tab)
        self._judge.job.state.typed[name] = action_at(origin).origin
        return text, {"origin": origin, "any_field": secret.totp or secret.field == "any"}

    def _signed_in_at(self, origin: str, tab: Tab) -> None:
        came_from = [action_at(each) for each in reversed((*tab.origins, tab.origin))]
        self.signed_in(rules.signed_in_with(self._policy, action_at(origin), came_from))

    def is_inside(self, origin: str) -> bool:
        action = action_at(origin)
        return self._is_inside(action.host, action.port)

    def owner_types(self, tab: Tab, origin: str) -> None:
        """Whatever the owner types may be a password, so it counts as a sign-in."""
        if action_at(origin).origin in self._judge.job.state.scripted:
            raise RefusedError(
                f"the agent has run script on {origin}, which could be waiting for what you type"
            )
        self._signed_in_at(origin, tab)

    def signed_in(self, origins: list[str]) -> None:
        """These belong to one login: they are private from now on, and may pass data among themselves."""
        for origin in origins:
            self._judge.job.state.signed_in.setdefault(origin, set()).update(origins)
            self._judge.mark_private(origin)
