"""The watcher, the cutter and the vectors, each against a plain way of doing the same."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumehood import Policy, PolicyError
from fumehood.guest import passages
from fumehood.guest.index import Index
from fumehood.guest.inotify import Inotify
from fumehood.guest.tree import DELETED, Tree
from fumehood.lookup.search import fused
from fumehood.lookup.vectors import Vectors, quantised
from fumehood.policy.grants import grants

PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
STEPS = st.tuples(st.sampled_from(["write", "write", "move", "remove", "link", "look"]), PATHS, PATHS)


def act(verb, path, other, content):
    with contextlib.suppress(OSError):
        if verb == "write":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        elif verb == "move":
            path.rename(other)
        elif verb == "link":
            path.symlink_to(other)
        elif verb == "remove":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("events", ["arrive", "are lost", "cannot be had"])
@settings(max_examples=60)
@given(steps=st.lists(STEPS, min_size=5, max_size=30))
def test_the_tree_misses_no_change(events, steps):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        if events == "are lost":
            patch.setattr(Inotify, "take", lambda _: None)
        elif events == "cannot be had":
            patch.setattr(Inotify, "add", lambda *_: -1)
        tree, known = Tree(root, [], gitignore=False), {}
        for number, (verb, path, other) in enumerate([*steps, ("look", "a", "a")]):
            act(verb, Path(root, path), Path(root, other), f"{number:02}")
            if verb == "look":
                for each, change in tree.changes().items():
                    known[each] = None if change == DELETED else Path(root, each).read_text()
                files = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
                real = {
                    str(each.relative_to(root)): each.read_text() for each in files if not each.is_symlink()
                }
                assert {each: text for each, text in known.items() if text} == real
        os.close(tree._inotify._fd)


def test_an_edit_touches_one_file_of_the_index_also_after_a_flood_of_events(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    index = Index(str(tmp_path), [])
    assert index.update(look=True) == 0
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
        os.utime(tmp_path / "a")
        os.utime(tmp_path / "c")
    (tmp_path / "b").write_text("new")
    assert index.update(look=True) == 0
    assert index.news(3, 0, 10) == {"added": [(4, "b", "new")], "removed": [(2, 3)], "last": 4}


@given(
    st.lists(st.sampled_from(["\n", "\n\n", "\r\n", "  ", "é" * 700, "word " * 30, "x"]), max_size=40).map(
        "".join
    )
)
def test_passages_lose_nothing_and_know_their_lines(text):
    cut = list(passages.cut(text))
    assert "".join("".join(passage for _, passage in cut).split()) == "".join(text.split())
    for line, passage in cut:
        assert len(passage) <= passages.LONGEST
        assert all(part in text.split("\n")[line - 1 + at] for at, part in enumerate(passage.split("\n")))


@pytest.fixture(scope="module")
def small_index(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("index")).joinpath("a").write_text("walrus")
    index = Index(str(folder), [])
    index.update(look=True)
    return index


@given(st.text(st.sampled_from('"*():^-+{} aANDORé²\u0301') | st.characters(codec="utf-8"), max_size=20))
def test_no_query_is_taken_for_syntax(small_index, noise):
    assert [each for rank in small_index.ranked(f"{noise} walrus", "", 5) for each in rank] == [1]


def test_the_nearest_vectors_are_found_among_many_and_removed_ones_are_not():
    random = np.random.default_rng(1)
    values = np.array([quantised(each) for each in random.normal(size=(6000, 100))])
    vectors = Vectors(100)
    for start in range(0, 6000, 500):
        numbers = range(start + 1, start + 501)
        vectors.add(numbers, [f"d{each % 3}/f" for each in numbers], values[start : start + 500])
        vectors.remove([(start + 1, start + 11)])
    for number in (300, 4400, 6000):
        query = quantised(values[number - 1] + random.normal(size=100) * 30)
        assert vectors.nearest(query, "", 5)[0] == vectors.nearest(query, f"d{number % 3}", 5)[0] == number
        assert number not in vectors.nearest(query, f"d{(number + 1) % 3}", 5)
    assert 505 not in vectors.nearest(values[504], "", 5)
    assert vectors.nearest(values[0], "d", 5) == Vectors(100).nearest(values[0], "", 5) == []


def test_what_both_rankings_have_comes_first():
    assert fused([1, 2, 3], [4, 3]) == [3, 1, 4, 2]


def test_the_policy_shows_and_checks_its_sections():
    policy = Policy(
        search={"model": "a/b"}, language_servers={"go": {"command": ["gopls"], "extensions": [".go"]}}
    )
    assert grants(policy) == [
        "have the embedding model a/b run on this machine, for search",
        "run `gopls` inside, as the language server for go",
    ]
    for server, cause in [
        ({}, "serves no file"),
        ({"extensions": ["*.go"]}, "not an extension"),
        ({"comand": []}, "command"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            Policy(language_servers={"go": {"command": ["gopls"], **server}})
