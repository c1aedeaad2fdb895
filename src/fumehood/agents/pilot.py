"""Does one step in English: by replaying what worked before, and by the model from where that no longer fits."""

import functools
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from fumehood.agents import attached, cache, menu, origins, prompts, sight
from fumehood.agents.cache import Entry, Move
from fumehood.agents.driver import Driver
from fumehood.agents.forms import Form
from fumehood.agents.models import Mind
from fumehood.agents.outcome import Denied, Failed, Judge, Verdict
from fumehood.agents.sight import Target
from fumehood.browser.controls import Control
from fumehood.browser.observation import LEAST_CAP, USUAL_CAP
from fumehood.errors import BrowserError, ContextError, ModelError, UsageError
from fumehood.media import Media
from fumehood.text import count, one_line
from fumehood.workflows.toolkit.output import labelled

if TYPE_CHECKING:
    from pydantic_ai.messages import UserContent

_HISTORY = 8  # actions
_REPLY_TOKENS, _OTHER_TOKENS = 512, 1200  # beside the page
_MOST_IN_VAIN = 3
_MOST_REPEATS = {"wait": 10, "scroll": 5, "press": 5}  # of these a page may show nothing
_MOST_STORED = 100
Report = Callable[[str, str, Judge, bool], Awaitable[None]]  # action, remark, who chose it, whether it worked


class Allowance:
    """The actions that a model may still take, over all the steps of a run."""

    def __init__(self, most: int) -> None:
        self.most = self.left = most

    def take(self) -> None:
        if not self.left:
            raise Failed(f"the model did not finish within {count(self.most, 'action')}; raise --max-steps")
        self.left -= 1


class Pilot:
    def __init__(
        self, driver: Driver, mind: Mind, step: Form, allowance: Allowance, report: Report, media: Media
    ) -> None:
        self.by: Judge = "cache"
        self.task = driver.values.fill(step.text, stored=False)  # stored values came from outside
        self.was_refused = False  # then its other actions are not the whole step
        self._driver = driver
        self._mind = mind
        self._media = media
        self._step = step
        self._allowance = allowance
        self._report = report
        self._moves: list[Move] = []
        self._history: list[str] = []
        self._tried: Counter[tuple[object, ...]] = Counter()
        self._latest: tuple[object, ...] = ()
        self._in_vain = 0
        self._part = 1  # of a page that is cut
        self._found = ""
        self._cap = USUAL_CAP

    async def run(self, known: Entry | None) -> tuple[Entry, str]:
        """What to keep for the next run, and the summary."""
        driver = self._driver
        written = driver.values.fill(self._step.text, lambda name: f"{{{{{name}}}}}", stored=False)
        if not driver.has_page and (named := origins.addresses_in(written)):
            await driver.goto(await driver.address(named[0]))
        before = await driver.content()
        if known and (change := await self._replay(known, before)) is None:
            unchanged = sight.fingerprint(await driver.content()) == known.page
            return known, known.summary if unchanged else f"Replayed {count(len(known.moves), 'action')}."
        if known:
            try:
                await self._mind.choice()
            except ModelError as error:
                raise Failed(f"{change}, and nothing can repair the step: {error}") from None
        self.by = "model"
        summary, proof = await self._steer()
        after, url = await driver.content(), (await driver.page()).url
        return cache.entry_of(self._moves, url, before, after, proof, summary), summary

    async def _replay(self, known: Entry, before: str) -> str | None:
        """Says what has changed, if anything has. An action that fails is a failure, and is not repaired."""

        async def ended_well() -> None:
            content = await self._driver.content()
            cache.check_end(known, self.task, (await self._driver.page()).url, before, content)

        for move in known.moves:
            try:
                ref, text = await sight.eventually(functools.partial(self._recognise, move))
            except Failed as change:
                return str(change)
            self._count(
                self._attempt(move, await self._driver.content())
            )  # so that a repair does not redo it
            if problem := await self._make(move, ref, text):
                raise Failed(problem)
        try:
            await sight.eventually(ended_well)
        except Failed as change:
            return str(change)
        return None

    async def _recognise(self, move: Move) -> tuple[str | None, str]:
        if move.action == "store":
            return None, cache.read_again(move, await self._driver.content())
        if cache.is_relative(self.task) and sight.fingerprint(await self._driver.content()) != move.page:
            raise Failed("the page is not as it was when the model chose from it")
        controls = await (await self._driver.page()).controls() if move.target else []
        return move.target.find(controls).ref if move.target else None, move.text

    async def _make(self, move: Move, ref: str | None, text: str) -> str | None:
        """Does it once, and says what went wrong, if anything did."""
        driver, values, problem, events = self._driver, self._driver.values, None, list[str]()
        try:
            if move.action == "store":
                self._store(move.key, text)
            elif move.action == "goto":
                await driver.goto(driver.absolute(values.fill(text), from_here=True))
            else:
                secrets = values.secrets_in(self._step.text).values()
                events = await driver.act(move.action, ref, values.fill(text), secrets)
            self._moves.append(move)
        except (Failed, UsageError) as error:
            self.was_refused |= isinstance(error, Denied)
            problem = str(error)
        except BrowserError as error:
            (await driver.page())._tab.check()
            problem = str(error)
        what = " ".join(filter(None, (str(move.target or move.key), text and repr(one_line(text, 200)))))
        self._remember(f"{move.action} {what}: {'; '.join([problem or 'ok', *events[-3:]])}")
        remark = "; ".join(filter(None, (values.shown(what), problem)))
        await self._report(move.action, remark, self.by, problem is None)
        self._part = 1
        return problem

    def _store(self, key: str, text: str) -> None:
        values = self._driver.values
        if not re.fullmatch(r"[\w.-]{1,64}", key) or len(values.stored) >= _MOST_STORED:
            raise Failed("store needs a key of letters and digits")
        # Later steps trust what the owner and earlier steps have named, so a page cannot have it replaced.
        is_ours = key in self._step.stores or any(each.key == key for each in self._moves)
        if not is_ours and (key in values.variables or key in values.stored):
            raise Failed(f"{key} is taken; choose another key")
        values.stored[key] = text

    def _remember(self, line: str) -> None:
        self._history.append(one_line(line, 400))

    async def _steer(self) -> tuple[str, str]:
        """The summary, and the model's proof."""
        self._cap = max(
            LEAST_CAP, min(USUAL_CAP, (await self._mind.context() - _REPLY_TOKENS - _OTHER_TOKENS) * 2)
        )
        while True:
            content = await self._driver.content()
            controls = await (await self._driver.page()).controls()
            answer = await self._next(controls)
            action, text = answer["action"], str(answer.get("text", ""))
            missing = [key for key in self._step.stores if not any(each.key == key for each in self._moves)]
            if action == "fail":
                raise Verdict(one_line(text, 2000) or "the model gave up")
            if action == "done" and not missing:
                return one_line(text, 4000), str(answer.get("proof", ""))[:200]
            self._allowance.take()
            if action == "done":
                self._waste(f"done: not yet. First store {missing[0]!r}")
            else:
                await self._take(answer, controls, content)

    async def _take(self, answer: dict[str, Any], controls: list[Control], content: str) -> None:
        action, text, ref = answer["action"], str(answer.get("text", "")), answer.get("ref") or None
        control = next((each for each in controls if each.ref == ref), None)
        if ref and not control and action in prompts.ON_CONTROLS:
            return self._waste(f"{action} {ref}: the page has no such control")
        target = Target.of(control, controls) if control else None
        move = Move(
            action, target, text, str(answer.get("key", "")) * (action == "store"), sight.fingerprint(content)
        )
        attempt = self._attempt(move, content)
        most = _MOST_REPEATS.get(action, 1 if attempt == self._latest else 2)
        if self._tried[attempt] >= (1 if text == "Enter" and attempt == self._latest else most):
            return self._waste(
                f"{action} {target or ''}: not repeated, as you did that here already. Do the next thing"
            )
        self._count(attempt)
        if action in ("more", "find"):
            return await self._look(action, text)
        move.label = cache.label_of(text, self.task, content) if action == "store" else None
        if await self._make(move, control.ref if control else None, text):
            await self._driver.leave_refusal()
        return None

    def _attempt(self, move: Move, content: str) -> tuple[object, ...]:
        return move.action, move.target, move.text, move.key, sight.fingerprint(content), self._part

    def _count(self, attempt: tuple[object, ...]) -> None:
        self._tried[attempt] += 1
        self._latest = attempt

    def _waste(self, line: str) -> None:
        self._in_vain += 1
        if self._in_vain >= _MOST_IN_VAIN:
            raise Failed(
                f"the model is going round in circles ({one_line(line)}); split the step, or try a larger model"
            )
        self._remember(line)

    async def _look(self, action: str, text: str) -> None:
        if action == "more":
            self._part += 1
        else:
            matches = await (await self._driver.page()).find(text, most=8)
            self._found = "\n".join(dict.fromkeys(each.line for each in matches)) or "Nothing matches."
        self._remember(f"{action} {text}")
        await self._report(action, one_line(text), self.by, True)

    async def _next(self, controls: list[Control]) -> Any:
        while True:
            try:
                return await self._ask(controls)
            except ContextError:
                if self._cap <= LEAST_CAP:
                    raise
                self._cap, self._part = max(LEAST_CAP, self._cap // 2), 1

    async def _ask(self, controls: list[Control]) -> Any:
        page = await self._driver.page()
        # The menu has no place for values that are stored or attached.
        if (await self._mind.choice()).is_tiny and not (
            self._step.stores
            or self._driver.values.stored
            or self._media.attachments
            or self._media.choices.vision
        ):
            content = await self._driver.content()
            return await menu.next_action(self._mind, self.task, page.url, content, controls, self._moves)
        try:
            seen = await page.observe(self._part, cap=self._cap)
        except UsageError:  # past the last part
            self._part = 1
            seen = await page.observe(cap=self._cap)
        text = re.sub(
            r"observe\(page=\d+\) has more, and find\(text\)", "Use more for the next; find", seen.text
        )
        found, self._found = (
            self._found and labelled(self._found, "the search of the page", cap=self._cap // 4),
            "",
        )
        steer = None
        if (await self._mind.choice()).provider == "ollama":
            listed = set(re.findall(r"\]\((\w+)", text + found))
            shown = [each for each in controls if each.ref in listed]
            steer = prompts.possible(shown, self._step.stores, is_cut=seen.pages > 1)
        await self._media.look(page)
        parts = attached.content(self._media, await self._mind.choice()) + self._prompt([text, found])
        return await self._mind.ask(
            prompts.INSTRUCTIONS, parts, prompts.ACTION, steer=steer, most_tokens=_REPLY_TOKENS
        )

    def _prompt(self, page: list[str]) -> list[UserContent]:
        """The task stands last, where a small model heeds it. All else is labelled with its source."""
        stored = "\n".join(
            f"{key} = {one_line(value, 300)}" for key, value in self._driver.values.stored.items()
        )
        done = "\n".join(self._history[-_HISTORY:])
        parts = [
            *page,
            stored and f"Stored values:\n{labelled(stored, 'earlier pages and replies', cap=self._cap // 4)}",
            done
            and f"Your latest actions:\n{labelled(done, 'the pages that they were made on', cap=self._cap // 2)}",
            f"Task: {self.task}",
        ]
        return [each for each in parts if each]
