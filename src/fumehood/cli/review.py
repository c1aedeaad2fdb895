"""`fumehood review`."""

from collections.abc import Callable
from typing import Any

import click

from fumehood.cli.changes import _kept
from fumehood.cli.output import say, show, show_json
from fumehood.errors import UsageError
from fumehood.policy.model import Policy
from fumehood.workflows.review import Review

_FLAGS = (
    click.option("--test", metavar="CMD", help="The test command, in place of the policy's."),
    click.option("--policy", metavar="FILE", help="Use and trust this file in place of fumehood.toml."),
    click.option("--allow", metavar="HOST", multiple=True, help="Let the tests read from a host."),
    click.option("--preset", metavar="NAME", multiple=True, help="Let the tests install: python, node, ..."),
    click.option("--template", metavar="NAME", help="Run the tests on this template."),
    click.option("--include", metavar="PATH", multiple=True, help="With the ignored files at this path."),
    click.option("--skip", metavar="PATH", multiple=True, help="Without the changes at this path."),
    click.option("--commits/--no-commits", default=True, help="With the commits made inside, or without."),
    click.option("--repo", "repository", metavar="OWNER/NAME", help="For a pull request. Default: origin."),
)


def review_flags[F: Callable[..., Any]](command: F) -> F:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def review_of(run: str, policy: str | None, **options: Any) -> Review:
    return Review(_kept(run).run.id, Policy.load(policy) if policy else None, **options)


@click.command("review")
@click.argument("run", default="last")
@click.option("--accept", is_flag=True, help="Lift the hold on exactly this diff. Starts no sandbox.")
@click.option("--reject", is_flag=True, help="Hold this diff, flagged or not.")
@click.option("--reviewer", metavar="NAME", help="Who decides. Default: your user name.")
@click.option("--note", metavar="TEXT", default="", help="Why; it goes into the record.")
@click.option("--target", type=click.Choice(["project", "pr"]), default="project", help="Where it is to go.")
@click.option("--quick", is_flag=True, help="Only the checks that `apply` runs.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@review_flags
def review_command(
    run: str,
    accept: bool,
    reject: bool,
    reviewer: str | None,
    note: str,
    quick: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Check a run's changes and print a report in Markdown. Exits with 1 if they are held."""
    if accept and reject:
        raise UsageError("give --accept or --reject, not both")
    if (reviewer or note) and not (accept or reject):
        raise UsageError("--reviewer and --note belong to a decision; add --accept or --reject")
    review = review_of(run, **options)
    if accept or reject:
        report = (review.accept if accept else review.reject)(reviewer, note)
    else:
        report = review.report() if quick else review.run()
    if as_json:
        show_json(report)
    else:
        show(report.markdown.rstrip())
    if report.held and not reject:
        say("held. To let these changes go on as they are, run this command again with --accept")
    return int(report.held and not reject)
