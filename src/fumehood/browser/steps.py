"""Runs a tab's actions one at a time: counted, on record, and followed by an observation."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from fumehood.browser import observation
from fumehood.browser.acting import Hands, check_seconds, check_text
from fumehood.browser.controls import Control, controls_of
from fumehood.browser.devtools import ProtocolError, checked
from fumehood.browser.frames import Frame
from fumehood.browser.helm import Helm
from fumehood.browser.observation import USUAL_CAP, Match, Observation, plain
from fumehood.browser.reading import Reading
from fumehood.browser.recording import Recording, Step
from fumehood.browser.tab import SETTLE_SECONDS, Tab
from fumehood.errors import BrowserError, FumehoodError, LimitError, StaleError, UsageError, WaitTimeout
from fumehood.gateway.clock import Clock
from fumehood.policy.browsing import BrowserRules
from fumehood.record.recorder import Recorder
from fumehood.text import one_line

_LONGEST_RECORDED = 2000


class Ledger:
    """What a sandbox's browser has used of its limits, over all its tabs and restarts."""

    def __init__(
        self, rules: BrowserRules, clock: Clock, recorder: Recorder, recording: Recording, helm: Helm
    ) -> None:
        self.helm = helm
        self.recorder = recorder
        self.recording = recording
        self.latest: Tab | None = None
        self._rules = rules
        self._clock = clock
        self._deadline = clock.now() + rules.timeout
        self._actions = 0

    def check(self) -> None:
        if self._clock.now() > self._deadline:
            raise LimitError(
                f"the browser passed its time limit of {self._rules.timeout}; set timeout under [browser]",
                "browser.timeout",
            )

    def next_action(self) -> int:
        self.check()
        if self._actions >= self._rules.max_actions:
            raise LimitError(
                f"the browser has used its {self._actions} actions; set max_actions under [browser]",
                "browser.max_actions",
            )
        self._actions += 1
        return self._actions


class _Described(msgspec.Struct):
    ref: str
    box: tuple[float, float, float, float]
    href: str


class Steps:
    def __init__(self, tab: Tab, ledger: Ledger) -> None:
        self.tab = tab
        self.hands = Hands(tab)
        self._ledger = ledger
        self._masker = tab.browser.masker
        self._dropped = ""

    async def run[T](self, action: str, work: Callable[[], Awaitable[T]], /, **arguments: object) -> T:
        """An action is on record before it is done, and is never done twice."""
        tab, ledger = self.tab, self._ledger
        async with ledger.helm.turn(tab):
            ledger.check()
            tab.check()
            shown = {name: self._shown(value) for name, value in arguments.items() if value is not None}
            step = Step(ledger.next_action(), action, shown, time.time())
            ledger.recorder.commit(
                "browser.step", step=step.number, action=action, **shown if ledger.recorder.content else {}
            )
            ledger.latest = tab.browser.acting = tab
            ledger.recording.step_began(tab, step)
            try:
                return await work()
            except FumehoodError as error:
                step.error = one_line(self._masker.text(str(error)), 500)
                error.args = (self._masker.text(str(error)),)
                raise
            finally:
                step.ended, step.url, tab.accepting = time.time(), tab.url, False
                await ledger.recording.step_ended(tab, step)
                state = {
                    "url": step.url[:_LONGEST_RECORDED] if ledger.recorder.content else tab.origin,
                    "status": tab.status,
                }
                ledger.recorder.note(
                    "browser.result", step=step.number, error=step.error, picture=step.picture, **state
                )

    def _shown(self, value: object) -> object:
        return (
            one_line(self._masker.text(value), _LONGEST_RECORDED)
            if isinstance(value, str)
            else self._masker.value(value)
        )

    async def act(
        self,
        action: str,
        work: Callable[[], Awaitable[Frame]],
        accept: bool | str = False,
        /,
        **arguments: object,
    ) -> Observation:
        tab = self.tab

        async def whole() -> Observation:
            tab.accepting, before = accept, set(tab.browser.tabs)
            try:
                reading, outcome = await tab.read(settle=await work())
            except BrowserError:
                if not tab.error or "has closed" not in str(tab.error):
                    raise
                tab.tell("This tab has closed itself; browser.pages() has the others")
                return self._compose(Reading(), USUAL_CAP, whole=False)
            if outcome == "missed":
                raise StaleError(
                    "the page moved under the pointer, so nothing was pressed. Observe the page again"
                )
            await self._aftermath(before)
            return self._compose(reading, USUAL_CAP, whole=False)

        return await self.run(action, whole, **arguments)

    async def _aftermath(self, tabs_before: set[str]) -> None:
        tab, browser = self.tab, self.tab.browser
        await tab.until(lambda: not browser.downloads.under_way, SETTLE_SECONDS)
        for target in set(browser.tabs) - tabs_before:
            with contextlib.suppress(BrowserError, KeyError):
                new = browser.tabs[target]
                await new.until(lambda new=new: new.frames.main.url.startswith("http"), 1)  # type: ignore[misc]
                tab.tell(
                    f"A new tab has opened, number {list(browser.tabs).index(target)} of browser.pages(): {new.url}"
                )

    def _compose(self, reading: Reading, cap: int | None, *, whole: bool, page: int = 1) -> Observation:
        tab, main = self.tab, self.tab.frames.main
        document, before = (main.session, main.context, main.origin), tab.seen
        lines = (
            None
            if whole or not before or before[0] != document
            else observation.changed(before[1], reading.lines)
        )
        if lines is not None and tab.url != tab.seen_url:
            tab.tell(f"The address is now {tab.url}")
        result = observation.compose(reading, lines, tab.url, tab.origin, list(tab.events), cap, page)
        tab.seen, tab.seen_url = (document, reading.lines), tab.url
        tab.events.clear()
        if reading.dropped_text != self._dropped and reading.dropped:
            recorder = self._ledger.recorder
            content = {"text": self._masker.text(reading.dropped_text)[:20_000]} if recorder.content else {}
            recorder.note("browser.dropped", origin=tab.origin, characters=dict(reading.dropped), **content)
        self._dropped = reading.dropped_text
        return result

    async def goto(self, url: str, timeout: float, *, told: bool = True) -> Observation:
        """Unless `told`, the caller drops the observation, so its events wait for the next."""
        tab = self.tab
        check_seconds(timeout)

        async def whole() -> Observation:
            await tab.navigate(url, timeout)
            reading, _ = await tab.read(settle=tab.frames.main, at_load=True)
            tab.raise_if_refused(reading.lines)
            await self._aftermath(set(tab.browser.tabs))
            result = self._compose(reading, USUAL_CAP, whole=True)
            tab.events.extend(() if told else result.events)
            return result

        return await self.run("goto", whole, url=url)

    async def back(self) -> Frame:
        history = await self.tab.call("Page.getNavigationHistory")
        entries, at = (
            checked(history.get("entries"), list[dict[str, Any]]),
            checked(history.get("currentIndex"), int),
        )
        if not 0 < at <= len(entries) or not str(entries[at - 1].get("url")).startswith("http"):
            raise BrowserError("there is no page to go back to")
        main, url = self.tab.frames.main, self.tab.frames.main.url
        await self.tab.call("Page.navigateToHistoryEntry", entryId=entries[at - 1].get("id"))
        await self.tab.until(lambda: main.loading or main.url != url, 1)
        return main

    async def observe(self, page: int, cap: int | None) -> Observation:
        async with self._ledger.helm.turn(self.tab):
            self._ledger.check()
            return self._compose((await self.tab.read())[0], cap, whole=True, page=page)

    async def wait(self, text: str | None, gone: str | None, url: str | None, timeout: float) -> Observation:
        tab = self.tab
        if text is None and gone is None and url is None:
            raise UsageError("say what to wait for: text, gone or url")
        check_seconds(timeout)
        for each in (text, gone, url):
            check_text("" if each is None else each)

        async def whole() -> Observation:
            deadline, pause = tab.browser.clock.now() + timeout, 0.01
            while True:
                reading, _ = await tab.read()
                shown = plain("\n".join(reading.lines))
                if (
                    plain(text or "") in shown
                    and (gone is None or plain(gone) not in shown)
                    and (url or "") in tab.url
                ):
                    return self._compose(reading, USUAL_CAP, whole=False)
                if tab.browser.clock.now() > deadline:
                    raise WaitTimeout(
                        f"that did not happen within {timeout:g} s; observe() shows the page as it is"
                    )
                await asyncio.sleep(pause := min(pause * 1.5, 0.2))

        return await self.run("wait", whole, text=text, gone=gone, url=url)

    async def find(self, text: str, role: str | None, most: int) -> list[Match]:
        """Matched here, after masking, so that a search cannot spell out a secret letter by letter."""
        check_text(text)
        wanted = " ".join(text.split()).casefold()
        async with self._ledger.helm.turn(self.tab):
            self._ledger.check()
            reading, _ = await self.tab.read(with_items=True)
            items = [
                (*item[:3], " ".join(item[3].split()), item[4])
                for item in reading.items
                if role in (None, item[2])
            ]
            found = [item for item in items if item[3] and wanted in item[3].casefold()] if wanted else items
            # A phrase can run across several elements of one line.
            found = (
                found
                or list(
                    {item[4]: item for item in reversed(items) if plain(wanted) in plain(item[4])}.values()
                )[::-1]
            )
            found.sort(key=lambda item: (item[2] == "text", item[3].casefold() != wanted))
            matches: dict[str, Match] = {}
            for frame, index, kind, name, line in found[:most]:
                with contextlib.suppress(ProtocolError, StaleError):
                    (each,) = await frame.call(tuple[_Described], "describe", [index])
                    box = (*await self.hands.to_top(frame, each.box[:2], None), *each.box[2:])
                    href = one_line(self._masker.text(each.href), 500)
                    matches.setdefault(
                        each.ref,
                        Match(
                            one_line(each.ref),
                            one_line(kind, 30),
                            one_line(name),
                            one_line(line, 500),
                            box,
                            href,
                        ),
                    )
            return list(matches.values())

    async def controls(self) -> list[Control]:
        async with self._ledger.helm.turn(self.tab):
            self._ledger.check()
            return await controls_of((await self.tab.read(with_items=True))[0], self._masker)

    async def count(self, selector: str) -> int:
        check_text(selector)
        async with self._ledger.helm.turn(self.tab):
            self._ledger.check()
            await self.tab.read()  # which waits for a page that is loading
            if (found := await self.tab.frames.main.call(int, "count", selector)) < 0:
                raise UsageError(f"{one_line(selector)} is not a CSS selector")
            return found

    async def close(self) -> None:
        await self._ledger.helm.wait()
        if self._ledger.latest is self.tab:
            await self._ledger.recording.last_picture(self.tab)
        await self.tab.close()
