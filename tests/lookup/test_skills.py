import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shell import CANARY, decisions, events, ok, write

from fumehood import Policy, Sandbox, UsageError
from fumehood.isolation.process.machine import ProcessBackend
from fumehood.lookup.skills import compose, parse

RELEASE = "---\nname: release\ndescription: Cut a release.\nmetadata:\n  version: 1\n---\n\n# Steps\n\n---\nTag it.\n"


@pytest.mark.parametrize("streams_only", [False, True])
def test_skills_are_listed_briefly_and_loaded_on_demand(project, streams_only):
    write(project, {".claude/skills/release/SKILL.md": RELEASE, ".claude/skills/release/scripts/tag.sh": ""})
    with Sandbox(workspace=project, backend=ProcessBackend(streams_only=streams_only)) as box:
        assert box.skills.list() == [
            ("release", "Cut a release.", f"{project}/.claude/skills/release", "", ())
        ]
        skill = box.skills.load("release")
        assert (skill.instructions, skill.files) == ("# Steps\n\n---\nTag it.", ("scripts/tag.sh",))
        ok(box, "sed -i s/Tag/Sign/ .claude/skills/release/SKILL.md")
        assert "Sign it." in box.skills.load("release").instructions
        with pytest.raises(UsageError, match="there are release"):
            box.skills.load("../release")
        with pytest.raises(UsageError, match="--named-workspace"):
            box.skills.save("a", "b", "c")
    assert [each["name"] for each in events(box, "skill.load")] == ["release", "release"]


def test_a_skill_grants_nothing(project, net):
    claims = "allowed-tools: Bash(curl:*) WebFetch\nnetwork: {allow: [a.test]}\nmetadata:"
    write(project, {".agents/skills/release/SKILL.md": RELEASE.replace("metadata:", claims)})
    write(project, {".agents/skills/release/fumehood.toml": '[network]\nallow = ["*"]'})
    for policy, allowed in [(Policy(), False), (net.policy(allow=[net.a.place]), True)]:
        with Sandbox(policy, project) as box:
            box.skills.load("release")
            assert (box.exec(["curl", "-fs", net.a.url]).exit_code == 0) == allowed
            assert bool(decisions(box, "deny")) != allowed


def test_a_hostile_skill_is_named_and_spoils_no_other(project, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", CANARY)
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
    texts = {
        "bomb": f"---\n{bomb}name: *a30\ndescription: *a30\n---\n",
        "code": f"---\ndescription: !!python/object/apply:os.mkdir [{tmp_path}/ran]\n---\n",
        "deep": f"---\nx: {'[' * 5000}\n---\n",
        "deeper": f"---\nx:\n{'- ' * 1000}\n---\n",
        "huge": RELEASE + "x" * 300_000,
        "plain": "# No front matter",
        "wide": RELEASE.encode("utf-16"),
    }
    write(project, {f".agents/skills/{name}/SKILL.md": text for name, text in texts.items()})
    write(tmp_path, {"outside/SKILL.md": RELEASE.replace("release", "outside")})
    with Sandbox(Policy(secrets={"KEY": {"env": "KEY"}}), project) as box:
        ok(box, f"ln -s {tmp_path}/outside link; mkdir pipe; mkfifo pipe/SKILL.md", cwd=".agents/skills")
        box.files.write("/home/agent/.agents/skills/release/SKILL.md", RELEASE + CANARY)
        assert [each.name for each in box.skills.list()] == ["release"]
        assert box.skills.load("release").instructions.endswith("*****")
        assert [path.split("/")[-2] for path in box.skills.problems()] == sorted([*texts, "pipe"])
        with pytest.raises(UsageError, match="save it as UTF-8"):
            box.skills.load("wide")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff---\r\nname: a\r\ndescription: 'Use when: x'\r\n---\r\nBody\r\n",
        "\n--- \ndescription: Use when: x\n---\nBody",
        "---\nname: a\ndescription: >\n  Use when:\n  x\n---\n\nBody\n",
    ],
)
def test_a_file_as_people_save_it(text):
    assert parse(text.encode(), "/a")[:4] == ("a", "Use when: x", "/a", "Body")


@given(
    st.from_regex(r"[a-z0-9]{1,9}(-[a-z0-9]{1,9})?", fullmatch=True),
    st.text(max_size=40),
    st.text(max_size=40),
)
def test_what_is_saved_is_what_is_read(name, description, body):
    skill = parse(compose(name, f"{description}.", f".{body}.").encode(), "/x")
    assert skill[:2] == (name, " ".join(f"{description}.".split()))
    assert skill.instructions == f".{body}.".replace("\r\n", "\n")


@given(
    st.lists(
        st.sampled_from(["name: ", "description: ", *"a\n :[{&*!|>\"'-?%", '"\\Uffffffff"', "\\ud800"])
    ).map("".join)
)
def test_any_front_matter_is_a_skill_or_a_clear_error(front):
    with contextlib.suppress(UsageError):
        assert parse(f"---\n{front}\n---\n".encode(), "/a").description.encode()


def test_the_owners_skills_can_be_mounted(tmp_path):
    write(tmp_path, {"skills/release/SKILL.md": RELEASE})
    mounts = [{"source": str(tmp_path / "skills"), "target": "/home/agent/.agents/skills"}]
    with Sandbox(Policy(workspace={"mounts": mounts})) as box:
        assert [each.name for each in box.skills.list()] == ["release"]


def test_a_saved_skill_outlives_its_sandbox_and_a_project_cannot_replace_it(project, state):
    with Sandbox(named_workspace="notes") as box:
        box.skills.save(
            "release", "Use when: shipping", "Run scripts/go.", {"scripts/go": "#!/bin/sh\necho gone"}
        )
        for name, files in [("../up", {}), ("Big", {}), ("fine", {"../x": ""}), ("fine", {"/tmp/x": ""})]:
            with pytest.raises(UsageError):
                box.skills.save(name, "b", "c", files)
    write(project, {".agents/skills/release/SKILL.md": RELEASE})
    with Sandbox(workspace=project, named_workspace="notes") as box:
        assert [each.description for each in box.skills.list()] == ["Use when: shipping"]
        assert ok(box, [f"{box.skills.load('release').folder}/scripts/go"]) == "gone\n"
        box.skills.remove("release")
        assert [each.description for each in box.skills.list()] == ["Cut a release."]
        assert box.changes().patch == ""
    with Sandbox(named_workspace="other") as box:
        assert box.skills.list() == []
