"""One run's hands: the page that it is on, and its plain requests. Nothing here is ever tried twice."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin

from fumehood.agents import origins
from fumehood.agents.outcome import Denied, Failed
from fumehood.agents.variables import PLACEHOLDER, Values, loads
from fumehood.browser.authority import action_at
from fumehood.browser.observation import Observation
from fumehood.errors import BrowserError, RefusedError, UsageError, WaitTimeout
from fumehood.gateway.judge import Refused
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.page import AsyncPage
from fumehood.text import one_line

if TYPE_CHECKING:
    import httpx2

    from fumehood.gateway.fetch import Fetcher

_JSON_PIECE = re.compile(rf'"(?:[^"\\]|\\.)*"|{PLACEHOLDER.pattern}')


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return False
    return True


def _json_body(template: str, value: Callable[[str], str], secrets: Collection[str]) -> str:
    """A value stays one value, whatever quotes it holds."""

    def filled(piece: re.Match[str]) -> str:
        if name := piece[1]:
            return text if _is_json(text := value(name)) and name not in secrets else json.dumps(text)
        return PLACEHOLDER.sub(lambda each: json.dumps(value(each[1]))[1:-1], piece[0])

    template = template.strip("`")
    for spelling in (template, re.sub("[\u201c\u201d\u201e]", '"', template)):
        if _is_json(body := _JSON_PIECE.sub(filled, spelling)):
            return body
    raise UsageError('the body is not valid JSON; write one such as {"name": "Ada"}')


def _at(found: Any, path: str) -> Any:
    for key, index in re.findall(r"\.([^.\[]+)|\[(\d+)\]", path):
        found = found[int(index or key) if isinstance(found, list) else key]
    return found


class Driver:
    """It runs on the sandbox's own loop."""

    def __init__(self, box: AsyncSandbox, values: Values, start: str | None) -> None:
        self.box = box
        self.values = values
        self.reply: httpx2.Response | None = None  # of the latest request
        self._start = start
        self._page: AsyncPage | None = None
        self._known: set[AsyncPage] = set()
        self._fetcher: Fetcher | None = None

    @property
    def has_page(self) -> bool:
        return bool(self._start)

    async def page(self) -> AsyncPage:
        """The start is opened when a step first needs a page."""
        if self._page is None:
            if not self._start:
                raise UsageError("no page is open yet; give --url, or name an address to open first")
            await self.goto(self._start)
        assert self._page
        return self._page

    async def content(self) -> str:
        return (await (await self.page()).observe(cap=None)).content

    def absolute(self, address: str, *, from_here: bool = False) -> str:
        """A step's own path is on the site that the run started at, wherever a page has led since."""
        base = self._page._tab.frames.main.url if self._page and from_here else self._start
        is_path = address.startswith(("/", "./", "../"))
        if is_path and not base:
            raise UsageError(f"{one_line(address)} has no site to start from; give --url, or a whole address")
        try:
            return urljoin(base, address) if base and is_path else origins.with_scheme(address)
        except ValueError:
            raise UsageError(f"{one_line(address)} is not a web address; check it") from None

    async def goto(self, url: str) -> None:
        try:
            if self._page:
                await self._page.goto(url)
            else:
                self._page = await self.box.browser.open(url)
                self._known.add(self._page)
                self._start = self._start or url
        except RefusedError as error:
            raise Denied(str(error)) from None

    async def act(
        self, action: str, ref: str | None, text: str = "", secrets: Collection[str] = ()
    ) -> list[str]:
        """Returns what happened beside it: dialogs, failed requests. `secrets` are those that it may type."""
        page = await self.page()
        for name in PLACEHOLDER.findall(text):
            if name in self.box.policy.secrets and name not in secrets:
                raise Failed(f"this step does not name the secret {name}, so it cannot be typed")
        try:
            seen = await _do(page, action, ref, text)
            page._tab.raise_if_refused(seen.content.splitlines())
        except (BrowserError, UsageError, WaitTimeout) as error:
            if page._tab.error:
                raise
            raise (Denied if isinstance(error, RefusedError) else Failed)(str(error)) from None
        pages = await self.box.browser.pages()
        fresh = [each for each in pages if each not in self._known]
        self._known.update(fresh)
        self._page = fresh[-1] if fresh else page if page in pages or not pages else pages[-1]
        return seen.events

    async def leave_refusal(self) -> None:
        """A page that was refused has replaced the one before it. Go back, which sends no form again."""
        if self._page and self._page._tab.shows_gateway_reply:
            with contextlib.suppress(BrowserError):
                await self._page.back()

    async def _released(self, template: str, url: str) -> dict[str, str]:
        """The secrets that a plain step sends in an address or a body, under the rule for typing them."""
        boundary, found = self.box._session.boundary, {}
        for name, alias in self.values.secrets_in(template).items():
            arguments = {"secret": alias, "password_field": True}
            action = action_at(origins.origin_of(url) or "", permission="secret", arguments=arguments)
            try:
                await boundary.judge.permit(action, asyncio.Future(), known=[])
            except Refused as refusal:
                raise Denied(str(refusal)) from None
            found[name] = await boundary.secrets.typed(alias)
            state = boundary.judge.job.state
            state.typed[alias] = action.origin
            state.signed_in.setdefault(action.origin, set()).add(action.origin)
            boundary.judge.mark_private(action.origin)
        return found

    def filled(self, template: str) -> str:
        for name in PLACEHOLDER.findall(template):
            if name not in self.values.secrets and self.values.value(name) is None:
                raise Failed(f"nothing has been stored as {name!r}")
        return self.values.fill(template)

    async def address(self, template: str) -> str:
        """What a page or a server gave stays within its part of the address, unless it is the whole start."""
        secrets = await self._released(template, self.absolute(self.filled(template)))

        def part(match: re.Match[str]) -> str:
            if (name := match[1]) in secrets:
                return quote(secrets[name], safe="")
            value = self.values.value(name) or ""
            return quote(value) if name in self.values.stored and match.start() else value

        return self.absolute(PLACEHOLDER.sub(part, template))

    async def request(self, method: str, address: str, body: str) -> httpx2.Response:
        from fumehood.gateway.fetch import Fetcher

        session, url = self.box._session, await self.address(address)
        self.filled(body)
        secrets = await self._released(body, url)
        sent = body and _json_body(
            body, lambda name: secrets.get(name) or self.values.value(name) or "", secrets
        )
        self._fetcher = self._fetcher or Fetcher(session.boundary.gateway, session.guest.background)
        try:
            self.reply = await self._fetcher.send(method.upper(), url, sent or None)
        except RefusedError as error:
            raise Denied(str(error)) from None
        return self.reply

    def from_reply(self, path: str) -> object:
        """By a path such as $.items[0].id."""
        assert self.reply is not None
        try:
            text = self.reply.text.removeprefix("\ufeff")
            if isinstance(found := _at(loads(text), path), dict | list):
                found = _at(json.loads(text), path)  # within these, a number must stay one
        except ValueError, LookupError, TypeError, RecursionError:
            raise Failed(f"the reply is not JSON with {one_line(path)} in it") from None
        return self.box.job.masker.value(found)


async def _do(page: AsyncPage, action: str, ref: str | None, text: str) -> Observation:
    if action == "press":
        return await page.press(text, ref)
    if action == "scroll":
        return await page.scroll(ref)
    if action == "back":
        return await page.back()
    if action == "wait":
        await asyncio.sleep(0 if text else 1)
        return await (page.wait(text) if text else page.observe())
    if ref is None:
        raise UsageError(f"{action} needs the ref of a control")
    if action in ("click", "confirm"):
        return await page.click(ref, accept=action == "confirm" and (text or True))
    if action in ("check", "uncheck"):
        return await page.check(ref, action == "check")
    if action in ("fill", "select"):
        return await (page.fill if action == "fill" else page.select)(ref, text)
    if action == "hover":
        return await page.hover(ref)
    raise UsageError(f"{one_line(action)} is not an action")
