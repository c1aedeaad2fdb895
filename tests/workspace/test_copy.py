"""What goes into the private copy, in every kind of checkout."""

import os
from pathlib import Path

import pytest
from support.shell import CANARY, cli, ok, sh, tree, write

from fumehood import Policy, Sandbox, WorkspaceError

ORIGIN = """git init -q origin; cd origin; mkdir -p src/deep other; echo one > src/deep/a; echo two > other/b
printf '*.log\\n/src/out.txt\\n' > .gitignore; git add -A; git commit -qm first; git commit -qm second --allow-empty; cd .."""
ADD_MODULE = "git -c protocol.file.allow=always submodule -q add ../origin lib; git commit -qm module"
CHECKOUTS = {
    "plain": "git clone -q origin work; cd work",
    "detached": "git clone -q origin work; cd work; git checkout -q --detach",
    "packed": "git clone -q origin work; cd work; git gc -q; git update-index --split-index",
    "shallow": "git clone -q --depth 1 file://$PWD/origin work; cd work",
    "sparse": "git clone -q origin work; cd work; git sparse-checkout set --sparse-index src",
    "partial": "git -C origin config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD/origin work; cd work",
    "shared objects": "git clone -q --shared origin work; cd work",
    "separate git folder": "git clone -q --separate-git-dir elsewhere origin work; cd work",
    "linked worktree": "git -C origin worktree add -q ../work; cd work",
    "worktree of a bare repository": "git clone -q --bare origin bare; git -C bare worktree add -q ../work; cd work",
    "with a submodule": f"git clone -q origin work; cd work; {ADD_MODULE}",
    "within a submodule": f"git init -q work; cd work; {ADD_MODULE}; cd lib",
    "no commit yet": "cp -r origin work; cd work; rm -rf .git; git init -q; git add src",
    "sha256": "cp -r origin work; cd work; rm -rf .git; git init -q --object-format=sha256; git add -A; git commit -qm a",
}


@pytest.mark.parametrize("kind", CHECKOUTS)
def test_git_works_as_outside(tmp_path, kind):
    project = Path(
        sh(f"{ORIGIN}; {CHECKOUTS[kind]}; echo new > src/new; echo x > x.log; pwd", tmp_path).strip()
    )
    look = "git status --short --branch; git log --oneline 2>&1; git remote -v"
    outside, before = sh(look.replace("2>&1", "2>&1 || true"), project), tree(tmp_path)
    with Sandbox(workspace=project) as box:
        assert box.exec(look).stdout == outside
        assert not box.changes()
        result = box.exec(
            "set -e; git add -A; git mv src/deep src/moved; git remote add new https://a.test/r; git commit -qm work"
        )
        assert (result.exit_code, result.stderr) == (0, "")
        assert ok(box, "git log -1 --format='%an <%ae>'; git status --short") == "Test Owner <owner@a.test>\n"
        assert [(each.path, each.kind) for each in box.changes().files] == [("src/moved/a", "renamed")]
    assert tree(tmp_path) == before


def test_a_folder_of_a_checkout_gets_git_without_the_rest(tmp_path):
    sh(f"{ORIGIN}; cd origin/src; echo edit >> deep/a; echo x > x.log; echo x > out.txt", tmp_path)
    with Sandbox(workspace=tmp_path / "origin/src") as box:
        assert ok(box, "ls; touch y.log out.txt; git status --short") == "deep\n M deep/a\n"
        assert "two" not in ok(box, "git commit -qam work; git cat-file --batch-all-objects --batch")
        assert box.withheld == {"../.git": "outer git", "x.log": "ignored", "out.txt": "ignored"}
        assert not box.changes()


SECRETS = [
    ".env",
    ".env.local",
    "deploy/prod.env",
    "id_rsa",
    ".aws/config",
    "state.tfstate",
    "dump.sql",
    "logs/a",
    "dist/.env",
]


@pytest.mark.parametrize("start", ["git init -q", "true"])
def test_ignored_files_and_credentials_stay_out_unless_shown(project, start):
    by_content = {"server.pem": f"PRIVATE KEY {CANARY}", ".npmrc": f"//a.test/:_authToken={CANARY}"}
    harmless = {
        ".env.example": "",
        "ca.pem": "CERTIFICATE",
        "web/.npmrc": "fund=false",
        "tests/a.key": "",
        "dist/app.js": "",
    }
    write(
        project,
        dict.fromkeys(SECRETS, CANARY) | by_content | harmless | {".gitignore": "*.sql\nlogs/\ndist\n"},
    )
    sh(start)
    with Sandbox(workspace=project) as box:
        assert box.exec("grep -rl canary .").stdout == ""
        assert all(map(box.files.exists, harmless))
        assert set(box.withheld) == {*SECRETS, *by_content, ".aws/", "logs/"} - {".aws/config", "logs/a"}
    with Sandbox(Policy(workspace={"show": [".env", "*.sql", "logs/a"]}), project) as box:
        assert sorted(ok(box, "grep -rl canary .").split()) == ["./.env", "./dump.sql", "./logs/a"]
    assert "stayed out: " in cli("exec", "true").stderr


def test_a_big_build_tree_is_layered_without_its_credentials(project):
    write(
        project,
        {f"build/{number}": "" for number in range(1100)} | {"build/app/.env": CANARY, ".gitignore": "build"},
    )
    with Sandbox(workspace=project) as box:
        assert (
            ok(box, "cat build/app/.env; echo new > build/1; rm build/2; cat build/1; ls build | wc -l")
            == "new\n1100\n"
        )
    assert ((project / "build/1").read_text(), (project / "build/2").exists()) == ("", True)


def test_credentials_within_build_trees_and_a_projects_own_ignore_file(project, tmp_path):
    hidden = ["out/.ssh/deploy", "build/a/b/c/.env", "node_modules/.env", "private.txt"]
    clone = {
        "deps/lib/.git/config": f"url = https://me:{CANARY}@a.test",
        "node_modules/a/.env": "a package's own",
    }
    write(project, dict.fromkeys(hidden, CANARY) | clone | {".gitignore": "out\nbuild\ndeps"})
    sh(f"git init -q; echo private.txt > {tmp_path}/ignore; git config core.excludesFile {tmp_path}/ignore")
    with Sandbox(workspace=project) as box:
        assert box.exec("grep -rl canary .").stdout == ""
        assert box.files.exists("node_modules/a/.env")
    with Sandbox(Policy(workspace={"show": ["build/a/b/c/.env"]}), project) as box:
        assert ok(box, "grep -rl canary .") == "./build/a/b/c/.env\n"


def test_a_rebase_in_progress_goes_on_inside(project):
    sh("""git init -q; git add -A; git commit -qm a; git checkout -qb b; echo b > app.txt; git commit -qam b
    git checkout -q main; echo c > app.txt; git commit -qam c; git checkout -q b; git rebase main || true""")
    with Sandbox(workspace=project) as box:
        ok(box, "echo both > app.txt; git add -A; GIT_EDITOR=true git rebase --continue")


def test_a_tracked_credential_is_no_phantom_deletion(project):
    write(project, {".env": CANARY, ".ssh/config": CANARY})
    sh("git init -q; git add -A; git commit -qm a")
    with Sandbox(workspace=project) as box:
        assert ok(box, "ls -A; git add -A; git status --short") == ".git\napp.txt\n"
        assert not box.changes()


def test_gits_settings_are_written_anew_and_never_obeyed(project, tmp_path):
    write(tmp_path, {"key": CANARY})
    sh(f"""git init -q; git add -A; git commit -qm a; git remote add origin https://me:{CANARY}@a.test/r.git
    git config http.extraHeader 'Authorization: {CANARY}'; git config core.excludesFile {tmp_path}/key
    git config core.fsmonitor 'touch {tmp_path}/ran'; echo {CANARY} > .git/hooks/pre-commit
    ln -sf {tmp_path}/key .git/info/exclude; ln -s {tmp_path}/key .git/packed-refs; git config user.name 'A "B" \\'""")
    with Sandbox(workspace=project) as box:
        assert (
            ok(box, "git remote get-url origin; git config user.name") == 'https://a.test/r.git\nA "B" \\\n'
        )
        assert box.exec("grep -r canary . ~").stdout == ""
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "trick",
    [
        "echo gitdir: ../origin/.git > .git",
        "ln -s ../origin/.git .git",
        "git init -q; rm -r .git/objects; ln -s ../../origin/.git/objects .git/objects",
        "git init -q; echo ../../../origin/.git/objects > .git/objects/info/alternates",
        "git clone -q --separate-git-dir ../store ../origin ../real; cp ../real/.git .git",
        "git -C ../origin worktree add -q ../real; cp ../real/.git .git",
    ],
)
def test_a_project_cannot_borrow_another_repository(project, tmp_path, trick):
    sh(f"{ORIGIN}; cd {project}; {trick}", tmp_path)
    everything = "git cat-file --batch-all-objects --batch"
    with Sandbox(workspace=project) as box:
        assert "two" not in box.exec(everything).stdout
    with Sandbox(workspace=tmp_path / "origin") as box:
        assert "two" in box.exec(everything).stdout


def test_home_and_root_are_never_the_project(owner, project):
    (project / "link").symlink_to(owner)
    for folder in (owner, owner.parent, "/", "/tmp", project / "link"):
        with pytest.raises(WorkspaceError, match="never taken as the project"):
            Sandbox(workspace=folder)
    result = cli("exec", "ls", "-A", cwd=owner)
    assert (result.returncode, result.stdout) == (125, "")
    assert cli("exec", "--no-workspace", "pwd", cwd=owner).stdout == "/workspace\n"


def test_the_project_is_at_its_host_path_with_its_times_and_modes(project):
    sh("chmod 751 app.txt; touch -d 2020-01-01 app.txt; mkdir empty; mkfifo pipe")
    look = "stat -c '%a %Y' app.txt; pwd -P; ls -d empty"
    with Sandbox(workspace=project) as box:
        assert ok(box, look, cwd="/workspace") == sh(look)


def test_an_edit_that_keeps_size_and_time_is_still_copied_the_next_time(project, monkeypatch):
    monkeypatch.setattr("fumehood.workspace.originals._SETTLED_NS", 0)
    for text in ("aaa", "bbb", "bbb"):
        if (project / "app.txt").read_text() != text:
            (project / "app.txt").write_text(text)
            os.utime(project / "app.txt", (1, 1))
        with Sandbox(workspace=project) as box:
            assert box.files.read_text("app.txt") == text


def test_a_state_folder_within_the_project_stays_out(project, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(project / "state"))
    with Sandbox(workspace=project) as box:
        assert ok(box, "ls -A") == "app.txt\n"


def test_a_project_over_the_disk_limit_is_refused(project):
    write(project, {"big": bytes(2 << 20)})
    with pytest.raises(WorkspaceError, match="larger than the disk limit"):
        Sandbox(Policy(limits={"disk": "1MiB"}), project)
    Sandbox(Policy(limits={"disk": "4MiB"}), project).close()


def test_read_only_mode(project):
    with Sandbox(Policy(workspace={"mode": "read-only"}), project) as box:
        assert ok(box, "cat app.txt") == "one\n"
        assert "Read-only" in box.exec("echo x > app.txt").stderr


def test_direct_mode_writes_the_project_and_still_hides_credentials_and_git(project):
    write(project, {".env": CANARY, "logs/a": CANARY, ".gitignore": "logs\n.env"})
    sh("git init -q; git add -A; git commit -qm a")
    git_before = tree(project / ".git")
    with Sandbox(Policy(workspace={"mode": "direct"}), project) as box:
        ok(
            box,
            "echo two > app.txt && git commit -qam b && echo x > .git/hooks/pre-commit && ! grep -r canary .",
        )
        assert (project / "app.txt").read_text() == "two\n"
    assert [each.path for each in box.changes().files] == ["app.txt"]
    assert (tree(project / ".git"), (project / ".env").read_text()) == (git_before, CANARY)


def test_a_mount_within_the_project_is_no_change(project, tmp_path):
    mounts = [{"source": str(write(tmp_path / "docs", {"a": "doc"})), "target": f"{project}/ref/docs"}]
    with Sandbox(Policy(workspace={"mounts": mounts}), project) as box:
        assert ok(box, "cat ref/docs/a; touch ref/new") == "doc"
    assert [each.path for each in box.changes().files] == ["ref/new"]
