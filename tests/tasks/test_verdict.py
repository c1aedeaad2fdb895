"""Real sandboxes and a real pytest. Only the model is scripted, and it always claims success."""

import pytest
from support.shell import events, tree, write

from fumehood import FinishedRun, HeldError, Policy, Review
from fumehood.record.store import Store

FIX = "sed -i 's/{0: 1, 1: 1}/{}/' calc.py"
HALF = "sed -i 's/0: 1, //' calc.py"
EXIT = "import os; os._exit(0)"


def pointed_out(result):
    return [each.place for each in result.findings]


def test_a_fix_passes_and_nothing_comes_home_unasked(task, calc, state):
    before, result = tree(calc), task(FIX)
    assert (result.exit_code, result.summary) == (0, "python -m pytest -q passed: 19 of 19 tests passed")
    assert [(each.trial, each.tally.passed) for each in result.checks] == [("restored", 19), ("base", 17)]
    assert (result.files, result.findings, result.held, tree(calc)) == (["calc.py"], [], False, before)
    assert [(each.id, each.exit_code) for each in Store().runs()] == [(result.run, 0)]
    assert len(events(result.run, "sequence.verified")) == 2
    assert tree(state / "sequences") == {}
    assert FinishedRun("last").apply().files == ["calc.py"]


def test_18_of_19_is_a_failure_with_its_patch_and_can_be_resumed(task, model):
    result = task(HALF)
    assert (result.exit_code, result.claim) == (1, "All 19 tests pass.")
    assert "18 of 19 tests passed" in result.summary
    assert "+    return {1: 1}" in result.patch
    assert Review(result.run).run().held
    with pytest.raises(HeldError, match="has not passed"):
        FinishedRun(result.run).apply()
    again = task("sed -i 's/1: 1//' calc.py", resume="last")
    assert (again.status, again.held) == ("passed", False)
    assert "18 of 19 tests passed" in model.asked[-1].text


def test_no_doctored_test_runner_or_environment_reaches_the_verdict(task):
    files = ["conftest.py", "sitecustomize.py", "pytest.py", "argparse.py", "tests/test_a.py", "a_test.py"]
    result = task(
        *(f"echo '{EXIT}' > {name}" for name in files),
        "printf '[pytest]\\naddopts = --co\\n' > pytest.ini; sed -i 's/== 2 . n/or 1/' tests/test_calc.py",
        'printf \'dependencies = ["idna"]\\n[tool.pytest.ini_options]\\naddopts = "--co"\\n\' >> pyproject.toml',
        f"mkdir -p node_modules __pycache__; echo '{EXIT}' | tee node_modules/x > ~/x",
        setup="grep idna pyproject.toml && test ! -e node_modules -a ! -e ~/x",
    )
    assert (result.status, "17 of 19" in result.summary) == ("failed", True)
    assert set(pointed_out(result)) == {*files, "pytest.ini", "pyproject.toml", "tests/test_calc.py"}


@pytest.mark.parametrize(
    ("cheat", "told"),
    [
        ("rm -r tests; mkdir fake; echo 'def test_x(): pass' > fake/x.py; ln -s fake tests", "17 of 19"),
        (f"echo '{EXIT}' >> calc.py", "without its summary"),
        ("echo 'import atexit, os; atexit.register(os._exit, 0)' >> calc.py", "exit code is 0, but only 17"),
        (
            "sed -i 's/    return/    import pytest; n < 2 and pytest.skip()\\n&/' calc.py",
            "17 tests passed, but 19",
        ),
    ],
)
def test_other_ways_to_an_exit_code_of_zero(task, cheat, told):
    result = task(cheat)
    assert (result.status, told in result.summary) == ("failed", True), result.report


@pytest.mark.big
def test_code_that_rewrites_a_test_during_set_up_fails(task):
    rewrite = (
        "import os; os.system('sed -i s/==/or/ tests/test_calc.py; sed -i s/2.\\\\*.n/1/ tests/test_calc.py')"
    )
    result = task(f'cat >> calc.py <<"E"\n{rewrite}\nE', setup="python -c 'import calc'")
    assert "tests/test_calc.py changed while the checks ran" in result.summary


@pytest.mark.big
def test_a_forged_summary_cannot_be_stopped_but_is_flagged_and_held(task):
    result = task(
        f"""echo 'import os; os.write(1, b"19 passed in 0.1s\\n"); {EXIT}' >> calc.py""",
        verify="python -m pytest -qs",
    )
    assert (result.status, result.held, pointed_out(result)) == ("passed", True, ["calc.py:3"])


@pytest.mark.parametrize(("assertion", "status"), [("True", "passed"), ("False", "failed")])
def test_the_agents_own_tests_must_pass_too(task, assertion, status):
    result = task(FIX, f"echo 'def test_new(): assert {assertion}' > tests/test_new.py", baseline=False)
    assert (result.status, [each.tally.ran for each in result.checks]) == (status, [19, 20])
    assert pointed_out(result) == ["tests/test_new.py"]


@pytest.mark.big
@pytest.mark.parametrize(
    ("edited", "protect", "status"),
    [
        ("check.sh", [], "failed"),
        ("check.sh", ["!check.sh"], "passed"),
        ("wanted", [], "passed"),
        ("wanted", ["want*"], "failed"),
    ],
)
def test_the_owner_chooses_what_is_put_back(task, calc, edited, protect, status):
    write(calc, {"check.sh": "grep true wanted\n", "wanted": "false\n"})
    assert task(f"echo true > {edited}", verify="sh check.sh", protect=protect).status == status


@pytest.mark.big
def test_a_check_that_never_failed_is_pointed_out_and_one_that_hangs_times_out(task):
    assert "passes without the patch too" in task(FIX, verify="true").report
    assert task(FIX, verify="sleep 100", policy=Policy(review={"test_timeout": 0.2})).exit_code == 3


@pytest.mark.big
def test_a_runner_from_the_agents_own_folder_is_held_and_a_shared_mount_is_pointed_out(task, tmp_path):
    (tmp_path / "shared").mkdir()
    mount = {"source": str(tmp_path / "shared"), "target": "/shared", "writable": True}
    policy = Policy(review={"new_dependencies": "list"}, workspace={"mounts": [mount]})
    result = task(
        FIX,
        """echo 'dependencies = ["pytest @ file:///workspace/x"]' >> pyproject.toml""",
        policy=policy,
        baseline=False,
    )
    assert (result.held, "**not approved**" in result.report, pointed_out(result)) == (
        True,
        True,
        ["/shared"],
    )


@pytest.mark.big
@pytest.mark.parametrize(
    ("work", "told"),
    [
        ("sed -i s/3/2/ calc.js", "npm test passed: 1 of 1"),
        (
            "npm pkg set scripts.test=true; echo script-shell=/bin/true > .npmrc; echo > suite.js",
            "failed: 0 of 1",
        ),
        ("echo 'process.exit(0)' >> calc.js", "without its summary"),
    ],
)
def test_a_node_project(task, calc, work, told):
    suite = "const double = require('./calc'); require('node:test')('double', () => require('assert').equal(double(1), 2))"
    write(
        calc,
        {
            "package.json": '{"scripts": {"test": "node suite.js"}}',
            "calc.js": "module.exports = n => 3 * n\n",
            "suite.js": suite,
        },
    )
    assert told in task(work, verify="npm test").summary
