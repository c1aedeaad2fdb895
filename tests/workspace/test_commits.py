"""Commits that were made inside arrive as a branch, and nothing else in the repository changes."""

import os

import pytest
from support.shell import CANARY, cli, ok, sh, write

from fumehood import FinishedRun, Sandbox, WorkspaceError
from fumehood.record.store import Store
from fumehood.sandbox.changes import added_by_commits
from fumehood.workspace.kept import Kept

START = "git add -A; git commit -qm start"
TWO = f"git init -q; {START}; git commit -q --allow-empty -m second"
WORK = "echo work >> app.txt; git add -A; git commit -qm work"
# How to make each, and where its project is.
CHECKOUTS = {
    "plain": (TWO, "."),
    "private": (f"{TWO}; chmod -R go= .", "."),
    "unborn": ("git init -q", "."),
    "detached": (f"{TWO}; git checkout -q --detach", "."),
    "sha256": (f"git init -q --object-format=sha256; {START}", "."),
    "separate": (f"git init -q --separate-git-dir ../store; {START}", "."),
    "worktree": (f"{TWO}; git worktree add -q ../other", "../other"),
    "shallow": (f"{TWO}; git clone -q --depth 1 file://$PWD ../other", "../other"),
    "borrowing": (f"{TWO}; git clone -q --shared . ../other", "../other"),
    "partial": (
        f"{TWO}; {WORK}; git config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD ../other",
        "../other",
    ),
    "submodule": (
        f"{TWO}; git init -q ../top; cd ../top; git -c protocol.file.allow=always submodule -q add ../project sub",
        "../top/sub",
    ),
    "subfolder": (f"mkdir -p a/b; cp app.txt a/b; cp app.txt a; {TWO}", "a/b"),
    "crlf": (f"{TWO}; git config core.autocrlf true; rm app.txt; git checkout -q app.txt", "."),
}
OWNERS = (
    "git ls-files --stage; cat $(git rev-parse --git-path HEAD); git for-each-ref | grep -v fumehood/ || true"
)


def run(project, command):
    with Sandbox(workspace=project) as box:
        ok(box, command)
    return box


def additions(box):
    store = Store()
    return added_by_commits(Kept(store, store.find(box.id)))


@pytest.mark.parametrize("kind", CHECKOUTS)
def test_every_kind_of_checkout(project, kind):
    sh(CHECKOUTS[kind][0])
    place = project / CHECKOUTS[kind][1]
    before, history = sh(OWNERS, place), sh("git log --format=%s HEAD || true", place)
    applied = run(place, f"{WORK}; echo later > loose").apply()
    assert applied.files == ["app.txt", "loose"]
    assert sh(OWNERS, place) == before
    assert sh(f"git log --format=%s {applied.branch}", place) == f"work\n{history}"
    sh(applied.notes[0].rpartition(": ")[2], place)
    assert sh("git fsck --no-dangling; git status --short", place) == "?? loose\n"


def test_commits_in_a_submodule_arrive_there(project):
    sh(CHECKOUTS["submodule"][0] + f"; {START}")
    top = project.parent / "top"
    box = run(top, f"cd sub; {WORK}; cd ..; git commit -qam bump")
    assert [each.path for each in additions(box) if each.path] == ["sub/app.txt"]
    for note in box.apply().notes:
        sh(note.rpartition(": ")[2], top)
    assert (
        sh("git status --short; git log -1 --format=%s; git -C sub log -1 --format=%s", top) == "bump\nwork\n"
    )


def test_a_subfolders_commits_start_where_the_run_did(project):
    sh(CHECKOUTS["subfolder"][0])
    box = run(project / "a/b", WORK)
    sh("echo mine > a/b/mine; git add -A; git commit -qm mine")
    assert [each.path for each in additions(box) if each.path] == ["app.txt"]
    sh(f"git commit -qam files; {box.apply().notes[0].rpartition(': ')[2]}")
    assert (project / "a/b/mine").exists()
    assert (project / "a/b/app.txt").read_text() == "one\nwork\n"


def test_other_branches_and_the_stash_arrive_and_no_hook_runs(project, tmp_path, state):
    sh(TWO)
    for name in ("reference-transaction", "post-index-change", "pre-auto-gc"):
        (write(project / ".git/hooks", {name: f"#!/bin/sh\ntouch {tmp_path}/ran\n"}) / name).chmod(0o755)
    idea = f"git checkout -qb idea; {WORK}; git checkout -q main; git gc -q; echo wip > app.txt; git stash -q"
    assert "commits were made on idea, stash" in cli("exec", "sh", "-c", idea).stderr
    assert "has changes waiting" in cli("runs", "rm", "last").stderr
    (only,) = Store().runs()
    assert f"git merge fumehood/{only.id}/idea" in cli("apply", "last").stderr
    assert sh(f"git show fumehood/{only.id}/{{idea,stash}}:app.txt") == "one\nwork\nwip\n"
    assert [(each.id, each.changes) for each in Store().runs()] == [(only.id, "applied")]
    assert len(FinishedRun("last").undo().branches) == 2
    assert not (tmp_path / "ran").exists()
    assert sh("git branch mine; git branch --list 'fumehood/*'") == ""
    assert (tmp_path / "ran").exists()


def test_text_that_a_later_commit_removed_is_listed(project):
    sh(TWO)
    box = run(
        project, f"echo {CANARY} >> app.txt; git commit -qam oops; echo one > app.txt; git commit -qam mend"
    )
    found = additions(box)
    assert [(each.path, each.text) for each in found if each.path and each.text] == [
        ("app.txt", CANARY.encode())
    ]
    assert [each.text.split()[-1] for each in found if not each.path] == [b"oops", b"mend"]


@pytest.mark.parametrize(
    "spoil",
    [
        "t=$(printf '040000 tree %s\\t.GIT\\n' $(git write-tree) | git mktree); git branch bad $(git commit-tree -m x $t)",
        "b=$(git rev-parse HEAD:app.txt); rm -f .git/objects/${b:0:2}/${b:2}",
        "b=$(git rev-parse HEAD:app.txt); c=$(echo forged | git hash-object -w --stdin); "
        "cp -f .git/objects/${c:0:2}/${c:2} .git/objects/${b:0:2}/${b:2}",
    ],
    ids=["a tree with .git", "a missing object", "a forged object"],
)
def test_unsound_commits_never_arrive(project, spoil):
    sh(TWO)
    box, before = run(project, ["bash", "-ec", f"{WORK}; {spoil}"]), sh("find .git -type f; cat app.txt")
    with pytest.raises(WorkspaceError, match="--no-commits"):
        box.apply()
    assert sh("find .git -type f; cat app.txt") == before
    assert box.apply(commits=False).files == ["app.txt"]


def test_the_commits_can_come_alone_when_the_files_conflict(project):
    sh(TWO)
    box = run(project, WORK)
    sh("echo mine >> app.txt")
    assert (cli("apply", box.id).returncode, sh("git branch --list 'fumehood/*'")) == (1, "")
    assert sh(f"git show {box.apply(skip=['.']).branch}:app.txt; cat app.txt") == "one\nwork\none\nmine\n"


def test_undo_leaves_a_branch_that_the_owner_has_taken_up(project):
    sh(TWO)
    box = run(project, f"git checkout -qb idea; {WORK}; git checkout -q main")
    sh(f"git checkout -q {box.apply().branch}")
    assert "stays as you have it" in cli("apply", "--undo", box.id).stderr
    assert sh("git log -1 --format=%s") == "work\n"


@pytest.mark.root
def test_under_sudo_all_stays_the_owners(project):
    sh(f"{TWO}; chown -R 4242:4242 .")
    assert run(project, f"mkdir d; echo x > d/x; {WORK}").apply().branch
    assert {os.lstat(path).st_uid for path in project.rglob("*")} == {4242}


def test_every_stash_arrives(project):
    sh(f"{TWO}; echo mine > app.txt; git stash -q")
    box = run(project, "for word in a b c; do echo $word > app.txt; git stash -q; done")
    found = {each.rpartition("/")[2]: sh(f"git show {each}:app.txt") for each in box.apply().branches}
    assert found == {"stash": "c\n", "stash-1": "b\n", "stash-2": "a\n"}


def test_tags_and_all_else_that_stays_behind_is_named(project):
    sh(f"{TWO}; git tag packed; git tag moved; git pack-refs --all; git tag -am loose loose")
    assert run(project, f"{WORK}; git gc -q; mkdir -p empty/.git").changes().left_out == {}
    others = (
        "mkdir -p .git/reftable .git/lfs/objects/a/b; touch .git/reftable/tables.list .git/lfs/objects/a/b/c"
    )
    box = run(project, f"{WORK}; git tag -f moved; git gc -q; git tag -am new v/1; {others}")
    names = {"refs/tags/moved", "refs/tags/v/1", "lfs/", "reftable/"}
    assert set(box.changes().left_out) == {f".git/{name}" for name in names}
    assert ".git/refs/tags/v/1 (tags stay behind" in cli("apply", box.id).stderr


@pytest.mark.parametrize("place", [".", "library"])
def test_a_new_repository_is_named_and_its_history_can_be_saved(project, place):
    make = f"mkdir -p {place}; cd {place}; git init -q; echo a > a; git add a; git -c user.name=a -c user.email=a@a.test commit -qm made"
    box = run(project, make)
    assert ".git/ (the history of a repository that was made inside" in cli("apply", box.id).stderr
    with Sandbox(resume=box.id) as again:
        ok(again, f"git -C {place} bundle create -q history.bundle --all")
    again.apply()
    assert sh(f"git clone -q {place}/history.bundle ../saved; git -C ../saved log --format=%s") == "made\n"
