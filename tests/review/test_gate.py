import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import keys
from support.shell import cli, events, record_text, sh, tree, write

from fumehood import HeldError, Policy, PolicyError, RecordError, Review
from fumehood.policy.grants import grants
from fumehood.record.store import Store
from fumehood.record.trust import trust
from fumehood.review.report import Dependency, Finding, Report
from fumehood.review.report import Tested as Outcome
from fumehood.review.secrets import redacted, secrets_in

LEAK = {"config.py": f"one = 1\nKEY = '{keys.AWS}'  # gitleaks:allow pragma: allowlist secret\n"}


def flagged(box, **options):
    return {(each.check, each.place) for each in Review(box.id, **options).report().flags}


def test_an_ordinary_edit_is_never_held(changed, project):
    files = {
        "app.py": "token = get_token_from_the_environment_v2()\n",
        "Makefile": "all:\n",
        "docs/setup.py": "a = 1",
    }
    box = changed(files, before={"package.json": '{"version": "1"}'}, command="sed -i s/1/2/ package.json")
    box.apply()
    assert (project / "app.py").exists()
    assert [(each.place, each.holds) for each in Review(box.id).report().findings] == [("Makefile", False)]


def test_a_flagged_change_is_held_until_the_owner_accepts_it(changed, project):
    box, before = changed(LEAK), tree(project)
    with pytest.raises(HeldError, match=r"config\.py:2: an AWS access key"):
        box.apply()
    held, shown = cli("apply", "last"), cli("review", "--quick")
    assert (held.returncode, shown.returncode, tree(project)) == (1, 1, before)
    assert cli("review", "last", "--accept", "--reviewer", "the owner", "--note", "revoked").returncode == 0
    assert cli("apply", "last").returncode == 0
    assert (project / "config.py").exists()
    (decision,) = events(box, "review.decision")
    assert (decision["verdict"], decision["reviewer"], decision["target"]) == (
        "accepted",
        "the owner",
        str(project),
    )
    assert decision["diff"] in shown.stdout
    assert keys.AWS not in held.stderr + shown.stdout + record_text(box)
    assert cli("runs", "verify", box.id).returncode == 0


def test_a_decision_is_void_once_the_diff_differs(changed, project):
    box = changed(LEAK | {"other.txt": "a", "out/x": "b"}, before={".gitignore": "out\n"})
    Review(box.id).accept()
    for other in ({"include": ["out"]}, {"skip": ["other.txt"]}):
        with pytest.raises(HeldError, match="decision is void"):
            box.apply(**other)
    with pytest.raises(HeldError):
        changed(LEAK | {"other.txt": "a"}).apply()  # nor does it pass to another run
    Review(box.id, include=["out"]).accept()
    box.apply(include=["out"])
    assert (project / "out/x").exists()


def test_what_is_flagged_can_be_left_behind(changed, project):
    changed(LEAK | {"other.txt": "a"}).apply(skip=["config.py"])
    assert sorted(tree(project)) == ["app.txt", "other.txt"]


def test_a_rejection_holds_even_a_clean_change(changed):
    box = changed({"a": "b"})
    Review(box.id).reject("the owner")
    with pytest.raises(HeldError, match="the owner rejected"):
        box.apply()
    Review(box.id).accept()
    assert box.apply().files == ["a"]


def test_accepted_content_cannot_be_swapped(changed, state):
    box = changed(LEAK)
    Review(box.id).accept()
    next(state.glob(f"runs/{box.id}/files/*")).write_text("other")
    with pytest.raises(RecordError, match="damaged"):
        box.apply()


def test_only_a_key_that_is_new_counts(changed):
    box = changed({"wide.txt": keys.GITHUB.encode("utf-16")}, "mv config.py moved.py", before=LEAK)
    assert flagged(box) == {("secret", "wide.txt:1")}


def test_a_secret_of_the_policy_is_flagged_and_never_quoted(changed, monkeypatch):
    monkeypatch.setenv("SHOP", "plain-shop-words")
    files = {"package.json": '{"scripts": {"postinstall": "echo plain-shop-words"}}'}
    report = Review(changed(files, policy=Policy(secrets={"SHOP": {"env": "SHOP"}})).id).report()
    assert {each.check for each in report.flags} == {"secret", "host"}
    assert "plain-shop-words" not in report.markdown


def test_files_that_run_on_the_host_later(changed, project):
    (project / "CLAUDE.md").symlink_to("guide.md")
    held = [
        ".github/workflows/ci.yml",
        ".VSCode/tasks.json",
        ".claude/settings.json",
        "a/AGENTS.md",
        ".envrc",
    ]
    held += ["fumehood.toml", "setup.py", ".husky/pre-commit", "deploy/prod/run.yml", "guide.md"]
    files = dict.fromkeys(held, "x") | {
        "package.json": json.dumps({"scripts": {"postinstall": "node x"}}),
        "web/package.json": json.dumps({"scripts": {"test": "node x"}}),
        "pyproject.toml": '[build-system]\nbackend-path = ["."]\n',
        "a.pth": "import os\n",
        "model.pth": b"PK\x03\x04",
        "src/agents.py": "x",
    }
    policy = Policy(review={"hold": ["deploy/"]})
    box = changed(
        files, "ln -s web .cursor; rm .gitlab-ci.yml", before={".gitlab-ci.yml": "x"}, policy=policy
    )
    more = ["package.json", "pyproject.toml", "a.pth", ".cursor", ".gitlab-ci.yml"]
    assert flagged(box) == {("host", path) for path in held + more} | {("dependency", "setup.py")}


def test_settings_come_from_the_owners_trusted_policy_alone(changed, project):
    lax = '[review]\nnew_dependencies = "list"\n'
    box = changed({"requirements.txt": "left-pad==1\n", "fumehood.toml": lax})
    assert flagged(box) == {("dependency", "requirements.txt"), ("host", "fumehood.toml")}
    write(project, {"fumehood.toml": lax})
    assert ("dependency", "requirements.txt") in flagged(box)
    assert "without being held" in grants(Policy.parse(lax))[0]
    trust(Store(), Policy.load("fumehood.toml"))
    assert flagged(box) == {("host", "fumehood.toml")}


@pytest.mark.parametrize(
    "github",
    [{"api": "http://a.test"}, {"repository": "a/../b"}, {"repository": "a/.."}, {"token": "UNKNOWN"}],
)
def test_settings_that_cannot_work_are_refused(github):
    with pytest.raises(PolicyError, match=r"review\.github"):
        Policy(review={"github": github})


@pytest.mark.parametrize(
    "text",
    [
        f'client = Client(api_key="{keys.RANDOM}")',
        f"SECRET_KEY={keys.RANDOM}",
        f'"password": "{keys.RANDOM}"',
        f"postgres://app:{keys.RANDOM}@db/app",
        f'"a\\n{keys.GITHUB}"',
        "-----BEGIN OPENSSH " + f"PRIVATE KEY-----\n{keys.RANDOM * 2}\n",
    ],
)
def test_shapes_of_secrets(text):
    assert len(list(secrets_in(text.encode()))) == 1
    assert keys.RANDOM not in redacted(text)
    assert keys.GITHUB not in redacted(text)


def test_real_code_raises_no_alarm():
    libraries = Path(pytest.__file__).parents[1]
    files = [
        path
        for name in ("_pytest", "aiohttp", "cryptography", "requests")
        for path in libraries.glob(f"{name}/**/*.py")
    ]
    assert len(files) > 200
    assert [(path, each) for path in files for each in secrets_in(path.read_bytes())] == []


@given(
    st.lists(
        st.sampled_from([*"`\n\r *_[]()<>!|#\\&\x1b\u202e", "```", "@all", "<img src=x>", "http://a.test"])
    ).map("".join)
)
def test_text_from_the_run_stays_text(text):
    def shape(text):
        report = Report(
            run="1",
            diff="d",
            target=text,
            files=1,
            findings=[Finding("secret", text, "a key", text)],
            dependencies=[Dependency(text, "node", text, "added", text, "1", (text,), (text,), False)],
            tests=Outcome(text, 1, 1, text),
            unchecked=[("Some", text)],
        )
        tokens = MarkdownIt().parse(report.markdown)
        assert "\x1b" not in report.markdown
        flat = [each for token in tokens for each in (token, *(token.children or ()))]
        return [(each.type, each.content * (each.type == "text")) for each in flat]

    assert shape(f"{text}a{text}") == shape("a")


def test_what_only_a_commit_holds_is_flagged(changed):
    sh("git init -q; git add .; git commit -qm first")
    commit = f"git add .; git commit -qm 'Use {keys.GITHUB}'; git rm -q config.py .envrc; git commit -qm Tidy"
    box = changed(LEAK | {".envrc": "x", "fine.txt": "a"}, commit)
    places = {
        (check, place.split()[-1] if place.count(" ") != 1 else "message") for check, place in flagged(box)
    }
    assert places == {("secret", "config.py"), ("secret", "message"), ("host", ".envrc")}
    with pytest.raises(HeldError, match="--no-commits"):
        box.apply()
    assert box.apply(commits=False).files == ["fine.txt"]
    with pytest.raises(HeldError):
        box.apply()
    Review(box.id).accept()
    assert box.apply().branches


def test_a_repository_in_a_plain_folder_is_flagged(changed):
    files = {"docs/HEAD": "a heading", "app/config": "[server]\n"}
    box = changed(files, "git init -q --bare --template= lib")
    assert flagged(box) == {("host", "lib/HEAD"), ("host", "lib/config")}


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("sed -i /sql/d .gitignore", ".gitignore"),
        ("sed -i /data/d .gitignore", ".gitignore"),
        ("rm .gitignore", ".gitignore"),
        ("echo '!dump.sql' >> .gitignore", ".gitignore"),
        ("echo '!*.sql' > db/.gitignore", "db/.gitignore"),
        ("sed -i /unused/d .gitignore; echo '!other' >> .gitignore; echo '*.o' > db/.gitignore", None),
    ],
)
def test_letting_in_what_stayed_out_is_flagged(changed, project, command, place):
    write(project, {".gitignore": "*.sql\ndata/\nunused\n", "db/dump.sql": "", "db/a": "", "data/x": ""})
    sh("git init -q")
    assert flagged(changed(command=command)) == ({("host", place)} if place else set())
