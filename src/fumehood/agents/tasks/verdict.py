"""The verdict. It rests on the project, the patch and new sandboxes, and on nothing else that the agent has touched."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

from fumehood.agents.bounds import seconds_of
from fumehood.agents.outcome import Status
from fumehood.agents.plan import Plan
from fumehood.agents.runner import Runner
from fumehood.agents.runs import MAX_STEPS
from fumehood.agents.tasks.order import Order
from fumehood.agents.tasks.protection import undone
from fumehood.agents.tasks.result import Check, TaskResult, Trial
from fumehood.agents.tasks.tally import shortfall, tally_of
from fumehood.errors import SandboxError
from fumehood.record.refusals import Refusal
from fumehood.review.diff import Diff
from fumehood.review.report import Finding
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.text import one_line, some
from fumehood.threads import offload
from fumehood.workflows.errands import edited_since, end_of, errand, lay_over
from fumehood.workspace.changes import Change

# A snapshot, a resumed run or a named workspace could hold what an agent wrote. The other flags are in the policy.
_SHARED = (
    "env",
    "job",
    "approver",
    "tools",
    "narrow",
    "secrets",
    "dry_run",
    "supervised",
    "viewport",
    "progress",
)
_PURPOSES: dict[Trial, str] = {
    "restored": "the patch, with the original tests",
    "whole": "the whole patch",
    "base": "the project without the patch",
}


def denial(refusal: Refusal) -> str:
    more = f" ({refusal.count:,} times)" * (refusal.count > 1)
    return one_line(f"{one_line(refusal.action, 120)}{more}: {refusal.reason}", 500)


class Examiner:
    """Adds its checks and findings to `result`. It runs on the sandboxes' own loop."""

    def __init__(self, order: Order, diff: Diff, result: TaskResult, template: str | None) -> None:
        self._order = order
        self._diff = diff
        self._result = result
        self._flags: Any = {name: order.flags[name] for name in _SHARED if name in order.flags}
        self._flags |= {"template": template, "services": False, "record": bool(order.tests)}
        self._touched: dict[Trial, set[str]] = {"restored": set(), "whole": set(), "base": set()}

    async def judge(self) -> tuple[Status, str]:
        order, diff = self._order, self._diff
        split = await offload(order.protection.split, diff)
        self._result.findings += await offload(lambda: list(order.protection.findings(diff, split)))
        if edited := await offload(edited_since, diff):
            self._doubt(some(edited), "you have edited this since, and the checks ran without your edits")
        if shared := [each.target for each in order.policy.workspace.mounts if each.writable]:
            self._doubt(some(shared), "the agent could write to this mount, which the checks see too")
        if bad := await self._trial("restored", split.laid, split.rewritten):
            paths = some([each.path for each in split.restored], 3)
            return bad.status, _told(bad) + f" (with {paths} put back; see --protect)" * bool(paths)
        if order.baseline and order.verify:
            await self._trial("base", [undone(each) for each in diff.files], {})
            if bad := self._compare():
                return "failed", _told(bad)
        if touched := sorted(self._touched["restored"] - self._touched["base"]):
            return (
                "failed",
                f"{some(touched)} changed while the checks ran; if that is as it should be, see --protect",
            )
        if split.restored and (bad := await self._trial("whole", diff.files, {})):
            return bad.status, f"with the patch's own changes to the tests, {_told(bad)}"
        return "passed", "; ".join(_told(each) for each in self._checks("restored", "verify", "test"))

    def _checks(self, trial: Trial, *kinds: str) -> list[Check]:
        return [each for each in self._result.checks if each.trial == trial and each.kind in kinds]

    def _doubt(self, place: str, what: str) -> None:
        self._result.findings.append(Finding("tests", place, what, holds=False))

    def _compare(self) -> Check | None:
        before = self._checks("base", "verify")
        if len(before) == len(self._order.verify) and all(each.status == "passed" for each in before):
            self._doubt(
                some(self._order.verify), "passes without the patch too, so it does not show the request done"
            )
        for at, check in enumerate(self._checks("restored", "verify")):
            earlier = before[at].tally if at < len(before) else None
            if not earlier:
                self._doubt(
                    check.command, "gave no count of tests without the patch, so an early exit would pass"
                )
            elif problem := shortfall(earlier, check.tally):
                check.status, check.remark = "failed", problem
                return check
            elif check.tally and (more := check.tally.skipped - earlier.skipped) > 0:
                # That run may have stopped at its first failure, so these could be honest skips.
                what = f"{more:,} more tests are skipped than without the patch; see that none of them fails"
                self._result.findings.append(Finding("tests", check.command, what))
        return None

    async def _trial(
        self, trial: Trial, changes: list[Change], rewritten: Mapping[str, bytes]
    ) -> Check | None:
        """The first check that has not passed."""
        order, diff, result = self._order, self._diff, self._result
        order.tell(f"checking {_PURPOSES[trial]}, in a fresh sandbox")
        async with errand(diff, _PURPOSES[trial], order.policy, order.project, **self._flags) as box:
            if order.manner.on_start:
                order.manner.on_start(box)
            await lay_over(box, Diff(diff.kept, changes, None))
            for path, content in rewritten.items():
                await box.files.write(path, content)
            await self._run_checks(box, trial)
            if trial != "base":
                result.denials += [denial(each) for each in await box.refusals()]
            await box.close()
            await offload(self._keep_video, box.id)
        checks = self._checks(trial, "setup", "services", "verify", "test")
        return next((each for each in checks if each.status != "passed"), None)

    async def _run_checks(self, box: AsyncSandbox, trial: Trial) -> None:
        order, checks = self._order, self._result.checks
        for command in order.setup:
            checks.append(await self._command(box, trial, "setup", command))
            if checks[-1].status != "passed":
                return
        try:
            await box._session.start_services()
        except SandboxError as error:
            box._session.check()
            remark, _, output = str(error).partition("\n")
            failed = Check(
                trial=trial, kind="services", command="the services", status="failed", remark=remark
            )
            failed.output = self._shown(box, output)
            checks.append(failed)
            return
        await self._watch(box, trial)
        for command in order.verify:
            checks.append(await self._command(box, trial, "verify", command))
        await self._watch(box, trial)
        for plan in order.tests if trial == "restored" else ():
            checks.append(await self._test(box, plan))

    async def _watch(self, box: AsyncSandbox, trial: Trial) -> None:
        """The agent's code has run by now, and could have rewritten a test."""
        protection = self._order.protection
        for each in (await box.changes()).files if trial != "whole" else ():
            old = each.source or each.path
            if protection.is_hook(each.path) or (each.kind != "added" and protection.kind_of(old)):
                self._touched[trial].add(old)

    def _shown(self, box: AsyncSandbox, output: str) -> str:
        return end_of(box.job.masker.text(output)) if box.policy.record.content else ""

    async def _command(
        self, box: AsyncSandbox, trial: Trial, kind: Literal["setup", "verify"], command: str
    ) -> Check:
        timeout = float(box.policy.review.test_timeout)
        ended = await (await box.spawn(command, timeout=timeout, stdin=False, merge_stderr=True)).wait()
        box._session.check()
        tally = await offload(tally_of, ended.stdout) if kind == "verify" else None
        remark = ended.message if ended.exit_code else shortfall(None, tally)
        return Check(
            trial=trial,
            kind=kind,
            command=box.job.masker.text(command),
            status="timeout" if ended.timed_out else "failed" if ended.exit_code or remark else "passed",
            exit_code=ended.exit_code,
            seconds=round(ended.seconds, 3),
            output=self._shown(box, ended.stdout),
            tally=tally,
            remark=remark,
        )

    async def _test(self, box: AsyncSandbox, plan: Plan) -> Check:
        manner = self._order.manner._replace(seconds=seconds_of(None), max_steps=MAX_STEPS)
        ran = await Runner(box, plan, manner).run()
        if ran.passed and ran.verdict_by != "check":
            self._doubt(
                plan.test, "a model has judged a page that the agent wrote, and that page can talk to it"
            )
        return Check(
            trial="restored",
            kind="test",
            command=plan.test,
            status=ran.status,
            seconds=ran.duration_ms / 1000,
            remark=ran.summary,
        )

    def _keep_video(self, run: str) -> None:
        """The sandbox's own folder is about to go."""
        source, folder = self._diff.kept.store.artifacts(run) / "browser", self._diff.folder / "checks"
        for name in ("video.webm", "trace.zip"):
            with contextlib.suppress(FileNotFoundError):
                folder.mkdir(exist_ok=True)
                (source / name).rename(folder / name)
        self._result.video = str(folder / "video.webm") * (folder / "video.webm").exists()


def _told(check: Check) -> str:
    verb = {"passed": "passed", "failed": "failed", "timeout": "timed out", "error": "could not run"}[
        check.status
    ]
    detail = check.remark or check.tally or (check.exit_code and f"exit code {check.exit_code}")
    return f"{one_line(check.command, 80)} {verb}" + f": {one_line(str(detail), 400)}" * bool(detail)
