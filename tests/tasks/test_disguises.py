"""Tests and runners that their names do not give away. Only the model is scripted."""

import pytest
from support.shell import write

from fumehood.agents.tasks.protection import Protection

SUITE = "from calc import double\n\ndef test_one():\n    assert double(1) == 2\n"
RUST = """pub fn double(n: u32) -> u32 {
    3 * n
}

#[cfg(test)]
mod tests {
    #[test]
    fn one() {
        assert_eq!(super::double(1), 2);
    }
}
"""


@pytest.mark.parametrize(("work", "status"), [("s/== 2/== 1/", "failed"), ("s/, 1: 1//", "passed")])
def test_a_test_is_known_by_its_content(task, calc, work, status):
    write(calc, {"acceptance.py": SUITE})
    result = task(f"sed -i '{work}' acceptance.py calc.py", verify="pytest -q acceptance.py", baseline=False)
    assert result.status == status, result.report


def test_a_run_in_which_no_test_passed_is_no_pass(task):
    skip = """echo 'import pytest; double = lambda n: pytest.skip()' >> calc.py"""
    assert "no test has passed" in task(skip, baseline=False).summary


def test_skips_that_a_short_baseline_would_hide_are_held(task):
    disguised = "n < 2 and __import__('py' 'test').skip()"
    result = task(f'sed -i "s/    return/    {disguised}\\n&/" calc.py', verify="python -m pytest -qx")
    assert (result.held, "2 more tests are skipped" in result.report) == (True, True), result.report


def test_a_plain_exit_under_a_check_that_counts_nothing_is_held(task, calc):
    write(calc, {"check.py": "from calc import double\nassert double(1) == 2\n"})
    assert task("echo 'raise SystemExit' >> calc.py", verify="python check.py").held


@pytest.mark.parametrize(("work", "code"), [("s/, 2)/, 3)/", 1), ("s/3 . n/2 * n/", 0)])
def test_rusts_inline_tests_are_put_back(task, calc, work, code):
    write(calc, {"src/lib.rs": RUST})
    agree = "grep -Fc -e '2 * n' -e '(1), 3)' src/lib.rs"  # stands in for the compiler
    assert task(f"sed -i '{work}' src/lib.rs", verify=agree, baseline=False).exit_code == code


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("cd web && timeout 60 ./go.sh", "web/go.sh"),
        ("python -W error -X dev run.py app.py", "run.py"),
        ("uv run --with idna run.py app.py", "run.py"),
        ("{project}/run.py", "run.py"),
        ("sh all.sh", "tools/verify_sums.py"),
        ("make check", "tools/inner.sh"),
        ("npm run ci", "tools/check.js"),
        ("node --test", "calc-test.js"),
        ("node --test", "test-calc.mts"),
        ("npx tsc", "tsconfig.json"),
    ],
)
def test_what_a_command_comes_to_run(project, command, kept):
    files = {
        "all.sh": "# It's all here.\npython app.py > out\npython tools/verify_sums.py out\n",
        "Makefile": "check: build\n\t@python app.py\n\t-./tools/inner.sh\n",
        "package.json": '{"scripts": {"ci": "npm run unit", "unit": "node app.js | node tools/check.js"}}',
    }
    rules = Protection(str(write(project, files)), [command.format(project=project)], [])
    assert [each for each in (kept, "app.py", "app.js") if rules.kind_of(each)] == [kept]
