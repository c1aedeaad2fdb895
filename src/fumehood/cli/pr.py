"""`fumehood pr`."""

from typing import Any

import click

from fumehood.cli.output import say, show
from fumehood.cli.review import review_flags, review_of
from fumehood.text import one_line


@click.command("pr")
@click.argument("run")
@click.option("--title", metavar="TEXT", help="Of the pull request and its commit.")
@click.option("--branch", metavar="NAME", help="The new branch. Default: fumehood/RUN.")
@click.option("--base", metavar="NAME", help="The branch to merge into. Default: the repository's own.")
@click.option("--draft", is_flag=True, help="Open it as a draft.")
@review_flags
def pr_command(
    run: str, title: str | None, branch: str | None, base: str | None, draft: bool, **options: Any
) -> None:
    """Push a run's reviewed diff to a new branch on GitHub, and open a pull request with the report."""
    opened = review_of(run, **options).pull_request(title=title, branch=branch, base=base, draft=draft)
    say(f"pull request {opened.number} is open, from the branch {opened.branch}")
    show(one_line(opened.url, 2000))
