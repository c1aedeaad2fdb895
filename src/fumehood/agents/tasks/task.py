"""A task as a verified sequence: the agent's work, then the verdict. The review and the report follow."""

import contextlib
import hashlib
import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any, Unpack

import msgspec

from fumehood.agents.bounds import bounded
from fumehood.agents.models import Mind
from fumehood.agents.outcome import Failed
from fumehood.agents.tasks import briefing, report
from fumehood.agents.tasks.order import Order, TaskOptions, Worker, order_of
from fumehood.agents.tasks.result import TaskResult
from fumehood.agents.tasks.verdict import Examiner, denial
from fumehood.errors import FumehoodError, LimitError, ModelError, UsageError
from fumehood.policy.actions import WORKSPACE_SOURCE, Spent
from fumehood.policy.model import Policy
from fumehood.record.log import Log
from fumehood.record.refusals import refusals_of
from fumehood.record.store import Store
from fumehood.review.diff import Diff
from fumehood.review.gate import Gate
from fumehood.review.report import Finding, SlowResults, Tested
from fumehood.review.secrets import redacted
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.changes import FinishedRun, added_by_commits
from fumehood.sandbox.files import StrPath
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.workflows import github
from fumehood.workflows.review import AsyncReview
from fumehood.workflows.scanners import static_scan
from fumehood.workflows.sequences import AsyncSequence, Context, Outcome, Step
from fumehood.workspace.kept import Kept

_LOCAL_CONTEXT = 32_768  # the tools alone take a tenth of it
_LONGEST_CLAIM = 20_000


def _diff_of(run: str) -> Diff:
    store = Store()
    kept = Kept(store, store.find(run))
    return Diff(kept, kept.changes().files, added_by_commits)


def _earlier_report(box: AsyncSandbox) -> str:
    resumed = box._session.start.described.get("resumed")
    return str(_diff_of(str(resumed)).task.get("report", "")) if resumed else ""


def _blame(result: TaskResult, error: FumehoodError) -> None:
    is_late = isinstance(error, LimitError) and error.limit.endswith("timeout")
    result.status, result.summary = "timeout" if is_late else "error", str(error)


class _Task(Bound):
    def __init__(self, order: Order, name: str | None) -> None:
        super().__init__()
        self._order = order
        self._result = TaskResult()
        self._is_named = bool(name)
        checks = order.setup, order.verify, [each.test for each in order.tests], order.protection.globs
        asked = repr((order.request, order.issue, order.project, checks))
        manner: dict[str, Any] = {"repeatable": True, "attempts": 1, "timeout": "none"}
        key = hashlib.sha256(asked.encode()).hexdigest()[:16]
        steps = [
            Step("work", self._work, self._has_worked, key=key, **manner),
            Step("verify", self._verify, self._has_passed, sandbox=False, **manner),
        ]
        name = f"task-{name or os.urandom(6).hex()}"
        self._sequence = AsyncSequence(name, steps, order.agents_policy, order.project, **order.flags)

    async def _work(self, context: Context) -> None:
        box, order = context.box, self._order
        self._result = result = TaskResult(run=box.id)
        if order.manner.on_start:
            order.manner.on_start(box)
        try:
            prompt = briefing.prompt(order, await offload(_earlier_report, box))
            work = self._inside(box, order.worker, prompt) if order.worker else self._outside(box, prompt)
            claim = await bounded(box, order.manner.seconds, work)
            result.claim = box.job.masker.text(claim)[-_LONGEST_CLAIM:]
        except (Failed, FumehoodError) as error:
            is_spent = isinstance(error, LimitError) and error.limit in ("max_tokens", "max_cost")
            if isinstance(error, FumehoodError) and not is_spent:
                _blame(result, error)
            else:  # what it has done so far may still be right
                result.findings.append(Finding("tests", str(error), "the agent was stopped", holds=False))
        context.values.update(result=msgspec.to_builtins(result), template=box._session.start.template)

    async def _outside(self, box: AsyncSandbox, prompt: str) -> str:
        manner, result = self._order.manner, self._result
        if self._order.policy.workspace.private is not False:  # the model reads the project's files
            box.job.state.nearby.add(WORKSPACE_SOURCE)
        async with Mind(box, context=_LOCAL_CONTEXT, on_choice=manner.on_choice, **manner.model) as mind:
            result.agent = str(await mind.choice())
            await offload(
                import_module, "fumehood.agents.tasks.coder"
            )  # slow, and the gateway shares this loop
            from fumehood.agents.tasks import coder

            try:
                return await coder.work(box, mind, self._order, prompt)
            finally:
                spent = mind.spent
                result.model_calls, result.tokens = spent.calls, spent.tokens_in + spent.tokens_out
                result.cost = None if spent.unpriced else round(spent.cost, 6)

    async def _inside(self, box: AsyncSandbox, worker: Worker, prompt: str) -> str:
        self._result.agent = name = getattr(getattr(worker, "preset", None), "title", "the harness")
        self._order.tell(f"{name} is at work")
        ended = await worker.run(box, prompt, resume=bool(self._order.flags.get("resume")))
        box._session.check()
        self._result.tokens = box.job.state.spent.get("", Spent()).tokens
        if ended.exit_code:
            said = one_line(ended.message or (ended.stderr.strip() or ended.stdout.strip())[-300:], 400)
            kind = Failed if await box.changes() else ModelError
            raise kind(f"{name} ended with exit code {ended.exit_code}: {said}")
        return ended.stdout

    async def _has_worked(self, context: Context) -> bool:
        return context.values["result"]["status"] not in ("error", "timeout")

    async def _verify(self, context: Context) -> None:
        result = msgspec.convert(context.values["result"], TaskResult)
        result.checks, result.denials = [], []
        try:
            if (diff := await offload(_diff_of, result.run)).files:
                examiner = Examiner(self._order, diff, result, context.values["template"])
                result.status, result.summary = await examiner.judge()
            else:
                stopped = "".join(f"; {each.place}" for each in result.findings)
                result.status, result.summary = "failed", f"the agent changed no file{stopped}"
        except FumehoodError as error:
            _blame(result, error)
        context.values["verdict"] = msgspec.to_builtins(result)

    async def _has_passed(self, context: Context) -> bool:
        return bool(context.values["verdict"]["status"] == "passed")

    @on_loop
    async def run(self, *, pr: bool) -> TaskResult:
        order, is_over = self._order, not self._is_named
        try:
            if pr:  # before any work is spent
                await offload(github.repository_of, order.project, order.policy, None)
                await github.token_of(order.policy, order.project)
            result = self._read(await self._sequence.run())
            await self._conclude(result)
            if pr and result.passed:
                await self._publish(result)
            is_over = True
            return result
        finally:
            with contextlib.suppress(FumehoodError):
                await self._sequence.forget() if is_over else None

    def _read(self, outcome: Outcome) -> TaskResult:
        known = outcome.values.get("verdict") or outcome.values.get("result") or {"run": outcome.run}
        result = msgspec.convert(known, TaskResult)
        if outcome.status != "completed" and (result.passed or not result.summary):
            result.status, result.summary = "error", outcome.reason
        return result

    async def _conclude(self, result: TaskResult) -> None:
        order, masker = self._order, self._order.flags["job"].masker
        diff, changes = await offload(_diff_of, result.run), await offload(FinishedRun(result.run).changes)
        refused = await offload(refusals_of, diff.kept.store, diff.kept.run)
        result.denials = list(dict.fromkeys([*map(denial, refused), *result.denials]))
        result.files, result.patch = [each.path for each in changes.files], changes.patch
        result.summary, request = redacted(masker.text(result.summary)), masker.text(order.request)
        await offload(self._record, diff, result, request)
        result.report = await offload(report.markdown, request, result, changes.readable)
        if not diff.files:
            return
        order.tell("reviewing the changes")
        gate, found = Gate(diff, order.policy.review), SlowResults()
        if verified := [each for each in result.checks if (each.trial, each.kind) == ("restored", "verify")]:
            told = next((each for each in verified if each.status != "passed"), verified[0])
            if told.exit_code or told.status == "passed":
                found.tests = Tested(redacted(told.command), told.exit_code or 0, told.seconds, "")
        await static_scan(diff, order.policy, found)
        gate.keep(found)
        review = await offload(gate.report)
        await offload(gate.record, review)
        result.held, result.report = review.held, f"{result.report}\n{review.markdown}"

    def _record(self, diff: Diff, result: TaskResult, request: str) -> None:
        """The review reads this, so a patch that has not passed is held, whoever applies it."""
        findings = [Finding("tests", "the task", "has not passed", result.summary)] * (not result.passed)
        kept = result if self._order.policy.record.content else msgspec.structs.replace(result, claim="")
        log = Log(diff.kept.store, diff.kept.run)
        log.masker = self._order.flags["job"].masker
        log.add(
            "task.end",
            status=result.status,
            summary=result.summary,
            files=diff.files_digest,
            findings=findings + result.findings,
            report=report.markdown(request, kept),
        )
        size = sum(each.stat().st_size for each in diff.folder.glob("checks/*"))
        log.commit(exit_code=result.exit_code, artifact_bytes=size)

    async def _publish(self, result: TaskResult) -> None:
        order = self._order
        title = redacted(order.flags["job"].masker.text(order.request.strip().splitlines()[0]))
        try:
            review = await offload(AsyncReview, result.run, order.policy, target="pr")
            result.pull_request = (await review.pull_request(title=title)).url
        except FumehoodError as error:
            result.status, result.summary = (
                "error",
                f"the checks passed, but no pull request was opened: {error}",
            )


def _export(result: TaskResult, folder: Path) -> None:
    (folder / "report.md").write_text(result.report, encoding="utf-8")
    (folder / "changes.patch").write_bytes(FinishedRun(result.run).changes().patch_bytes)
    if result.video:
        shutil.copyfile(result.video, folder / "video.webm")


async def run_task(
    request: str, policy: Policy | None = None, workspace: StrPath = ".", **options: Unpack[TaskOptions]
) -> TaskResult:
    """A task that fails, breaks or runs out of time is a result. What stops it from starting is an exception."""
    flags: dict[str, Any] = dict(options)
    pr, name, artifacts = (flags.pop(each, None) for each in ("pr", "name", "artifacts"))
    if pr and flags.get("dry_run"):
        raise UsageError("a dry run sends nothing; drop --pr or --dry-run")
    task = _Task(await offload(order_of, request, policy, workspace, flags), name)
    if artifacts:
        await offload(os.makedirs, artifacts, exist_ok=True)
    result = await task.run(pr=bool(pr))
    if artifacts:
        await offload(_export, result, Path(artifacts))
    return result
