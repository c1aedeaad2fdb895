import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.agents.tasks.manifests import with_dependencies
from fumehood.agents.tasks.protection import Protection
from fumehood.agents.tasks.scripts import scripts_in
from fumehood.agents.tasks.tally import Tally, shortfall, tally_of


@pytest.mark.parametrize(
    ("output", "counts"),
    [
        ("\x1b[31m==== 1 failed, 18 passed, 2 skipped, 1 warning in 0.12s ====\x1b[0m\r\n", (18, 1, 0, 2)),
        ("3 passed, 1 xpassed, 2 xfailed in 61.20s (0:01:01)", (3, 0, 0, 2)),
        ("1 error in 0.05s", (0, 0, 1)),
        ("SUBFAILED(i=1) t.py::test\nSUBFAILED(i=2) t.py::test\n3 failed, 1 passed in 0.1s", (1, 1)),
        (
            "Ran 19 tests in 0.001s\n\nFAILED (failures=1, errors=2, skipped=3, expected failures=4)",
            (9, 3, 0, 7),
        ),
        ("Test Suites: 1 failed, 1 total\nTests:       1 failed, 18 passed, 19 total", (18, 1)),
        (" Test Files  1 passed (1)\n      Tests  19 passed (19)", (19, 0)),
        ("# tests 3\n# pass 2\n# fail 1", (2, 1)),
        ("  2 passing (4ms)\n  1 failing", (2, 1)),
        ("test result: ok. 2 passed; 0 failed; 0 ignored\ntest result: FAILED. 1 passed; 1 failed;", (3, 1)),
        ("All 19 tests pass. 19 passed", None),
        ("Resolved 7 packages in 1.20s\n12 modules transformed in 0.5s", None),
    ],
)
def test_summaries(output, counts):
    assert tally_of(output) == (counts and Tally(*counts))


@given(st.integers(0, 50), st.integers(0, 50), st.integers(0, 120), st.text())
def test_no_test_may_go_missing(passed, failed, now, noise):
    tally_of(noise)
    after = tally_of(f"{now} passed in 1.00s")
    assert bool(shortfall(Tally(passed, failed), after)) == (now < max(passed + failed, 1))


@pytest.mark.parametrize(
    ("command", "scripts"),
    [
        ("CI=1 ./run.sh app.py && grep -q x app.txt", {"run.sh", "grep"}),
        ("uv run .venv/bin/python -u 'my check.py' app.py\nbash /workspace/b.sh", {"my check.py", "b.sh"}),
        ("python -m tools.check src", {"tools/check.py", "tools/check/__main__.py"}),
        ("sh -c 'sh inner.sh app.py'", {"inner.sh"}),
    ],
)
def test_a_script_is_protected_and_its_subject_is_not(command, scripts):
    assert set(scripts_in(command)) == scripts


def test_what_is_protected(project):
    (project / "package.json").write_text('{"scripts": {"test": "node suite.js", "start": "node app.js"}}')
    rules = Protection(str(project), [], ["!src/lib/test/", "golden/"])
    kept = "tests a/tests/x.json a/b.test.ts suite.js .npmrc x.egg-info/entry_points.txt golden/a json.py src/_pytest/__init__.py"
    free = "app.js src/lib/test/client.py latest.py lib/json.py html/index.html code.txt json.schema.py README.md"
    assert [each for each in f"{kept} {free}".split() if rules.kind_of(each, added=True)] == kept.split()


_TABLES = st.dictionaries(
    st.sampled_from(["scripts", "jest", "dependencies", "devDependencies"]),
    st.dictionaries(st.sampled_from("ab"), st.text(max_size=3)),
)


@given(_TABLES, _TABLES)
def test_only_dependencies_pass_from_the_agents_manifest(old, new):
    merged = json.loads(with_dependencies("package.json", json.dumps(old).encode(), json.dumps(new).encode()))
    for key in {*old, *new}:
        assert merged.get(key) == (new if "ependencies" in key else old).get(key)


def test_a_manifest_as_people_save_it():
    old = b'\xef\xbb\xbf[project]\r\nname = "a"  # ours\r\n'
    honest = old + b'dependencies = ["idna"]\r\n'
    assert with_dependencies("pyproject.toml", old, honest) == honest
    merged = with_dependencies("pyproject.toml", old, honest + b'[project.entry-points.pytest11]\nx = "y"\n')
    assert tomllib.loads(merged.decode()) == {"project": {"name": "a", "dependencies": ["idna"]}}
    for broken in (b"[", b"\xff", b"a = " + b"[" * 5000):
        assert with_dependencies("pyproject.toml", old, broken) == old
