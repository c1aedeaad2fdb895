"""`fumehood testmd run`."""

import contextlib
from typing import Any

import click

from fumehood.agents import blocking
from fumehood.agents.outcome import RunResult, SuiteResult
from fumehood.agents.testfile import find_tests
from fumehood.cli.flags import uploader
from fumehood.cli.output import show
from fumehood.cli.run import Watcher, end_event, run_flags


@click.group("testmd")
def testmd_command() -> None:
    """Browser tests that are written in Markdown."""


def _whole(suite: SuiteResult) -> dict[str, Any]:
    """The last line for several tests."""
    results = suite.results
    whole = RunResult(
        status=suite.status,
        summary=suite.summary,
        duration_ms=suite.duration_ms,
        steps=[step for each in results for step in each.steps],
        provider=results[0].provider if results else "local",
    )
    event = end_event(whole)
    return {name: event[name] for name in list(event)[:7]} | {"tests": len(results)}


@testmd_command.command("run")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--result-path", metavar="FILE", help="Write the results there, and not beside the tests.")
@click.option("--concurrency", metavar="N", type=int, help="Tests at a time. Default: one a core, up to 4.")
@click.option("--shard", metavar="I/N", help="Run the I-th of N parts.")
@click.option("--junit", metavar="FILE", help="Write a JUnit report.")
@click.option("--fleet", metavar="HEAD:PORT", help="Run the tests on this fleet.")
@run_flags
def run(paths: tuple[str, ...], agent: bool, fleet: str | None, **flags: Any) -> int:
    """Run test files, or the *_test.md files below folders, each in a sandbox of its own.

    Exit codes: 0 passed, 1 failed, 2 error, 3 timeout. Each test's time limit is 300 s unless given.
    """

    def ended(result: RunResult) -> None:
        watcher.ended(result)
        if agent and not alone:
            watcher.emit(end_event(result, "test_end"))

    with (watcher := Watcher(agent=agent)).ending(), contextlib.ExitStack() as held:
        if fleet:
            from fumehood.fleet import Fleet

            flags["elsewhere"] = held.enter_context(Fleet(fleet)).carry_out
        upload = uploader(flags)
        alone = len(find_tests(paths)) == 1
        watcher.live = alone or flags["concurrency"] == 1
        suite = blocking.run_tests(paths, on_result=ended, **watcher.options(flags))
    for result in suite.results:
        upload(result.run)
    if agent:
        watcher.emit(end_event(suite.results[0]) if alone and suite.results else _whole(suite))
    elif not alone or not suite.results:
        show(f"{suite.summary} in {suite.duration_ms / 1000:.1f} s")
    return suite.exit_code
