"""What comes home, and what never does."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shell import CANARY, cli, ok, sh, tree, write

from fumehood import ConflictError, Policy, Sandbox, WorkspaceError


def run(project, command, policy=None):
    with Sandbox(policy, project) as box:
        ok(box, command)
    return box


NAMES = st.sampled_from(["a", "b", "d/a", "d/e/f", "a/x", "d", "s p", 'é"q', "-n", "new\nline", "\udcff"])
TEXT = st.lists(st.sampled_from([b"a\n", b"b\n", b"c\r\n", b"\xff\n", b"\n", b"d", b"\r"]), max_size=14).map(
    b"".join
)
TREES = st.dictionaries(NAMES, st.tuples(TEXT, st.booleans()) | st.sampled_from(["b", "nowhere"]), max_size=6)


def build(folder, files):
    folder.mkdir()
    for name, content in files.items():
        if not any(name.startswith(f"{other}/") for other in files):
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.symlink_to(content)
            else:
                path.write_bytes(content[0])
                path.chmod(0o755 if content[1] else 0o644)
    return folder


@settings(max_examples=60)
@given(TREES, TREES)
def test_apply_and_the_patch_both_give_the_sandboxs_tree(before, after):
    with tempfile.TemporaryDirectory() as name:
        project, wanted, patched = (
            build(Path(name, "p"), before),
            build(Path(name, "w"), after),
            build(Path(name, "g"), before),
        )
        policy = Policy(workspace={"mounts": [{"source": str(wanted), "target": "/wanted"}]})
        box = run(project, "find . -mindepth 1 -delete; cp -a /wanted/. .", policy)
        if patch := box.changes().patch_bytes:
            subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=patched, check=True)
        box.apply()
        assert tree(project) == tree(wanted) == tree(patched)


def test_binary_files_and_private_modes(project):
    (project / "app.txt").chmod(0o600)
    box = run(project, "head -c 3M /dev/zero > blob; echo two > app.txt; chmod 6755 blob")
    assert "Binary files /dev/null and b/blob differ" in box.changes().patch
    box.apply()
    assert ((project / "blob").read_bytes(), (project / "blob").stat().st_mode & 0o7777) == (
        bytes(3 << 20),
        0o755,
    )
    assert (project / "app.txt").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("inside", "meanwhile"),
    [
        ("echo theirs > app.txt", "echo mine > app.txt"),
        ("echo theirs > app.txt", "rm app.txt"),
        ("rm app.txt", "echo mine > app.txt"),
        ("echo theirs > new", "echo mine > new"),
        ("echo theirs > new", "mkdir new; touch new/mine"),
        ("mkdir new; echo theirs > new/a", "ln -s ../outside new"),
        ("echo theirs > app.txt", "mv app.txt ../outside; ln -s ../outside/app.txt app.txt"),
    ],
)
def test_the_owners_edits_are_never_overwritten_and_no_link_is_written_through(
    project, tmp_path, inside, meanwhile
):
    (tmp_path / "outside").mkdir()
    box = run(project, f"{inside}; echo x > also")
    sh(meanwhile)
    before = tree(tmp_path)
    with pytest.raises(ConflictError):
        box.apply()
    assert cli("apply", box.id).returncode == 1
    assert tree(tmp_path) == before
    sh("rm -rf ./*; echo one > app.txt; echo mine > unrelated")
    box.apply()
    assert {"also", "unrelated"} <= set(tree(project))


def test_a_withheld_file_is_neither_overwritten_nor_in_the_way(project):
    write(project, {".env": CANARY})
    box = run(project, "echo x > .env; echo two > app.txt")
    with pytest.raises(ConflictError, match=r"\.env"):
        box.apply(include=[".env"])
    box.apply()
    assert ((project / ".env").read_text(), (project / "app.txt").read_text()) == (CANARY, "two\n")


def test_a_conflict_can_be_skipped_and_applied_later(project):
    box = run(project, "echo theirs > app.txt; umask 077; echo key > new")
    sh("echo mine > app.txt")
    assert cli("apply", box.id, "--skip", "app.txt").returncode == 0
    assert ((project / "app.txt").read_text(), (project / "new").stat().st_mode & 0o777) == ("mine\n", 0o600)
    sh("echo one > app.txt")
    box.apply()
    assert (project / "app.txt").read_text() == "theirs\n"


def test_ignored_changes_are_named_and_come_home_only_when_asked_for(project):
    big = {f"target/{number}": "" for number in range(1100)}
    write(
        project,
        big | {".gitignore": "*.db\nvendor\nout\ntarget", "a.db": "old", "vendor/x": "old", "tool": "moved"},
    )
    command = "echo new | tee a.db vendor/x target/1; mkdir out; mv tool out; echo new > out/report"
    box = run(project, command, Policy(workspace={"show": ["a.db"]}))
    changes = box.changes()
    assert (changes.ignored, changes.left_out) == (["a.db", "out/report", "vendor/x"], {"target/": "ignored"})
    assert "--include PATH" in cli("apply", box.id).stderr
    assert [(project / name).read_text() for name in ("out/tool", "a.db")] == ["moved", "old"]
    assert cli("apply", box.id, "--include", "out", "--include", "a.db").returncode == 0
    assert [(project / name).read_text() for name in ("out/report", "a.db", "vendor/x")] == [
        "new\n",
        "new\n",
        "old",
    ]


def test_a_folder_with_sources_is_no_virtualenv(project):
    write(project, {"app/pyvenv.cfg": "", "app/main.py": ""})
    assert [each.path for each in run(project, "echo 1 > app/main.py").changes().files] == ["app/main.py"]


@pytest.mark.parametrize(
    ("command", "branch"),
    [
        ("git checkout -qb idea; echo work > app.txt; git commit -qam work; git checkout -q main", "idea"),
        ("echo work > app.txt; git stash -q", "stash"),
        (
            "git checkout -qb idea; echo work > app.txt; git commit -qam work; git checkout -q main; git gc -q",
            "idea",
        ),
    ],
)
def test_commits_and_stashes_are_kept_as_data(project, tmp_path, command, branch):
    sh("git init -q; git add -A; git commit -qm a")
    said = cli(
        "exec", "sh", "-c", f"git config uploadpack.packObjectsHook 'touch {tmp_path}/ran'; {command}"
    ).stderr
    sh(said.partition("To get them: ")[2])
    assert (
        sh(f"git show $(git for-each-ref --format='%(refname)' 'refs/remotes/*/{branch}'):app.txt")
        == "work\n"
    )
    assert not (tmp_path / "ran").exists()
    assert "has changes waiting" in cli("runs", "rm", "last").stderr


def test_a_nul_does_not_hide_a_script_from_the_diff(project):
    assert (
        run(project, r"printf '#\0\necho hidden\n' | tee -a app.txt > new.sh")
        .changes()
        .patch.count("+echo hidden")
        == 2
    )


def test_last_is_this_projects_last(project, tmp_path, state):
    other = write(tmp_path / "other", {"app.txt": "one\n"})
    sh("git init -q", other)
    run(project, "echo first > app.txt")
    assert cli("apply", "last", cwd=other).returncode == 2
    run(other, "echo second > app.txt")
    assert cli("apply", "last").returncode == 0
    assert ((project / "app.txt").read_text(), (other / "app.txt").read_text()) == ("first\n", "one\n")


def test_what_never_comes_home(project):
    write(project, {".gitignore": "*.log\n"})
    sh("git init -q")
    box = run(
        project,
        """echo x > .git/hooks/pre-commit; mkdir -p sub/.git .GIT 'git~1' __pycache__ node_modules
        touch sub/.git/config .GIT/config git~1/config __pycache__/a node_modules/a a.log sub/kept
        ln -s /etc/passwd absolute; ln -s ../.. sub/up; ln -s .git/hooks hooks; ln -s . here; ln -s here/.. trick
        mkfifo pipe; : > .gitignore""",
    )
    assert [each.path for each in box.changes().files] == [".gitignore", "here", "sub/kept"]
    assert box.changes().ignored == ["a.log"]
    assert set(box.changes().left_out) == {
        "node_modules/",
        "absolute",
        "sub/up",
        "hooks",
        "trick",
        "pipe",
    }


def test_nothing_inside_can_hide_a_change(project):
    write(project, {"other": "one\n"})
    command = """cp -p app.txt /tmp/was; echo two > app.txt; touch -r /tmp/was app.txt; echo new > .gitignore; echo '* -diff' > .gitattributes
    echo x > new; mkdir dark; echo x > dark/a; chmod 0 dark/a dark ."""
    changes = run(project, command).changes()
    assert [each.path for each in changes.files] == [
        ".gitattributes",
        ".gitignore",
        "app.txt",
        "dark/a",
        "new",
    ]
    assert "+two" in changes.patch


def test_a_link_in_place_of_a_folder_shows_nothing_of_the_host(project, tmp_path):
    write(project, {"src/key": "mine"})
    write(tmp_path, {"outside/key": CANARY})
    with Sandbox(workspace=project) as box:
        ok(box, f"rm -r src; ln -s {tmp_path}/outside src")
        assert CANARY not in box.changes().patch
    assert CANARY not in box.changes().patch


def test_depth_and_sparse_files_cannot_stall_the_end(project, state):
    deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\nopen('f', 'w')"
    with Sandbox(Policy(limits={"disk": "100MiB"}), project) as box:
        ok(box, ["python3", "-c", deep])
        ok(box, "for n in $(seq 500); do truncate -s 90M sparse$n; done")
    assert (len(box.changes().files), len(box.changes().left_out)) == (1, 500)
    assert list((state / "live").iterdir()) == []


def test_a_finished_run_keeps_only_its_changes_and_their_originals(project, state):
    write(project, {"untouched": "big"})
    box = run(project, "echo two > app.txt")
    shutil.rmtree(state / "originals")
    assert sorted(path.read_text() for path in (state / "runs" / box.id / "files").iterdir()) == [
        "one\n",
        "two\n",
    ]
    assert "-one\n+two\n" in box.changes().patch
    box.discard()
    assert not (state / "runs" / box.id / "files").exists()
    with pytest.raises(WorkspaceError, match="discarded"):
        box.apply()


def test_with_no_project_only_the_record_is_left(state):
    box = run(None, "echo x > a")
    assert not box.changes()
    assert not (state / "runs").exists()
