"""Which folder may be a project, and which of its files are not ordinary sources."""

import contextlib
import os
import pwd
import re
import stat
from collections.abc import Collection
from pathlib import Path

from fumehood.errors import WorkspaceError

_SYSTEM_FOLDERS = (
    "/tmp",
    "/var/tmp",
    "/dev/shm",
    "/usr/local",
    "/usr/lib",
    "/usr/bin",
    "/usr/share",
    "/etc",
    "/usr",
)
_KERNEL_FOLDERS = ("/proc/", "/sys/")

# Ignored, yet needed for work to go on as it does outside.
_TREES = """node_modules bower_components vendor .venv venv .tox .nox __pypackages__ .pixi .yarn .pnpm-store
    target build dist out _build deps .next .nuxt .svelte-kit .turbo"""
_DEPENDENCIES = frozenset(_TREES.split())
_BUILD_PRODUCT = re.compile(r".*\.(egg-info|so)|_version\.py|\.pnp\.(cjs|loader\.mjs)")
# Ignored even where no rule says so.
_ALWAYS_IGNORED = frozenset(("node_modules", ".tox", ".nox"))
_VIRTUALENV = frozenset(
    ("bin", "lib", "lib64", "include", "share", "etc", "man", "local", "pyvenv.cfg", "CACHEDIR.TAG")
)
CACHES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"))

_CREDENTIALS = re.compile(
    r"\.env(\..+)?|.+\.env|\.envrc|\.dev\.vars|[._]netrc|\.pypirc|\.pgpass|\.git-credentials|\.htpasswd|\.dockercfg"
    r"|\.vault-token|\.s3cfg|\.boto|kubeconfig|\.?credentials(\.(json|toml|ya?ml))?|secrets?\.(json|toml|ya?ml)"
    r"|client_secret.*\.json|service[-_]?account.*\.json|.*\.tfstate(\.backup)?|.*\.kdbx"
)
_CREDENTIAL_FOLDERS = frozenset((".ssh", ".aws", ".gnupg", ".kube", ".azure"))
_TEMPLATE = re.compile(r"(.*\.)?(example|sample|template|dist|defaults?)(\..*)?")
_KEYS = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|jks|keystore|ppk|key)")
_TEST_FOLDERS = frozenset(("test", "tests", "testdata", "fixtures", "__tests__", "spec"))
# Often harmless, and then needed; so these go by their content.
_TELLTALES = {
    r".*\.pem": rb"PRIVATE KEY",
    r"\.npmrc|\.yarnrc(\.yml)?": rb"(?i)(_auth|_password|authtoken|authident)\w*\s*[=:]\s*(?![\"']?\$\{)\S|://[^/\s]*@",
}
_MAY_BE_CREDENTIAL = re.compile("|".join([_CREDENTIALS.pattern, _KEYS.pattern, *_TELLTALES]))


def homes() -> set[str]:
    found = {os.path.expanduser("~")}
    with contextlib.suppress(KeyError):
        found.add(pwd.getpwuid(os.geteuid()).pw_dir)
    return {os.path.realpath(home) for home in found}


def holds_home(folder: str) -> bool:
    return any(Path(home).is_relative_to(folder) for home in homes())


def check_project(folder: str | os.PathLike[str], state_home: Path) -> str:
    """The folder's real path, if it can be a project."""
    try:
        project = os.path.realpath(folder)
    except OSError, ValueError:
        project = ""
    if not os.path.isdir(project):
        raise WorkspaceError(f"the workspace {os.fspath(folder)!r} is not a folder; name one that exists")
    if holds_home(project):
        problem = "holds your home folder, with all its keys"
    elif (
        project in _SYSTEM_FOLDERS
        or f"{project}/".startswith(_KERNEL_FOLDERS)
        or project in ("/dev", "/run", "/var")
    ):
        problem = "is a system folder"
    elif Path(project).is_relative_to(state_home):
        problem = "is in fumehood's state folder"
    else:
        return project
    raise WorkspaceError(
        f"{project} {problem}, and is never taken as the project; "
        "go to a project's folder, name one with --workspace DIR, or use --no-workspace"
    )


def is_virtualenv(names: Collection[str]) -> bool:
    """By a folder's entries. One that also has sources, after `python -m venv .`, is not."""
    return "pyvenv.cfg" in names and all(name in _VIRTUALENV or name.startswith(".") for name in names)


def is_always_ignored(name: str, *, is_virtualenv: bool) -> bool:
    return is_virtualenv or name in _ALWAYS_IGNORED or name in CACHES


def is_dependency(name: str, *, is_virtualenv: bool) -> bool:
    return is_virtualenv or name in _DEPENDENCIES or bool(_BUILD_PRODUCT.fullmatch(name))


def is_credential_folder(name: str) -> bool:
    return name in _CREDENTIAL_FOLDERS


def is_credential(project: str, path: str) -> bool:
    """The second line of defence, for files that git does not ignore."""
    folder, _, name = path.lower().rpartition("/")
    if path.endswith("/.git/config"):  # of a dependency that was cloned
        return bool(re.search(rb"(?i)https?://[^/\s]*@|extraheader", read_small(f"{project}/{path}") or b""))
    if not _MAY_BE_CREDENTIAL.fullmatch(name) or _TEMPLATE.fullmatch(name):
        return False
    if _CREDENTIALS.fullmatch(name):
        return True
    if _TEST_FOLDERS.intersection(folder.split("/")):  # test suites need their throwaway keys
        return False
    telltale = next((sign for names, sign in _TELLTALES.items() if re.fullmatch(names, name)), None)
    return telltale is None or bool(re.search(telltale, read_small(f"{project}/{path}") or b""))


def read_small(path: str, most: int = 4 << 20) -> bytes | None:
    """A regular file's first bytes. None for a link or a pipe, with which a project could trick us."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(most)
    except OSError:
        return None
