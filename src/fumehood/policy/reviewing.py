"""The [review] section: what a run's changes are checked against, and where a pull request goes."""

import re
from collections.abc import Iterator
from typing import Literal

from fumehood.policy.base import Misfit, Section, Text
from fumehood.policy.services import Url
from fumehood.policy.units import Duration

PUBLIC_REGISTRIES = tuple(
    Url.parse(f"https://{host}")
    for host in ("pypi.org", "files.pythonhosted.org", "registry.npmjs.org", "registry.yarnpkg.com")
)
GITHUB = Url.parse("https://api.github.com")
REPOSITORY = r"[A-Za-z0-9][A-Za-z0-9_-]*/(?!\.\.?\Z)[A-Za-z0-9_.-]+"


class GitHub(Section, frozen=True):
    api: Url = GITHUB
    repository: Text | None = None  # None: that of the project's `origin`
    base: Text | None = None  # None: the repository's default branch
    token: Text | None = None  # the name of a secret; None: $GH_TOKEN or $GITHUB_TOKEN

    def __post_init__(self) -> None:
        if self.api.scheme == "http" and not self.api.is_local:
            raise Misfit("api", f"{self.api} would get the token in the clear; use https")
        if self.repository and not re.fullmatch(REPOSITORY, self.repository):
            raise Misfit("repository", f'{self.repository!r} is not a repository; write "OWNER/NAME"')


class ReviewRules(Section, frozen=True):
    test: Text | None = None
    test_timeout: Duration = Duration(1800)
    registries: tuple[Url, ...] = PUBLIC_REGISTRIES
    new_dependencies: Literal["hold", "list"] = "hold"
    hold: tuple[Text, ...] = ()  # more paths whose change is held; patterns as in .gitignore
    plant: bool = True
    github: GitHub = GitHub()

    def grants(self) -> Iterator[str]:
        if self.test:
            yield f"have its changes tested with `{self.test}`, in a fresh sandbox"
        if others := [url for url in self.registries if url not in PUBLIC_REGISTRIES]:
            yield f"have dependencies from {', '.join(others)} count as approved"
        if self.new_dependencies == "list":
            yield "add dependencies from approved registries without being held"
        if not self.plant:
            yield "run without planted credentials"
        if (github := self.github) != GitHub():
            token = f"the secret {github.token}" if github.token else "your $GH_TOKEN or $GITHUB_TOKEN"
            place = github.repository or "the project's repository"
            yield f"have `fumehood pr` send its changes and {token} to {github.api}, for {place}"
