import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import keys
from support.shell import sh

from fumehood import HeldError, Policy, Review
from fumehood.policy.services import Url
from fumehood.review.dependencies import is_approved
from fumehood.review.manifests import reader_for
from fumehood.workspace.lockfiles import UNREADABLE

NPM = "https://registry.npmjs.org/a/-/a-1.0.0.tgz"
WHEEL = "https://files.pythonhosted.org/packages/a-1.0.0-py3-none-any.whl"
# Each names the package a, at URL and with the hash HASH.
LOCKS = {
    "requirements.txt": (WHEEL, "a @ URL \\\n    --hash=sha256:HASH\n    # via b\n"),
    "uv.lock": (WHEEL, '[[package]]\nname = "a"\nversion = "1.0.0"\nsource = { registry = "https://pypi.org/simple" }\nwheels = [{ url = "URL", hash = "sha256:HASH" }]\n'),
    "pylock.toml": (WHEEL, '[[packages]]\nname = "a"\nversion = "1.0.0"\nwheels = [{ url = "URL", hashes = { sha256 = "HASH" } }]\n'),
    "poetry.lock": (WHEEL, '[[package]]\nname = "a"\nversion = "1.0.0"\nfiles = [{ file = "a.whl", hash = "sha256:HASH" }]\n[package.source]\ntype = "url"\nurl = "URL"\n'),
    "Pipfile.lock": (WHEEL, '{"default": {"a": {"version": "==1.0.0", "file": "URL", "hashes": ["sha256:HASH"]}}}'),
    "package-lock.json": (NPM, '{"packages": {"": {}, "node_modules/a": {"version": "1.0.0", "resolved": "URL", "integrity": "sha512-HASH"}}}'),
    "yarn.lock": (NPM, '# yarn lockfile v1\n\n"alias@npm:a@^1.0.0":\n  version "1.0.0"\n  resolved "URL"\n  integrity sha512-HASH\n'),
    "pnpm-lock.yaml": (NPM, "packages:\n\n  a@1.0.0:\n    resolution: {integrity: sha512-HASH, tarball: URL}\n    deprecated: see https://a.test\n\nsnapshots:\n\n  a@1.0.0: {}\n"),
}  # fmt: skip


def locks(url=lambda usual: usual, digest="11"):
    return {
        name: text.replace("URL", url(usual)).replace("HASH", digest) for name, (usual, text) in LOCKS.items()
    }


def flags(report):
    return sorted((each.place, each.what) for each in report.flags)


def test_each_lock_file_gives_name_version_hash_and_source(changed):
    report = Review(changed(locks()).id).report()
    assert flags(report) == sorted((name, "a new dependency") for name in LOCKS)
    for each in report.dependencies:
        assert (each.name, each.hashes[0][-2:], each.approved) == ("a", "11", True)
        assert each.version == "1.0.0" or each.file == "requirements.txt"
        assert each.sources


@pytest.mark.parametrize(
    ("after", "what"),
    [
        (locks(lambda usual: usual.replace(".org", ".org.b.test")), "a source that is no approved registry"),
        (locks(lambda usual: usual.replace("/a", "/b")), "another package's file under this name"),
        (locks(digest="22"), "the same version with another hash, or with none"),
    ],
)
def test_a_known_package_cannot_be_swapped(changed, after, what):
    assert flags(Review(changed(after, before=locks()).id).report()) == sorted((name, what) for name in LOCKS)


def test_an_upgrade_and_a_removal_are_listed_and_not_held(changed):
    before = {"requirements.txt": "a==1\nb==1\n", "package.json": '{"dependencies": {"c": "^1"}}'}
    after = {
        "requirements.txt": "\ufeffA==2  # newer\r\n-e .\r\n",
        "package.json": '{"dependencies": {"c": "^2"}}',
    }
    report = Review(changed(after, before=before).id).report()
    assert not report.held
    listed = {(each.name, each.change, each.version, each.was) for each in report.dependencies}
    assert listed >= {("A", "changed", "2", "1"), ("b", "removed", "1", ""), ("c", "changed", "^2", "^1")}


def test_a_manifest_that_is_not_read_is_held_in_the_files_and_in_a_commit(changed):
    held = {"go.mod": "require b.test/a v1", "setup.py": "import hidden", "a/setup.py": "setup(name='a')"}
    commit = "echo a > Cargo.lock; git add Cargo.lock; git commit -qm lock; rm Cargo.lock pom.xml"
    sh("git init -q; git commit -q --allow-empty -m start")
    box = changed(held | {"main.go": "", "app/setup.py": "a = 1"}, commit, before={"pom.xml": ""})
    assert {each.place for each in Review(box.id).report().flags} == {*held, "Cargo.lock"}
    with pytest.raises(HeldError, match=r"go\.mod: its dependencies were not checked"):
        box.apply()
    assert box.apply(skip=list(held), commits=False).files == ["app/setup.py", "main.go", "pom.xml"]


def test_manifests_and_their_registries(changed):
    files = {
        "ok/pyproject.toml": '[project]\ndependencies = ["a[x]>=1; os_name == \'posix\'"]\n[[tool.uv.index]]\nurl = "https://a.test/pypi/simple"\n',
        "ok/package.json": json.dumps({"dependencies": {"a": "workspace:*", "b": "file:../b"}}),
        "git/pyproject.toml": '[tool.poetry.dependencies]\na = { git = "https://b.test/a" }\n',
        "uv/pyproject.toml": '[tool.uv.sources]\na = { path = "../../a" }\n',
        "pip/requirements.txt": f"--extra-index https://me:{keys.RANDOM}@b.test/simple\n",
        "more/requirements.txt": "-r notes.txt\n",
        "wide/requirements.txt": "a==1".encode("utf-16"),
        "npm/package.json": json.dumps({"overrides": {"a": {"b": "someone/b"}}}),
        "cfg/setup.cfg": "[options]\ninstall_requires =\n  a @ https://b.test/a.zip\n",
        "Cargo.toml": "",
    }
    policy = Policy(review={"registries": ["https://a.test/pypi"], "new_dependencies": "list"})
    report = Review(changed(files, policy=policy).id).report()
    assert {each.place for each in report.flags if each.check == "dependency"} == {
        name for name in files if name.partition("/")[0] != "ok"
    }
    assert "Cargo.toml" in report.markdown.partition("## Not checked")[2]
    assert keys.RANDOM not in repr(report)


@pytest.mark.parametrize(
    "source",
    [
        "http://a.test/pypi/x",
        "https://a.test/pypix",
        "https://a.test/pypi/../x",
        "https://a.test@b.test/pypi",
        "https://a.test:1/pypi",
    ],
)
def test_a_lookalike_is_no_approved_registry(source):
    registries = [Url.parse("https://a.test/pypi")]
    assert is_approved("https://A.test:443/pypi/x", registries)
    assert not is_approved(source, registries)


_WORDS = st.sampled_from(
    ["dependencies", "packages", "default", "_meta", "sources", "version", "overrides", "a", "npm:", ""]
)
_DOCUMENTS = st.recursive(
    _WORDS | st.none() | st.integers(), lambda each: st.lists(each) | st.dictionaries(_WORDS, each)
)


@given(st.text() | _DOCUMENTS.map(json.dumps))
def test_no_file_crashes_a_reader(text):
    for name in (*LOCKS, "package.json", "pyproject.toml", "setup.cfg"):
        with contextlib.suppress(*UNREADABLE):
            assert all(isinstance(each.package.name, str) for each in reader_for(name)(text))
