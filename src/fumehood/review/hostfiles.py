"""Files that some program will run or obey later, outside the sandbox."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

from fumehood.policy.reviewing import ReviewRules
from fumehood.review.diff import Diff
from fumehood.review.manifests import is_unread, reader_for
from fumehood.review.report import Finding
from fumehood.text import some
from fumehood.workspace.base import EXECUTABLE, LINK, Version
from fumehood.workspace.changes import LARGEST_TEXT, Change
from fumehood.workspace.ignore import IgnoreRules
from fumehood.workspace.lockfiles import UNREADABLE

# These act without the owner's asking: on a push, on opening the folder, on installing, on a commit.
_UNASKED = {
    "the sandbox's own policy": r"fumehood\.toml|\.fumehood|\.browserbash",
    "CI settings": r"\.github/(workflows|actions|scripts|codeowners|dependabot\.ya?ml)|\.(gitea|forgejo)/workflows"
    r"|\.gitlab-ci\.ya?ml|\.gitlab/ci|\.circleci|\.buildkite|\.woodpecker(\.ya?ml)?|\.(travis|drone|cirrus)\.ya?ml"
    r"|jenkinsfile|(azure|bitbucket)-pipelines\.ya?ml|\.?appveyor\.ya?ml|cloudbuild\.ya?ml|action\.ya?ml"
    r"|\.readthedocs\.ya?ml|codeowners",
    "editor settings": r"\.vscode|\.idea|\.zed|\.helix|\.devcontainer(\.json)?|[^/]*\.code-workspace"
    r"|\.(exrc|n?vimrc|nvim\.lua|lazy\.lua|dir-locals\.el)",
    "an agent's settings or instructions": r"\.(claude|cursor|codex|gemini|windsurf|cline|roo|kiro)"
    r"|\.(continue|agents|opencode)"
    r"|\.(cursor|windsurf|cline)rules|\.mcp\.json|opencode\.jsonc?|\.aider\.conf\.ya?ml"
    r"|(agents|claude|gemini)(\.local|\.override)?\.md$|\.github/(copilot-instructions\.md|instructions|prompts|agents|hooks)",
    "git hooks or settings": r"\.husky|\.?git-?hooks|\.pre-commit-config\.ya?ml|\.?lefthook(-local)?\.(ya?ml|toml)"
    r"|\.gitmodules|\.lfsconfig|\.gitconfig",
    "run by a shell on entering the folder": r"\.envrc|\.?mise(\.local)?\.toml|\.mise",
    "run when installing": r"^setup\.py|hatch_build\.py|pdm_build\.py|build\.rs|binding\.gyp|\.pnpmfile\.[cm]?js"
    r"|(pre|post)?install\.sh|\.yarn/(releases|plugins)|gradlew|mvnw|gradle/wrapper|\.mvn",
    "an installer's settings": r"\.npmrc|\.yarnrc(\.yml)?|pnpm-workspace\.yaml|bunfig\.toml|pip\.(conf|ini)|uv\.toml"
    r"|\.cargo/config(\.toml)?",
    "run whenever Python starts": r"(site|user)customize\.py",
}
# These run when the owner builds or tests, as the sources do. They are listed, and not held.
_ON_REQUEST = (
    r"(gnu)?makefile|justfile|taskfile\.ya?ml|rakefile|cmakelists\.txt|(docker|container)file[^/]*|tox\.ini"
    r"|(docker-)?compose[^/]*\.ya?ml|noxfile\.py|conftest\.py|[^/]+\.config\.[cm]?[jt]s|build\.gradle(\.kts)?|[^/]+\.sh"
)
_LIFECYCLE = r"(pre|post)?(install|uninstall|prepare|pack|publish|dependencies)|prepublishOnly"


def _anywhere(names: str) -> re.Pattern[str]:
    """Also all below a folder of that name."""
    return re.compile(rf"(?:^|/)(?:{names})(?:/|\Z)", re.IGNORECASE)


_HELD = {what: _anywhere(names) for what, names in _UNASKED.items()}
_ANY_HELD, _LISTED = _anywhere("|".join(_UNASKED.values())), _anywhere(_ON_REQUEST)
_Parts = dict[tuple[str, bool], object]  # by the part's name and whether it is held


def _package_json(text: str) -> _Parts:
    document = json.loads(text)
    scripts = document.get("scripts", {}).items()
    hooks = ("packageManager", "simple-git-hooks", "husky", "lint-staged")
    return {(f"scripts.{name}", bool(re.fullmatch(_LIFECYCLE, name))): each for name, each in scripts} | {
        (name, True): document[name] for name in hooks if name in document
    }


def _pyproject(text: str) -> _Parts:
    document, parts = tomllib.loads(text), {}
    paths = """build-system.build-backend build-system.backend-path tool.setuptools.cmdclass tool.poetry.build
        tool.hatch.build.hooks tool.hatch.metadata.hooks tool.hatch.build.targets.wheel.hooks"""
    for path in paths.split():
        value: Any = document
        for key in path.split("."):
            value = value.get(key, {})
        if value:
            parts[path, True] = value
    return parts


_WITH_PARTS: dict[str, Callable[[str], _Parts]] = {
    "package.json": _package_json,
    "pyproject.toml": _pyproject,
}


def _changed_parts(diff: Diff, change: Change, reader: Callable[[str], _Parts]) -> Iterator[Finding]:
    def parts(version: Version | None) -> _Parts:
        return reader(diff.read(version).decode("utf-8-sig")) if version else {}

    try:
        new = parts(change.new)
    except UNREADABLE:
        yield Finding("host", change.path, "cannot be read, so it may run anything when installing")
        return
    try:
        old = parts(change.old)
    except UNREADABLE:
        old = {}
    for (name, holds), value in new.items():
        if old.get((name, holds)) != value:
            what = "run when installing or committing" if holds else "run when you ask for it"
            yield Finding("host", change.path, what, f"{name} = {value}", holds)


def _held_as(diff: Diff, change: Change) -> str | None:
    path, new = change.path, change.new
    # A link in a folder's place brings any of the project's files there.
    if new and new.mode == LINK and path.lower() in (".github", ".gitlab", ".cargo", ".yarn"):
        return "a link in the place of a folder of settings"
    if _ANY_HELD.search(path):
        return next(what for what, names in _HELD.items() if names.search(path))
    name = path.rpartition("/")[2]
    # git takes any folder with a HEAD for a repository and obeys its config, even for a shell's prompt.
    telltale = {
        "HEAD": (rb"\A(ref:\s*refs/|refs/|[0-9a-fA-F]{40})", "a repository, whose settings git obeys"),
        "config": (rb"(?i)\[(core|include(if)?|alias|filter)[\]\s.]", "git hooks or settings"),
        "setup.py": (rb"\b(setuptools|distutils|skbuild)\b", "run when installing"),
        ".gitattributes": (rb"\b(filter|diff|merge)=(?!lfs\b)", "git hooks or settings"),
    }.get(name) or ((rb"(?m)^import[ \t]", "run whenever Python starts") if name.endswith(".pth") else None)
    if telltale and new and new.size <= LARGEST_TEXT and re.search(telltale[0], diff.read(new)):
        return telltale[1]
    return None


def _uncovered(diff: Diff, change: Change) -> list[str]:
    """What stayed out as ignored, and would be in the next sandbox and the next commit."""
    folder = os.fsdecode(change.name.removesuffix(b".gitignore"))
    old, new = IgnoreRules(), IgnoreRules()
    for rules, version in ((old, change.old), (new, change.new)):
        if version and version.mode != LINK and version.size <= LARGEST_TEXT:
            rules.add(folder, diff.exact(version))
    above = IgnoreRules({b"": b"*\n"})  # with these, only a `!` line lets a path in
    above.add(folder, new.texts.get(os.fsencode(folder), b""))

    def is_let_in(path: str) -> bool:
        was, now, still = (
            rules.ignores(path.rstrip("/"), is_folder=path.endswith("/")) for rules in (old, new, above)
        )
        return (was and not now) or not still

    withheld = diff.start.get("withheld", {})
    return [path for path, reason in withheld.items() if reason == "ignored" and is_let_in(path)]


def _linked(project: str) -> dict[str, str]:
    """Where the links with such names lead, at the project's top: CLAUDE.md is often one."""
    with contextlib.suppress(OSError):
        links = [each for each in os.scandir(project) if each.is_symlink() and _ANY_HELD.search(each.name)]
        return {os.path.relpath(os.path.realpath(each.path), project): each.name for each in links}
    return {}


def host_files(diff: Diff, rules: ReviewRules) -> Iterator[Finding]:
    own = IgnoreRules({b"": "\n".join(rules.hold).encode()})
    linked = _linked(diff.project)
    for change in diff.files:
        path, new = change.path, change.new
        folders = [path[:at] for at, letter in enumerate(path) if letter == "/"] if rules.hold else []
        if what := _held_as(diff, change):
            yield Finding("host", path, f"{what} ({change.kind})")
        elif link := next((name for to, name in linked.items() if f"{path}/".startswith(f"{to}/")), None):
            yield Finding("host", path, "read as settings, through the link", link)
        elif rules.hold and (
            own.ignores(path, is_folder=False) or any(own.ignores(each, is_folder=True) for each in folders)
        ):
            yield Finding("host", path, f"named in the policy's hold ({change.kind})")
        elif new and (new.mode == EXECUTABLE or _LISTED.search(path)):
            yield Finding("host", path, f"run when you ask for it ({change.kind})", holds=False)
        if path.rpartition("/")[2] == ".gitignore" and (uncovered := _uncovered(diff, change)):
            yield Finding("host", path, "no longer keeps out of sandboxes and commits", some(uncovered))
        if (reader := _WITH_PARTS.get(path.rpartition("/")[2])) and new and new.size <= LARGEST_TEXT:
            yield from _changed_parts(diff, change, reader)


def only_in_commits(diff: Diff) -> Iterator[Finding]:
    """A branch is checked out later, so it must not be a way to bring such a file unseen."""
    seen = {change.path for change in diff.files}
    for commit, path, _ in diff.additions:
        if path not in seen and (_ANY_HELD.search(path) or reader_for(path) or is_unread(path)):
            seen.add(path)
            yield Finding("host", path, "settings or dependencies that only a commit changes", commit[:12])
