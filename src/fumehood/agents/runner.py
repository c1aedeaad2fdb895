"""Runs one plan's steps in a sandbox that has started, and says how it went."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from fumehood.agents import cache, forms, plain, prompts
from fumehood.agents.attached import Wanted
from fumehood.agents.bounds import bounded
from fumehood.agents.cache import Cache
from fumehood.agents.choice import Choice
from fumehood.agents.driver import Driver
from fumehood.agents.forms import Form
from fumehood.agents.models import Mind, ModelOptions
from fumehood.agents.outcome import Failed, Judge, RunResult, Step, Verdict
from fumehood.agents.pilot import Allowance, Pilot
from fumehood.agents.plan import Plan
from fumehood.errors import FumehoodError, LimitError, UsageError
from fumehood.media import Media
from fumehood.policy.units import Duration
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.text import count, one_line
from fumehood.threads import call_back, offload
from fumehood.workflows.toolkit.output import labelled

_MOST_DENIALS = 20
_MARKS = {
    "model": " (the model's verdict)",
    "cache": " (the model's earlier verdict, checked again)",
    "check": "",
}


class Manner(NamedTuple):
    """How the plans of one call are run."""

    seconds: Duration
    max_steps: int
    model: ModelOptions
    media: Wanted = Wanted()
    cache: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    output_schema: dict[str, Any] | None = None
    on_step: Callable[[Step], object] | None = None
    on_choice: Callable[[Choice], object] | None = None
    on_start: Callable[[AsyncSandbox], object] | None = None


class Runner(Bound):
    def __init__(self, box: AsyncSandbox, plan: Plan, manner: Manner) -> None:
        super().__init__()
        self._box = box
        self._plan = plan
        self._manner = manner
        self._driver = Driver(box, plan.values, plan.url)
        self._mind = Mind(box, on_choice=manner.on_choice, **manner.model)
        self._media = Media(box, manner.media.choices)
        self._allowance = Allowance(manner.max_steps)
        self._cache: Cache | None = None
        self._seen: Counter[str] = Counter()
        self._begun = 0  # steps
        self._result = RunResult(status="passed", summary="", title=plan.title, test=plan.test, run=box.id)

    @on_loop
    async def run(self) -> RunResult:
        started, result = time.monotonic(), self._result
        try:
            async with self._mind:
                await bounded(self._box, self._manner.seconds, self._steps())
        except Failed as failure:
            result.status, result.summary = "failed", str(failure)
        except FumehoodError as error:
            is_late = isinstance(error, LimitError) and error.limit.endswith("timeout")
            result.status, result.summary = "timeout" if is_late else "error", str(error)
        result.duration_ms = round((time.monotonic() - started) * 1000)
        return await self._concluded()

    async def _steps(self) -> None:
        plan, manner = self._plan, self._manner
        if any(step.kind == "model" for step in plan.steps):
            files = "".join([(await self._media.attach(path)).sha256 for path in manner.media.paths])
            # A replay compares a page's text, which says nothing of what a model saw in its pixels.
            if manner.cache and not manner.media.choices.vision:
                identity = ("" if manner.cache_dir else os.getcwd()) + plan.identity + files
                self._cache = await offload(
                    Cache, manner.cache_dir, self._box._session.tenant, identity, self._box.job.masker
                )
            if not (self._cache and self._cache.kept):
                await self._mind.choice()  # so that a test which cannot finish does not begin
        elif manner.media.paths and not plan.test:
            raise UsageError("these steps need no model, so nothing would read an attachment; drop --attach")
        for step in plan.steps:
            self._begun += 1
            await self._step(step)
        if manner.output_schema is not None:
            self._result.output = await self._output(manner.output_schema)
        if self._cache and not self._box.job.state.dry_run:
            await self._keep(self._cache)

    async def _step(self, step: Form) -> None:
        pilot = (
            Pilot(self._driver, self._mind, step, self._allowance, self._acted, self._media)
            if step.kind == "model"
            else None
        )
        text, result = self._plan.values.shown(step.text), self._result
        try:
            later = self._plan.steps[self._begun :]
            remark = await (self._fly(pilot, step) if pilot else plain.run(self._driver, step, later))
        except BaseException as error:
            by = pilot.by if pilot and isinstance(error, Verdict) else "check"
            result.verdict_by, remark = by, f"{error}{_MARKS[by]}" if str(error) else "it was cut short"
            await self._ended(step, text, remark, by, passed=False)
            if isinstance(error, Failed):
                raise Failed(
                    f"step {self._begun}, {one_line(text)}: {remark}" if self._is_test else remark
                ) from None
            raise
        by = pilot.by if pilot else "check"
        result.verdict_by = (
            "model" if "model" in (by, result.verdict_by) else by if pilot else result.verdict_by
        )
        result.summary = remark + _MARKS[by]
        await self._ended(step, text, result.summary.strip(), by, passed=True)

    @property
    def _is_test(self) -> bool:
        """Otherwise it is one objective, and each of its actions is a step."""
        return bool(self._plan.test) or [step.kind for step in self._plan.steps] != ["model"]

    async def _fly(self, pilot: Pilot, step: Form) -> str:
        kept = None if cache.is_fleeting(pilot.task) else self._cache
        self._seen[meaning := self._plan.values.fill(step.text)] += 1
        key = kept.key(f"{self._seen[meaning]} {meaning}") if kept else ""
        entry, summary = await pilot.run(kept.kept.get(key) if kept else None)
        if kept and not pilot.was_refused:
            kept.used[key] = entry
        return summary

    async def _acted(self, action: str, remark: str, by: Judge, worked: bool) -> None:
        status: Any = "running" if self._is_test else "passed" if worked else "failed"
        action = {"goto": "navigate", "fill": "type"}.get(action, action)
        await self._tell(Step(step=0, status=status, action=action, remark=remark, by=by))

    async def _ended(self, step: Form, text: str, remark: str, by: Judge, *, passed: bool) -> None:
        asserts = step.kind in (*forms.CHECKS, "expect") or (
            step.kind == "model" and cache.is_judging(step.text)
        )
        action = "verify" if step.kind in forms.CHECKS else step.kind
        if self._is_test:
            remark = f"{text}: {remark}" if remark else text
        else:
            action = "done"
        status: Any = "passed" if passed else "failed"
        await self._tell(
            Step(step=0, status=status, action=action, remark=remark, text=text, by=by, asserts=asserts)
        )

    async def _tell(self, step: Step) -> None:
        steps, masker, recorder = self._result.steps, self._box.job.masker, self._box._session.recorder
        step.step, step.test = len(steps) + 1, self._plan.test
        step.remark, step.text = (one_line(masker.text(each), 5000) for each in (step.remark, step.text))
        if step.status != "running":
            steps.append(step)
        content = {"remark": step.remark} if recorder.content else {}
        recorder.note(
            "agent.step", step=step.step, status=step.status, action=step.action, by=step.by, **content
        )
        if self._manner.on_step:
            await call_back(self._manner.on_step, self._box._session.home_loop, step)

    async def _output(self, schema: dict[str, Any]) -> Any:
        page, room = await self._driver.page(), await self._mind.context()
        notes = [
            self._result.summary,
            *(f"{key} = {value}" for key, value in self._plan.values.stored.items()),
        ]
        parts = [
            (await page.observe(cap=max(room, 1000))).text,
            labelled("\n".join(notes), "notes taken on earlier pages", cap=room // 2),
            f"Give the result of this task, which has been done: {self._plan.title}",
        ]
        return await self._mind.ask(prompts.EXTRACTING, parts, schema)

    async def _keep(self, kept: Cache) -> None:
        try:
            await offload(kept.save)
        except OSError as error:
            reason = f"the cache could not be written: {error.strerror}; check --cache-dir"
            self._box._session.recorder.note("failure", reason=reason)

    async def _concluded(self) -> RunResult:
        box, result, spent, plan = self._box, self._result, self._mind.spent, self._plan
        if result.passed and self._is_test:
            judged = sum(step.by != "check" for step in result.steps)
            result.summary = f"{count(len(result.steps), 'step')} passed" + (
                f"; the model gave the verdict of {judged}" * bool(judged)
            )
        result.not_run = [one_line(plan.values.shown(step.text), 500) for step in plan.steps[self._begun :]]
        result.values = dict(plan.values.stored)
        result.denials = [
            one_line(
                f"{each.action}: {each.reason}" + f". To allow it: {each.remedy}" * bool(each.remedy), 1000
            )
            for each in (await box.refusals())[:_MOST_DENIALS]
        ]
        result.provider = "cdp" if box._settings.browsing.cdp_endpoint else "local"
        result.model, result.model_calls = str(self._mind.chosen or ""), spent.calls
        result.tokens_in, result.tokens_out = spent.tokens_in, spent.tokens_out
        result.cost = None if spent.unpriced else round(spent.cost, 6)
        if self._cache:
            result.cache = "hit" if self._cache.used and result.passed and not spent.calls else "miss"
        for name in ("summary", "title", "not_run", "values", "denials"):
            setattr(result, name, box.job.masker.value(getattr(result, name)))
        told = ("status", "verdict_by", "cache", "model_calls", "cost")
        recorder = box._session.recorder
        fields = {name: getattr(result, name) for name in (*told, *("summary", "values") * recorder.content)}
        recorder.note("agent.end", **fields)
        return result
