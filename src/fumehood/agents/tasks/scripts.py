"""The project's files that a check runs as programs, by itself or through a script, make or npm."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from fumehood.agents.tasks import manifests
from fumehood.isolation.backend import WORKSPACE
from fumehood.workspace.project import read_small

_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|ruby|perl|php|tsx|deno|bun|source|\.")
_LEADING = re.compile(
    r"cd|env|exec|time|timeout|nice|xvfb-run|uv|poetry|pipenv|pdm|coverage|run|npx|if|then|else|do|!|[\d.]+[smh]?"
)
_WITH_VALUE = re.compile(r"-[WXor]|-[a-z]+o|--(with|extra|group|python|require|import|loader)")
# Further in, a check also runs the program under test, which the agent must be free to change.
_CHECKING = re.compile(r"(.*[/_.-])?(tests?|checks?|verify|suite|specs?)([/_.-].*)?|.*\.(ba)?sh")
_MOST_READ = 100


def _comes_first(word: str, option: str) -> bool:
    """Whether the program is still to come."""
    is_wrapper = _LEADING.fullmatch(word) or _INTERPRETER.fullmatch(os.path.basename(word))
    return bool(is_wrapper or _WITH_VALUE.fullmatch(option))


def scripts_in(command: str, folder: str = "") -> Iterator[str]:
    """The files that a command runs as programs; not those that it only names."""
    lines = [line for line in command.replace("\\\n", " ").split("\n") if not line.lstrip().startswith("#")]
    lexer = shlex.shlex(" ; ".join(lines), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters, expecting, option = True, "", True, ""
    with contextlib.suppress(ValueError):  # the shell will say what is wrong with it
        for word in lexer:
            if not word.strip("();&|"):
                expecting = True
            elif expecting and option == "cd":
                folder, expecting = os.path.join(folder, word), False
            elif not expecting or _comes_first(word, option):
                pass
            elif re.fullmatch("-[a-z]*c", option):
                expecting = False
                yield from scripts_in(word, folder)
            elif not (word.startswith("-") or "=" in word):
                expecting = False
                module = [word.replace(".", "/") + ending for ending in (".py", "/__main__.py")]
                # A `cd` in a subshell ends with it, so both places count.
                for name in module if option == "-m" else [word]:
                    for place in {folder, ""}:
                        yield os.path.normpath(os.path.join(place, name)).removeprefix(f"{WORKSPACE}/")
            option = word


def _npm_scripts(project: str) -> dict[str, str]:
    try:
        scripts = manifests.parsed("package.json", read_small(f"{project}/package.json") or b"")["scripts"]
        return {name: str(command) for name, command in scripts.items()}
    except ValueError, KeyError, AttributeError:
        return {}


def _commands_behind(project: str, path: str) -> list[str]:
    if path in ("npm", "pnpm", "yarn"):
        return list(_npm_scripts(project).values())
    name = "Makefile" if path == "make" else path
    text = "" if name.startswith(("/", "../")) else (read_small(f"{project}/{name}") or b"").decode("latin-1")
    text = text.partition("\0")[0]  # a script may end in an archive
    if path == "make":
        return [re.sub(r"^\$[({]\w+[)}] ", "", each) for each in re.findall(r"(?m)^\t[@+-]*(.*)", text)]
    return text.split("\n") if path.endswith(".sh") or re.match(r"#!.*sh\b", text) else []


def run_by(project: str, commands: Sequence[str]) -> set[str]:
    tests = [line for name, line in _npm_scripts(project).items() if re.match("(pre|post)?test", name)]
    found = {path.removeprefix(f"{project}/") for each in (*commands, *tests) for path in scripts_in(each)}
    waiting = sorted(found)
    for path in itertools.islice(waiting, _MOST_READ):
        for inner in (each for command in _commands_behind(project, path) for each in scripts_in(command)):
            if inner not in found and (
                _CHECKING.fullmatch(inner) or inner in ("make", "npm", "pnpm", "yarn")
            ):
                found.add(inner)
                waiting.append(inner)
    return found
