"""A finished run's review, from Python: the full checks, the owner's decision, and the pull request."""

import getpass
import os
from collections.abc import Sequence
from typing import Any, Literal, Unpack
from urllib.parse import urlencode

import msgspec

from fumehood.errors import PublishError, UsageError
from fumehood.policy.model import Policy
from fumehood.record.freeze import is_frozen
from fumehood.record.log import Log
from fumehood.review.diff import Diff, as_flags
from fumehood.review.gate import Gate
from fumehood.review.markdown import markdown
from fumehood.review.report import Report, SlowResults
from fumehood.sandbox.bridge import Bound, Facade, blocking, on_loop
from fumehood.sandbox.changes import added_by_commits
from fumehood.sandbox.options import Options
from fumehood.sandbox.runs import open_store
from fumehood.text import one_line
from fumehood.threads import offload
from fumehood.workflows import github
from fumehood.workflows.errands import run_tests
from fumehood.workflows.scanners import static_scan
from fumehood.workspace.kept import Kept, under

_LONGEST_BODY = 65_536  # GitHub's limit


class PullRequest(msgspec.Struct, frozen=True):
    url: str
    number: int
    branch: str
    commit: str


def _user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:
        return f"user {os.getuid()}"


class AsyncReview(Bound):
    """Of the changes that `apply` would bring with the same `include`, `skip` and `commits`.

    `target` is where they are meant to go. `test` replaces the policy's command, and `flags` go to its sandbox.
    """

    def __init__(
        self,
        run: str,
        policy: Policy | None = None,
        *,
        test: str | None = None,
        target: Literal["project", "pr"] = "project",
        repository: str | None = None,
        include: Sequence[str] = (),
        skip: Sequence[str] = (),
        commits: bool = True,
        **flags: Unpack[Options],
    ) -> None:
        super().__init__()
        if target not in ("project", "pr"):
            raise UsageError('the target is "project" or "pr"')
        store = open_store()
        kept = Kept(store, store.find(run))
        changes = kept.changes()
        every = changes.files + under(include, changes.behind, "ignored file", kept.blobs)
        skipped = set(under(skip, every, "change", kept.blobs))
        # A pull request takes the files, whether or not some are home already, and never the commits.
        self._diff = Diff(kept, [change for change in every if change not in skipped], None)
        waiting = kept.choose(include, skip) if include or kept.run.changes == "pending" else []
        self._waiting = Diff(kept, waiting, added_by_commits if commits else None)
        owners = policy or self._diff.owners_policy()
        if tier := flags.get("isolation"):  # the scanners' sandbox takes no flags
            owners = owners.widened({"isolation": tier})
        self._policy = owners.widened({"review": {"test": test}} if test else {})
        self._flags = flags
        self._choice = as_flags(include, skip)
        self._repository = repository
        self._for_pr = target == "pr" or bool(repository)

    def _gate(self, *, for_pr: bool = False) -> Gate:
        rules = self._policy.review
        if for_pr or self._for_pr:
            return Gate(self._diff, rules, github.address_of(self._policy, self._repository_name()))
        is_waiting = self._waiting.files or self._waiting.kept.run.changes == "pending"
        return Gate(self._waiting if is_waiting else self._diff, rules)

    def _repository_name(self) -> str:
        return github.repository_of(self._diff.project, self._policy, self._repository)

    @on_loop
    async def run(self) -> Report:
        """Every check. The report goes into the run's record."""
        return await self._run(await offload(self._gate))

    async def _run(self, gate: Gate) -> Report:
        diff, results = gate.diff, SlowResults()
        diff.folder.mkdir(parents=True, exist_ok=True)
        await static_scan(diff, self._policy, results)
        await run_tests(diff, self._policy, self._flags, results)
        gate.keep(results)
        report = await offload(gate.report)
        await offload(gate.record, report)
        return report

    @on_loop
    async def report(self) -> Report:
        """The quick checks, with what an earlier `run` has found. No sandbox starts."""
        return await offload(lambda: self._gate().report())

    @on_loop
    async def accept(self, reviewer: str | None = None, note: str = "") -> Report:
        """Lift the hold: for this diff, this target, and the flags that are known now."""
        return await offload(lambda: self._gate().decide("accepted", reviewer or _user(), note))

    @on_loop
    async def reject(self, reviewer: str | None = None, note: str = "") -> Report:
        """Hold this diff, flagged or not."""
        return await offload(lambda: self._gate().decide("rejected", reviewer or _user(), note))

    @on_loop
    async def pull_request(
        self,
        *,
        title: str | None = None,
        branch: str | None = None,
        base: str | None = None,
        draft: bool = False,
    ) -> PullRequest:
        """Runs the full review if this diff has had none. Raises HeldError, having sent nothing, if it is held."""
        diff, run = self._diff, self._diff.kept.run.id
        if not diff.files:
            raise PublishError(f"run {run} changed no files, so there is nothing to open a pull request for")
        name = await offload(self._repository_name)
        token = await github.token_of(self._policy, diff.project)
        gate = await offload(self._gate, for_pr=True)
        if not gate.slow or self._wants_other_tests(gate.slow):
            await self._run(gate)
        report = await offload(gate.require, f"--target pr --repo {name} {self._choice}")
        if is_frozen(diff.kept.store.home):
            raise PublishError("all writes to the outside are frozen; see `fumehood freeze --help`")
        preface = f"{diff.task['report']}\n" if diff.task.get("files") == diff.files_digest else ""
        wanted = {
            "title": one_line(title or f"Changes of fumehood run {run}", 256),
            "head": one_line(branch or f"fumehood/{run}", 256),
            "base": base or self._policy.review.github.base,
            "body": next(
                text for most in (50, 10, 1) if len(text := preface + markdown(report, most)) <= _LONGEST_BODY
            ),
            "draft": draft,
        }
        try:
            return await self._publish(github.Repository(self._policy, name, token), report, wanted)
        except KeyError, TypeError:
            raise PublishError(f"{report.target} does not answer as GitHub does; check `api`") from None

    def _wants_other_tests(self, done: SlowResults) -> bool:
        command = self._policy.review.test
        return bool(command) and (not done.tests or done.tests.command != command)

    async def _publish(
        self, repository: github.Repository, report: Report, wanted: dict[str, Any]
    ) -> PullRequest:
        push = await offload(github.Push, repository, self._diff)
        default = (await repository.call(""))["default_branch"]
        branch, base = wanted["head"], one_line(wanted["base"] or default, 256)
        parent = await push.parent_on(base)
        about = {"diff": report.diff, "target": report.target, "branch": branch, "base": base}
        await offload(self._record, "pr.start", about)
        commit = await push.to(branch, parent, f"{wanted['title']}\n\nReviewed diff: {report.diff}\n")
        query = urlencode({"head": f"{repository.name.partition('/')[0]}:{branch}", "base": base})
        opened = await repository.call(f"/pulls?{query}") or [
            await repository.call("/pulls", wanted | {"base": base})
        ]
        done = PullRequest(opened[0]["html_url"], opened[0]["number"], branch, commit)
        await offload(self._record, "pr", about | msgspec.structs.asdict(done))
        return done

    def _record(self, event: str, fields: dict[str, Any]) -> None:
        log = Log(self._diff.kept.store, self._diff.kept.run)
        log.add(event, **fields)
        log.commit()
        log.store.database.sync()


class Review(Facade[AsyncReview]):
    """The blocking face of AsyncReview, with the same arguments."""

    def __init__(self, run: str, policy: Policy | None = None, **options: Any) -> None:
        super().__init__(AsyncReview(run, policy, **options))

    run = blocking(AsyncReview.run)
    report = blocking(AsyncReview.report)
    accept = blocking(AsyncReview.accept)
    reject = blocking(AsyncReview.reject)
    pull_request = blocking(AsyncReview.pull_request)
