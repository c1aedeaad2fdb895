"""A diff as a branch and a pull request, through GitHub's REST API.

This runs on the host, and runs neither git's transport nor any file of the project. No sandbox sees the token.
"""

import base64
import hashlib
import os
import re
from typing import Any
from urllib.parse import quote

import msgspec

from fumehood.errors import PublishError, SecretError, UsageError
from fumehood.gateway import client
from fumehood.gateway.commands import HostCommands
from fumehood.gateway.secrets import Secrets
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy.model import Policy
from fumehood.policy.reviewing import GITHUB, REPOSITORY
from fumehood.policy.services import Url
from fumehood.record.masker import Masker
from fumehood.review.diff import Diff, check_scripts
from fumehood.text import one_line, some
from fumehood.threads import offload
from fumehood.workspace import gitfind
from fumehood.workspace.changes import Change

_SECONDS = 120
_LARGEST_REPLY = 32 << 20
_LARGEST_FILE = 100 << 20  # GitHub's own limit
_LARGEST_INLINE, _MOST_ENTRIES = (
    64 << 10,
    200,
)  # text goes with its tree, as each request counts against a limit
_HINTS = {
    401: "check the token",
    403: "the token needs write access to contents and pull requests, and to workflows if the diff has any",
    404: "check the repository's name, and that the token may write to it",
    429: "wait a minute, and run the command again",
}


class Checkout:
    """The owner's own repository, which no sandbox can write."""

    def __init__(self, project: str) -> None:
        self._found = gitfind.checkout_at(project) or gitfind.checkout_above(project)
        self.prefix = f"{project}/".removeprefix(f"{self._found.top}/") if self._found else ""

    def ask(self, *arguments: str) -> str:
        if not self._found:
            return ""
        return os.fsdecode(gitfind.git(*arguments, env={"GIT_DIR": self._found.own}, check=False)).strip()


def _site(api: Url) -> str:
    return "github.com" if api.host == GITHUB.host else api.host.removeprefix("api.")


def repository_of(project: str, policy: Policy, given: str | None) -> str:
    """OWNER/NAME. The project's remote never chooses the server, and so never where the token goes."""
    settings = policy.review.github
    if named := given or settings.repository:
        if not re.fullmatch(REPOSITORY, named):
            raise UsageError(f"{one_line(named)!r} is not a repository; write OWNER/NAME")
        return named
    site = _site(settings.api)
    remote = Checkout(project).ask("config", "--get", "remote.origin.url").rstrip("/").removesuffix(".git")
    if match := re.fullmatch(rf"(?:\w+://)?(?:[^/]*@)?{re.escape(site)}(?::\d+/|[:/])({REPOSITORY})", remote):
        return match[1]
    raise UsageError(
        f"the project has no remote `origin` at {site}; name the repository with --repo OWNER/NAME"
    )


def address_of(policy: Policy, repository: str) -> str:
    return f"{policy.review.github.api.rstrip('/')}/repos/{repository}"


async def token_of(policy: Policy, project: str) -> str:
    if name := policy.review.github.token:
        check_scripts(policy)
        secrets = await offload(lambda: Secrets(policy, HostCommands(policy, project, []), Masker()))
        return await secrets.fill(f"{{{{{name}}}}}")
    token = (os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN") or "").strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise SecretError("a pull request needs a token; export GH_TOKEN, for example from `gh auth token`")
    return token


def _blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()


class Repository:
    def __init__(self, policy: Policy, name: str, token: str) -> None:
        self.name = name
        self._address = address_of(policy, name)
        self._upstream = Upstream([policy])
        self._token = token
        self._trees: dict[str, dict[str, Any]] = {}

    async def call(self, path: str, body: object = None, *, may_lack: bool = False) -> Any:
        """A GET, or with a body a POST. With `may_lack`, what does not exist is None."""
        headers = [
            (b"Authorization", f"Bearer {self._token}".encode()),
            (b"Accept", b"application/vnd.github+json"),
            (b"X-GitHub-Api-Version", b"2022-11-28"),
            (b"User-Agent", b"fumehood"),
            (b"Content-Type", b"application/json"),
        ]
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        url = Url.parse(self._address + path)
        try:
            status, reply = await client.request(
                self._upstream, method, url, headers, data, seconds=_SECONDS, largest=_LARGEST_REPLY
            )
            if may_lack and status == 404:
                return None
            if status in (200, 201):
                return msgspec.json.decode(reply)
        except (Unreachable, msgspec.DecodeError) as error:
            raise PublishError(
                f"{method} {url} failed: {error}; it is safe to run the command again"
            ) from None
        text = reply.decode(errors="replace").replace(self._token, "*****")
        said = "; ".join(re.findall(r'"message":\s*"((?:[^"\\]|\\.)*)"', text))
        hint = f"; {_HINTS[status]}" if status in _HINTS else ""
        raise PublishError(f"GitHub answered {status} to {method} {url}: {one_line(said, 400)}{hint}")

    async def tip(self, branch: str) -> str | None:
        found = await self.call(f"/git/ref/heads/{quote(branch)}", may_lack=True)
        return str(found["object"]["sha"]) if found else None

    async def tree_of(self, commit: str) -> str:
        return str((await self.call(f"/git/commits/{quote(commit)}"))["tree"]["sha"])

    async def entry_at(self, tree: str, path: str) -> dict[str, Any] | None:
        """Folder by folder, because a recursive listing of a big repository is cut short."""
        if tree not in self._trees:
            self._trees[tree] = {
                each["path"]: each for each in (await self.call(f"/git/trees/{tree}"))["tree"]
            }
        name, _, rest = path.partition("/")
        found: dict[str, Any] | None = self._trees[tree].get(name)
        if not rest:
            return found
        return await self.entry_at(found["sha"], rest) if found and found["type"] == "tree" else None


class Push:
    """One commit, whose difference from its parent is the reviewed diff and nothing else."""

    def __init__(self, repository: Repository, diff: Diff) -> None:
        self._repository = repository
        self._diff = diff
        self._checkout = Checkout(diff.project)
        for change in diff.files:
            if change.name.decode(errors="replace") != change.path or (
                change.new and change.new.size > _LARGEST_FILE
            ):
                raise PublishError(
                    f"GitHub cannot take {one_line(change.path)}: it is over 100 MiB, or its name is not UTF-8; "
                    "leave it out with --skip"
                )

    async def _differing(self, commit: str) -> list[str]:
        tree, differing = await self._repository.tree_of(commit), []
        for change in self._diff.files:
            there = await self._repository.entry_at(tree, self._checkout.prefix + change.path)
            expected = change.old and _blob_id(await offload(self._diff.exact, change.old))
            if (there["sha"] if there and there["type"] != "tree" else None) != expected:
                differing.append(change.path)
        return differing

    async def parent_on(self, base: str) -> str:
        """The base's tip; or, if that has moved on in these files, where the project left it."""
        repository = self._repository
        if not (tip := await repository.tip(base)):
            raise PublishError(f"{repository.name} has no branch {one_line(base)}; name one with --base")
        if not (differing := await self._differing(tip)):
            return tip
        head = await offload(self._checkout.ask, "rev-parse", "--verify", "-q", "HEAD")
        compared = head and await repository.call(f"/compare/{tip}...{head}?per_page=1", may_lack=True)
        if compared and not await self._differing(fork := str(compared["merge_base_commit"]["sha"])):
            return fork
        raise PublishError(
            f"the run started from other versions of {some(differing)} than {one_line(base)} has, so a pull request "
            "would show more than was reviewed; push your own changes first, or name their branch with --base"
        )

    async def _entry(self, change: Change) -> dict[str, object]:
        version = change.new or change.old
        assert version
        entry = {"path": self._checkout.prefix + change.path, "mode": f"{version.mode:o}", "type": "blob"}
        if not change.new:
            return {**entry, "sha": None}
        content = await offload(self._diff.exact, version)
        if 0 < len(content) <= _LARGEST_INLINE and b"\0" not in content and content.isascii():
            return {**entry, "content": content.decode()}
        blob = {"content": base64.b64encode(content).decode(), "encoding": "base64"}
        return {**entry, "sha": (await self._repository.call("/git/blobs", blob))["sha"]}

    async def to(self, branch: str, parent: str, message: str) -> str:
        """A branch is never moved. One that holds just this, from an attempt that broke off, is taken as it is."""
        repository = self._repository
        tree = await repository.tree_of(parent)
        files = sorted(
            self._diff.files, key=lambda change: bool(change.new)
        )  # a file may take a folder's place
        for at in range(0, len(files), _MOST_ENTRIES):
            entries = [await self._entry(change) for change in files[at : at + _MOST_ENTRIES]]
            tree = (await repository.call("/git/trees", {"base_tree": tree, "tree": entries}))["sha"]
        if existing := await repository.tip(branch):
            found = await repository.call(f"/git/commits/{quote(existing)}")
            if found["tree"]["sha"] != tree or [each["sha"] for each in found["parents"]] != [parent]:
                raise PublishError(
                    f"the branch {one_line(branch)} exists already; name another with --branch"
                )
            return existing
        commit = await repository.call(
            "/git/commits", {"message": message, "tree": tree, "parents": [parent]}
        )
        await repository.call("/git/refs", {"ref": f"refs/heads/{branch}", "sha": commit["sha"]})
        return str(commit["sha"])
