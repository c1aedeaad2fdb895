"""Finds the owner's toolchains: their install trees, never the credentials that lie beside them.

Only the owner's HOME, PATH and variables are consulted. Nothing in a project can add a mount.
"""

import functools
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fumehood.isolation.backend import HOME, OWN_FILES
from fumehood.isolation.process.image import JAVA_ROOTS
from fumehood.isolation.process.summon import PYTHON

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")

# (the variable that moves it, its place under HOME, its parts to mount, whether the variable goes inside)
_MANAGERS = (
    ("PYENV_ROOT", ".pyenv", ".", True),
    ("RBENV_ROOT", ".rbenv", ".", True),
    ("RUSTUP_HOME", ".rustup", ".", True),
    ("NVM_DIR", ".nvm", "versions alias nvm.sh nvm-exec", True),
    ("FNM_DIR", ".local/share/fnm", "node-versions aliases", False),
    ("VOLTA_HOME", ".volta", ".", True),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", ".", True),
    ("UV_TOOL_DIR", ".local/share/uv/tools", ".", False),
    ("PIPX_HOME", ".local/share/pipx", "venvs shared", False),
    ("PIPX_HOME", ".local/pipx", "venvs shared", False),
    ("ASDF_DATA_DIR", ".asdf", "bin installs lib plugins shims", True),
    ("MISE_DATA_DIR", ".local/share/mise", "installs shims", True),
    ("SDKMAN_DIR", ".sdkman", "candidates", False),
    ("PNPM_HOME", ".local/share/pnpm", "pnpm .tools nodejs global", False),
)
# Of a prefix on PATH. Its etc/ and its dot files are where tokens are kept.
_PREFIX_PARTS = "bin lib lib64 libexec include share conf pkg src api ssl release pyvenv.cfg VERSION go.env"
_PROGRAM_FOLDERS = ("bin", "sbin", "shims", "condabin")


class Toolchains(NamedTuple):
    mounts: tuple[str, ...]
    environment: dict[str, str]
    home_files: dict[str, bytes]


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _install_tree(folder: str, home: str) -> list[str]:
    """What the programs in `folder` need."""
    prefix, name = os.path.split(folder)
    if name not in _PROGRAM_FOLDERS:
        return []
    # A prefix that is also somebody's working folder has only its programs taken.
    real = os.path.realpath(prefix)
    installed = any(os.path.isdir(f"{prefix}/{part}") for part in ("lib", "libexec"))
    if (
        not installed
        or is_within(os.path.realpath(home), [real])
        or ".local" in (os.path.basename(prefix), os.path.basename(real))
        or os.path.exists(f"{prefix}/.git")
    ):
        return [folder]
    parts = _PREFIX_PARTS.split()
    if not os.path.exists(f"{prefix}/go.env"):
        parts = [part for part in parts if part not in ("src", "api", "pkg")]
    if not os.path.exists(f"{prefix}/release"):  # only a JDK needs its conf/
        parts.remove("conf")
    if not os.path.exists(f"{prefix}/conda-meta"):
        parts.remove("ssl")
    return [folder, *(f"{prefix}/{part}" for part in parts)]


def _linked_programs(folder: str) -> Iterator[str]:
    """Each step on the way from a link in `folder` to its program."""
    try:
        links = [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
    except OSError:
        return
    for path in links:
        for _ in range(8):
            if not os.path.islink(path):
                break
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
            yield path


def _outermost(paths: Iterable[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for path in sorted(set(paths)):
        if not is_within(path, [*SYSTEM, *kept]) and os.path.exists(path):
            kept.append(path)
    return tuple(kept)


def interpreter_mounts() -> tuple[str, ...]:
    """The supervisor brings our own interpreter, so that it never depends on the project's."""
    prefix = PYTHON.rsplit("/", 2)[0]
    return _outermost([PYTHON, f"{prefix}/lib", f"{prefix}/{sys.platlibdir}"])


def find(project: str) -> Toolchains:
    moved = tuple(os.environ.get(manager[0], "") for manager in _MANAGERS)
    found = _find(project, os.path.expanduser("~"), os.environ.get("PATH", ""), moved)
    return found._replace(mounts=tuple(filter(os.path.exists, found.mounts)))


@functools.lru_cache(maxsize=32)
def _find(project: str, home: str, search_path: str, moved: tuple[str, ...]) -> Toolchains:
    mounts: list[str] = []
    environment: dict[str, str] = {}
    for (variable, usual, parts, passes), place in zip(_MANAGERS, moved, strict=True):
        root = os.path.normpath(place) if os.path.isabs(place) else f"{home}/{usual}"
        if os.path.isdir(root):
            mounts += [os.path.normpath(f"{root}/{part}") for part in parts.split()]
            environment |= {variable: root} if passes else {}

    def in_project(path: str) -> bool:
        # Any step of the way counts: the project could make `bin` a link to the owner's keys.
        steps = [path[:end] for end, letter in enumerate(f"{path}/") if letter == "/" and end]
        return any(is_within(os.path.realpath(step), [project]) for step in steps)

    folders = list(
        dict.fromkeys(os.path.normpath(each) for each in search_path.split(":") if each[:1] == "/")
    )
    for folder in folders:
        # Under WSL, PATH reaches into the Windows user's files.
        if in_project(folder) or (
            is_within(folder, [*SYSTEM, "/mnt/c", "/snap"]) and folder != "/usr/local/bin"
        ):
            continue
        if tree := _install_tree(folder, home):
            mounts += tree
            for program in set(_linked_programs(folder)):
                if not is_within(program, [*SYSTEM, "/etc", *mounts]) and _is_program(program):
                    mounts += (
                        []
                        if in_project(program)
                        else _install_tree(os.path.dirname(program), home) or [program]
                    )
    mounts += _install_tree(os.path.dirname(PYTHON), home)
    # What `pip install --user` has put there stays importable, while the sandbox's own installs go to its HOME.
    user_sites = glob.glob(".local/lib/python3*/site-packages", root_dir=home)
    mounts += [f"{home}/{site}" for site in user_sites]
    home_files = {
        f"{site}/host.pth": f"import site; site.addsitedir({f'{home}/{site}'!a})\n".encode()
        for site in user_sites
    }
    chosen = _outermost(
        path for path in mounts if not is_within(os.path.realpath(home), [os.path.realpath(path)])
    )
    chosen = tuple(path for path in chosen if not is_within(path, [project]))
    visible = [folder for folder in folders if is_within(folder, [*SYSTEM, *chosen, project])]
    path = list(dict.fromkeys([f"{HOME}/.local/bin", *visible, *_SYSTEM_PATH, f"{OWN_FILES}/bin"]))
    return Toolchains(chosen, environment | {"PATH": ":".join(path)} | _java(path), home_files)


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _java(path: list[str]) -> dict[str, str]:
    """A distribution's Java reads our /etc. Any other has roots of its own, and must be told."""
    java = next(
        (os.path.realpath(f"{folder}/java") for folder in path if _is_program(f"{folder}/java")), None
    )
    if java is None or os.path.realpath(f"{os.path.dirname(java)}/../lib/security/cacerts") == JAVA_ROOTS:
        return {}
    return {"JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={JAVA_ROOTS}"}
