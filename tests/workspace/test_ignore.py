import os
import re
import subprocess
import tempfile

from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.shell import write

from fumehood.workspace.ignore import IgnoreRules

PIECES = [
    "a",
    "b",
    "ab",
    "*",
    "**",
    "?",
    "/",
    "/",
    "[ab]",
    "[!a]",
    "[a-c]",
    "[[:alpha:]]",
    "\\a",
    ".x",
    " ",
    "\\ ",
    "[",
    "é",
]
GLOB = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)
# Left out is `b**/`: against its own manual, git takes that for `b` and then a leading `**/`.
PATTERN = st.tuples(
    st.sampled_from(["", "", "!", "#"]),
    GLOB.filter(lambda glob: not re.match(r"[^*?[\\]*[^*?[\\/]\*\*", glob)),
)
RULES = st.lists(PATTERN.map("".join), max_size=4).map("\n".join)
FILES = [
    f"{folder}{name}"
    for folder in ("", "a/", "a/a/", "a/b/", "b/", "b/a/b/")
    for name in ("ab", "b.x", "c", "a ", "é")
]


def is_ignored(rules, path):
    folders = [path[:at] for at, letter in enumerate(path) if letter == "/"]
    return any(rules.ignores(folder, is_folder=True) for folder in folders) or rules.ignores(
        path, is_folder=False
    )


@settings(max_examples=300)
@given(RULES, RULES)
@example("*\n!*/\n!*.x", "")
@example("b\\/c", "[/[ab]")
@example("\ufeffc\r\nb/**\r\n!b/a", "!c")
def test_the_rules_agree_with_git(top, nested):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, dict.fromkeys(FILES, "") | {".gitignore": top, "a/.gitignore": nested})
        listed = subprocess.check_output(
            "git init -q && git ls-files -zo --exclude-standard", shell=True, cwd=folder
        )
    rules = IgnoreRules()
    rules.add("", top.encode())
    rules.add("a/", nested.encode())
    assert {path for path in FILES if not is_ignored(rules, path)} == set(
        os.fsdecode(listed).split("\0")
    ) & set(FILES)


def test_a_hostile_pattern_is_still_quick():
    rules = IgnoreRules({b"": b"*a" * 40 + b"b\n" + b"**/a/" * 30 + b"b"})
    assert not rules.ignores("a/" * 100 + "a" * 250, is_folder=False)
    assert rules.ignores("a" * 250 + "b", is_folder=False)
