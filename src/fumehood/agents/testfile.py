"""Finds and reads `*_test.md` files."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from markdown_it import MarkdownIt

from fumehood.agents import forms
from fumehood.agents.files import read_text
from fumehood.errors import UsageError
from fumehood.text import one_line

_MOST_STEPS, _MOST_IMPORTS, _DEEPEST = 2000, 1000, 30
_LONGEST_FRONT_MATTER, _MOST_WRAPS = 8192, 50
_FRONT = re.compile(r"\A\s*---[ \t]*\n(.*?\n)??(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_ITEM = re.compile(r"(\s*)(?:[-*+\u2022\u2013]|\d{1,9}[.)])(\s+|(?<!\*)(?=[A-Z]))?(?:\[[ xX]\]\s+)?(\S.*)")
_IMPORT = re.compile(r"(?i)@import\b:?\s*(.*)")
# What is nested in such an item means nothing without it.
_GOVERNING = re.compile(r"(?i)[*_]*(verify|check|ensure|confirm|assert|expect|make sure|fill|enter)\b")
_RULE = re.compile(r"[-*_\s]+")
_COMMENT = re.compile(r"<!--.*?-->")
_QUOTES = "'\"`<>\u2018\u2019\u201c\u201d"
_PASTED = str.maketrans({"\xa0": " ", "\u200b": "", "\ufeff": ""})
_OWN_FOLDERS = (".fumehood", ".browserbash")
_markdown = MarkdownIt("commonmark").disable(["code", "inline"])  # an indented list is still a list


class TestFile(NamedTuple):
    title: str
    steps: list[str]
    auth: str | None
    sign_in: list[str]


def find_tests(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    found = []
    for path in (Path(os.path.abspath(each)) for each in paths):
        if not path.exists():
            raise UsageError(f"there is no {one_line(os.path.relpath(path))}; check the path")
        found += [] if path.is_dir() else [path]
        for folder, below, names in os.walk(path):
            below[:] = sorted(each for each in below if each in _OWN_FOLDERS or not _is_foreign(each))
            found += [Path(folder, name) for name in sorted(names) if name.endswith("_test.md")]
    return list(dict.fromkeys(found))


def _is_foreign(folder: str) -> bool:
    return folder.startswith(".") or folder in ("node_modules", "site-packages")


def _prose(text: str, name: str) -> list[str]:
    """The lines, with code fences and comments blanked."""
    lines = text.split("\n")
    for token in _markdown.parse(f"{text}\n\nend"):  # only a block that is left open takes in that word
        is_comment = token.type == "html_block" and token.content.lstrip().startswith("<!--")
        if token.map and (token.type == "fence" or is_comment):
            if token.map[1] > len(lines) + 1 and any(map(_item, lines[token.map[0] :])):
                opening = one_line(lines[token.map[0]].strip(), 40)
                raise UsageError(
                    f"{name}: {opening} is never closed, and would hide the steps after it; close it"
                )
            lines[token.map[0] : token.map[1]] = [""] * len(lines[token.map[0] : token.map[1]])
    return [_uncommented(line).rstrip() for line in lines]


def _uncommented(line: str) -> str:
    """Past the last closing mark, each opening one would cost a search to the end."""
    start, mark, rest = line.rpartition("-->")
    return _COMMENT.sub("", start + mark) + rest


def _item(line: str) -> tuple[int, str] | None:
    """Its depth and its text. With no space after its mark, it must read as a step."""
    if not (item := _ITEM.fullmatch(line)) or _RULE.fullmatch(line):
        return None
    is_step = item[2] is not None or forms.parse(item[3][: forms.LONGEST_STEP]).kind != "model"
    return (len(item[1].expandtabs(4)), item[3]) if is_step else None


def _under(headings: list[tuple[int, str]], text: str) -> str:
    """Such as "Oops" under "Verify that none of these shows:"."""
    if _IMPORT.fullmatch(text) or _GOVERNING.match(text) or forms.parse(text).kind != "model":
        return text
    return " ".join(
        [*itertools.dropwhile(lambda each: not _GOVERNING.match(each), (h for _, h in headings)), text]
    )


def _continues(step: str, line: str) -> bool:
    """An editor wraps a sentence without indenting it, and half a check could pass."""
    return line[:1].isspace() or (line[:1].islower() and forms.parse(step).kind == "model")


def _items(lines: list[str]) -> list[tuple[int, str]]:
    items: list[tuple[int, str]] = []
    is_open, wraps = False, 0
    for line in lines:
        if item := _item(line):
            items.append(item)
            is_open, wraps = True, 0
        elif _IMPORT.fullmatch(line.strip()):
            items.append((0, line.strip()))
            is_open = False
        elif is_open := is_open and _continues(items[-1][1], line):
            items[-1] = items[-1][0], f"{items[-1][1]} {line.strip()}"
            forms.check_length(items[-1][1])
            if (wraps := wraps + (not line[0].isspace())) > _MOST_WRAPS:
                raise UsageError(
                    f"a step goes on over {_MOST_WRAPS} lines that are not indented; indent them"
                )
    return items


def _steps(lines: list[str]) -> Iterator[str]:
    """An item that only names the items nested in it, as in "Sign in:", is no step."""
    headings: list[tuple[int, str]] = []
    for (depth, text), (next_depth, _) in itertools.pairwise([*_items(lines), (0, "")]):
        headings = [each for each in headings[-_DEEPEST:] if each[0] < depth]
        if next_depth > depth and text.rstrip("*_").endswith(":"):
            headings.append((depth, text))
        else:
            yield _under(headings, text) if headings else text


def _split(text: str, path: Path) -> tuple[str, list[str]]:
    front = _FRONT.match(text := text.translate(_PASTED))
    if front and not re.search(r"(?m)^[\w-]+:", front[0]):  # two rules, with steps between them
        front = None
    return (front[1] if front else ""), _prose(
        text[front.end() if front else 0 :], one_line(os.path.relpath(path))
    )


class _Splicer:
    def __init__(self, project: Path) -> None:
        self._project = project
        self._imports = 0
        self._read: dict[Path, list[str]] = {}

    def steps(self, items: Iterable[str], chain: list[Path]) -> Iterator[str]:
        for item in items:
            if named := _IMPORT.fullmatch(item):
                yield from self._imported(named[1].strip(_QUOTES).replace("\\", "/"), chain)
            else:
                yield item

    def _imported(self, written: str, chain: list[Path]) -> Iterator[str]:
        path, here = Path(os.path.realpath(chain[-1].parent / written)), one_line(os.path.relpath(chain[-1]))
        self._imports += 1
        if path in chain:
            cycle = " -> ".join(
                one_line(os.path.relpath(each)) for each in (*chain[chain.index(path) :], path)
            )
            raise UsageError(f"the imports form a cycle: {cycle}; remove one of them")
        if self._imports > _MOST_IMPORTS or len(chain) > _DEEPEST:
            raise UsageError(f"{here}: a test has at most {_MOST_IMPORTS:,} imports, {_DEEPEST} deep")
        if path.suffix.lower() not in (".md", ".markdown"):
            raise UsageError(f"{here} imports {one_line(written)}, which is not a Markdown file")
        if path not in self._read:
            self._read[path] = list(_steps(_split(read_text(path, within=self._project), path)[1]))
        yield from self.steps(self._read[path], [*chain, path])


def _settings(front: str, name: str) -> tuple[str | None, list[str]]:
    if len(front) > _LONGEST_FRONT_MATTER:
        raise UsageError(f"{name}: the front matter is over 8 KB; move notes below it")
    try:
        straight = re.sub("[\u2018\u2019\u201c\u201d]", '"', front)
        settings = (
            yaml.load(straight, yaml.BaseLoader) or {}
        )  # which makes nothing but text, lists and tables
    except yaml.YAMLError, RecursionError, ValueError, OverflowError:  # the last two are of a wrong \U escape
        settings = None
    if not isinstance(settings, dict):
        raise UsageError(f"{name}: the front matter is not valid YAML; write lines such as `version: 2`")
    if settings.get("version", "1") not in ("1", "2"):
        raise UsageError(f"{name}: its version is not 1 or 2, which are the ones that fumehood reads")
    auth, sign_in = settings.get("auth", ""), settings.get("sign_in", [])
    sign_in = sign_in.replace(",", " ").split() if isinstance(sign_in, str) else sign_in
    if not isinstance(sign_in, list) or not all(isinstance(each, str) for each in (auth, *sign_in)):
        raise UsageError(f"{name}: auth takes the name of a saved login, and sign_in a list of origins")
    return auth or None, sign_in


def read_test(path: Path, project: Path) -> TestFile:
    name = one_line(os.path.relpath(path))
    front, lines = _split(read_text(path, within=project if path.is_relative_to(project) else None), path)
    steps = []
    for step in _Splicer(project).steps(_steps(lines), [Path(os.path.realpath(path))]):
        steps.append(step)
        if len(steps) > _MOST_STEPS:
            raise UsageError(f"{name} has over {_MOST_STEPS:,} steps; split it")
    if not steps:
        raise UsageError(
            f"{name} has no steps; write each as a list item, such as `- Open https://example.com`"
        )
    title = next((line.strip()[2:].strip() for line in lines if line.lstrip().startswith("# ")), path.stem)
    return TestFile(title, steps, *_settings(front, name))
