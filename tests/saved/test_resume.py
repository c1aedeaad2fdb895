"""--resume goes on from a run's files, dependencies and HOME."""

import subprocess

import pytest
from support.shell import CANARY, FUMEHOOD, cli, ok, sh, tree, write

from fumehood import ConflictError, Policy, Review, Sandbox, UsageError, WorkspaceError
from fumehood.isolation.process.plan import Plan


def run(command, policy=None, **options):
    with Sandbox(policy, **options) as box:
        box.said = ok(box, command)
    return box


def test_files_dependencies_home_and_commits_carry_on_through_two_resumes(project):
    big = {f"node_modules/{number}": "old" for number in range(1100)}
    write(project, big | {".gitignore": "node_modules\nbuild\n*.db", "gone": "", "mine": "old\n"})
    sh("git init -q; git add -A; git commit -qm first")
    first = run(
        """echo two > app.txt; git commit -qam second; rm gone node_modules/2; echo new > node_modules/1; echo h > ~/h
        python3 -m venv --without-pip .venv; mkdir build; printf '#!/bin/sh\\necho built' > build/x; chmod +x build/x
        echo db > a.db; ln -s app.txt link; touch /tmp/t""",
        workspace=project,
    )
    sh("echo edited > mine")
    check = """cat link ~/h node_modules/1 a.db mine; build/x; .venv/bin/python -c 'print(1)'; git log -1 --format=%s
    test ! -e gone -a ! -e node_modules/2 -a ! -e /tmp/t"""
    second = run(check + "; echo three > more", resume=first.id)
    third = run(check, resume=second.id, workspace=project)
    assert (
        second.said.split()
        == third.said.split()
        == ["two", "h", "new", "db", "edited", "built", "1", "second"]
    )
    assert [each.path for each in third.changes().files] == ["app.txt", "gone", "link", "more"]
    third.apply()
    assert {name: (project / name).read_text() for name in ("app.txt", "mine", "node_modules/1")} == {
        "app.txt": "two\n", "mine": "edited\n", "node_modules/1": "old",
    }  # fmt: skip
    assert "second" in sh("git log --branches --format=%s")
    after = run("cat ~/h node_modules/1; test -e .venv", resume=third.id)
    assert (after.said, after.changes().files) == ("h\nnew\n", [])


def test_it_is_under_the_current_policy_and_keeps_the_private_mark(project, net):
    write(project, {".env": CANARY})
    fetch, allowing = (
        f"curl -fs {net.a.url}/",
        net.policy({"workspace": {"show": [".env"]}}, allow=[net.a.place]),
    )
    first = run(f"{fetch}; cat .env; touch new", allowing, workspace=project)
    run(f"! {fetch} && test ! -e .env -a -e new", resume=first.id)
    run(fetch, allowing, resume=first.id)
    private = run("touch new", Policy(workspace={"private": True}), workspace=project)
    run(f"! {fetch}", allowing, resume=private.id)
    assert len(net.a.seen) == 2


def test_a_killed_run_can_be_resumed(project, state):
    command = [*FUMEHOOD, "exec", "sh", "-c", "echo two > app.txt; echo h > ~/h; echo done; sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        owner.kill()
    assert cli("exec", "--resume", "last", "sh", "-c", "cat app.txt ~/h").stdout == "two\nh\n"


def test_what_the_owner_put_in_the_way_is_a_conflict_and_is_not_lost(project):
    first = run("echo theirs > new", workspace=project)
    write(project, {"new/mine": "mine"})
    second = run("cat new", resume=first.id)
    with pytest.raises(ConflictError):
        second.apply()
    assert (second.said, (project / "new/mine").read_text()) == ("theirs\n", "mine")


def test_links_that_a_run_left_lead_nowhere_on_the_host(project, tmp_path):
    outside = write(tmp_path / "outside", {"key": CANARY})
    sh("git init -q")
    links = f"rm -rf ~/.aws ~/.gitconfig; ln -s {outside} ~/.aws; ln -s {outside}/key ~/.gitconfig"
    first = run(f"{links}; mkdir node_modules; ln -s {outside} node_modules/x", workspace=project)
    assert CANARY not in run("cat ~/.gitconfig; test -L node_modules/x", resume=first.id).said
    assert tree(outside) == {"key": (CANARY.encode(), False)}


def test_only_the_newest_runs_keep_their_home_and_the_others_say_so(project, state):
    policy = Policy(record={"keep": {"resumable": 1}})
    old, new = (run(f"touch ~/h {name}", policy, workspace=project) for name in ("old", "new"))
    said = cli("exec", "--resume", old.id, "sh", "-c", "ls old ~/h")
    assert (said.stdout, "too old" in said.stderr) == ("old\n", True)
    run("ls new ~/h", resume=new.id)
    new.discard()
    with pytest.raises(WorkspaceError, match="discarded"):
        Sandbox(resume=new.id)


def test_what_cannot_be_resumed(project, tmp_path):
    with pytest.raises(UsageError, match="no project"):
        Sandbox(resume=run("true").id)
    theirs = run("true", workspace=project, tenant="acme")
    with pytest.raises(UsageError, match="no run"):
        Sandbox(resume=theirs.id, tenant="other")
    with pytest.raises(UsageError, match="leave the workspace out"):
        Sandbox(resume=theirs.id, workspace=write(tmp_path / "other", {"a": ""}))
    run("true", resume=theirs.id, tenant="acme")


def test_what_was_applied_in_part_comes_from_the_project(project):
    first = run("echo two > app.txt; echo new > waiting", workspace=project)
    first.apply(skip=["waiting"])
    write(project, {"app.txt": "mine\n"})
    second = run("cat app.txt waiting", resume=first.id)
    assert (second.said, second.apply().files) == ("mine\nnew\n", ["waiting"])


def test_a_run_whose_snapshot_has_gone_says_so_and_can_be_applied(project):
    with Sandbox(workspace=project) as box:
        taken = box.snapshot()
    first = run("echo two > app.txt", snapshot=taken)
    taken.remove()
    with pytest.raises(UsageError, match="which has been removed; apply"):
        Sandbox(resume=first.id)
    assert first.apply().files == ["app.txt"]


def test_a_review_costs_no_run_its_home(project):
    policy = Policy(record={"keep": {"resumable": 1}})
    first = run("echo h > ~/h; touch new", policy, workspace=project)
    assert Review(first.id, test="touch ~/cache").run().tests.exit_code == 0
    assert run("cat ~/h", resume=first.id).said == "h\n"


@pytest.mark.parametrize("overlays", [True, False])
@pytest.mark.parametrize("also", ["true", "echo new > node_modules/1; touch -d 1985-10-26 node_modules/1"])
def test_deletions_and_old_times_in_a_big_tree_carry_on(project, monkeypatch, overlays, also):
    def with_no_work_folder(plan, source, staged=Plan._staged, **step):
        """The kernel then mounts no overlay, as in a container."""
        return staged(plan, source, **step | {"work": "/absent"} if "work" in step else step)

    if not overlays:
        monkeypatch.setattr(Plan, "_staged", with_no_work_folder)
    write(project, {f"node_modules/{number}": "old" for number in range(1100)})
    sh("echo node_modules > .gitignore; git init -q; git add -A; git commit -qm first")
    first = run(f"rm node_modules/2; {also}; stat -fc %T node_modules", workspace=project)
    assert overlays or first.said == sh(f"stat -fc %T {project}")
    sh("git commit -q --allow-empty -m mine")
    look = "ls node_modules | wc -l; git log -1 --format=%s; cat node_modules/1; touch node_modules/3"
    second = run(look, resume=first.id)
    assert second.said.split() == ["1099", "mine", "old" if also == "true" else "new"]
    assert run(look, resume=second.id).said == second.said
