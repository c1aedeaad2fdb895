"""The sandboxes that a review starts, and the one among them that runs the project's tests."""

import contextlib
import hashlib
import os
from collections.abc import AsyncIterator
from typing import Unpack

from fumehood.errors import FumehoodError, HostError
from fumehood.gateway.job import Job
from fumehood.policy.model import Policy
from fumehood.record.home import write_whole
from fumehood.record.log import Log
from fumehood.review.diff import Diff, check_scripts
from fumehood.review.report import Finding, SlowResults, Tested
from fumehood.review.secrets import redacted
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.options import Options
from fumehood.text import one_line, some
from fumehood.threads import offload
from fumehood.workspace.base import LINK
from fumehood.workspace.project import read_small

# An errand pushes no run out of the record, and none out of those that can be resumed.
_ALL = {"runs": 10**6, "size": 1 << 50, "age": None, "resumable": 0}
_SHOWN_LINES, _SHOWN_CHARACTERS = 30, 4000


def _file_away(diff: Diff, purpose: str, run_id: str) -> None:
    """Its record moves into that of the run under review, so that `last` goes on meaning that run."""
    store = diff.kept.store
    if not (run := store.get(run_id)):
        return
    lines = b"".join(line + b"\n" for line in store.lines(run))
    write_whole(diff.folder / f"review-{run_id}.jsonl", lines)
    log = Log(store, diff.kept.run)
    log.add("review.sandbox", purpose=purpose, id=run_id, sha256=hashlib.sha256(lines).hexdigest())
    for event in store.events(run, "planted"):
        log.add("planted", channel=event["channel"], host=event["host"], during=purpose)
    log.commit(artifact_bytes=len(lines))
    store.remove(run)


@contextlib.asynccontextmanager
async def errand(
    diff: Diff, purpose: str, policy: Policy, workspace: str | None = None, **flags: Unpack[Options]
) -> AsyncIterator[AsyncSandbox]:
    flags["title"] = f"review of {diff.kept.run.id}: {purpose}"
    flags["tenant"] = diff.kept.run.tenant
    policy = policy.at_least(diff.kept.tier).widened({"record": {"keep": _ALL}})
    await (box := AsyncSandbox(policy, workspace, **flags)).start()
    try:
        yield box
    finally:
        await box.close()
        await offload(_file_away, diff, purpose, box.id)


async def lay_over(box: AsyncSandbox, diff: Diff) -> None:
    """Through the sandbox's own hands, so that a link in the changes can lead nowhere else."""
    cleared = [change.path for change in diff.files]
    await _each(box, "rm -rf --", cleared)
    for change in diff.files:
        if not (new := change.new):
            continue
        content = await offload(diff.exact, new)
        if new.mode == LINK:
            await box.files.mkdir(os.path.dirname(change.path) or ".")
            await box.exec(["ln", "-s", "--", os.fsdecode(content), change.path])
        else:
            await box.files.write(change.path, content, mode=new.mode & 0o777)
    emptied = {os.path.dirname(change.path) for change in diff.files if not change.new}
    await _each(box, "rmdir -p --", sorted(emptied - {""}))  # or Python would import one as a package


async def _each(box: AsyncSandbox, command: str, paths: list[str]) -> None:
    if paths:
        await box.exec(f"xargs -0 {command}", stdin=b"\0".join(map(os.fsencode, paths)))


def edited_since(diff: Diff) -> list[str]:
    return [
        change.path
        for change in diff.files
        if change.old
        and change.old.mode != LINK
        and (now := read_small(f"{diff.project}/{change.path}", change.old.size + 1)) is not None
        and hashlib.sha256(now).hexdigest() != change.old.digest
        and diff.kept.run.changes == "pending"
    ]


def end_of(output: str) -> str:
    return "\n".join(redacted(output[-100_000:]).split("\n")[-_SHOWN_LINES:])[-_SHOWN_CHARACTERS:]


async def run_tests(diff: Diff, policy: Policy, flags: Options, results: SlowResults) -> None:
    """On the project as it is now and the diff: nothing else that the run wrote, such as its HOME, is there."""
    if not (command := policy.review.test):
        results.unchecked.append(('The tests: set `test = "COMMAND"` under `[review]`, or pass `--test`', ""))
        return
    check_scripts(policy)
    # The changes may hold what the run had read, so they are kept as close as the run was.
    job, start = flags.get("job") or Job(), diff.start
    job.state.private.update(diff.private)
    flags = flags | {"job": job, "dry_run": start["dry_run"], "supervised": start["supervised"]}
    copying = policy.widened({"workspace": {"mode": "copy"}})
    try:
        async with errand(diff, "tests", copying, diff.project, **flags) as box:
            await lay_over(box, diff)
            timeout = float(policy.review.test_timeout)
            process = await box.spawn(command, timeout=timeout, stdin=False, merge_stderr=True)
            result, refused = await process.wait(), await box.refusals()
    except HostError:
        raise
    except FumehoodError as error:
        results.findings.append(Finding("tests", command, "could not be run", one_line(str(error), 300)))
        return
    output = end_of(result.stdout) if policy.record.content else ""
    results.tests = Tested(redacted(command), result.exit_code, result.seconds, output)
    if result.exit_code:
        results.findings.append(Finding("tests", command, "the tests fail", result.message))
    if refused:
        hosts = some(sorted({each.host for each in refused}))
        results.findings.append(Finding("tests", command, "was refused access to", hosts, holds=False))
    if edited := await offload(edited_since, diff):
        results.unchecked.append(("Tests together with your own later edits to", some(edited)))
