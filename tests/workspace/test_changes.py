"""What comes home, and what never does."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pexpect
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.shell import CANARY, FUMEHOOD, cli, ok, sh, tree, write

from fumehood import ConflictError, FinishedRun, Policy, Sandbox, WorkspaceError
from fumehood.workspace.apply import Plan
from fumehood.workspace.base import FILE, Version
from fumehood.workspace.changes import Change
from fumehood.workspace.originals import store_bytes

LINES = "".join(f"line {number}\n" for number in range(1, 21))


def run(project, command, policy=None):
    with Sandbox(policy, project) as box:
        ok(box, command)
    return box


NAMES = st.sampled_from(["a", "b", "d/a", "d/e/f", "a/x", "d", "s p", 'é"q', "-n", "new\nline", "\udcff"])
TEXT = st.lists(
    st.sampled_from([b"a\n", b"b\n", b"c\r\n", b"\xff\n", b"\n", b"d", b"\r", b"\0\1\2"]), max_size=14
).map(b"".join)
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


def exactly(folder):
    """With every mode, and with folders."""
    return tree(folder), {str(path): path.lstat().st_mode for path in Path(folder).rglob("*")}


@st.composite
def two_trees(draw):
    """Some of the second's content is the first's, so that there are renames."""
    before = draw(TREES)
    moved = st.dictionaries(NAMES, st.sampled_from(list(before.values()) or ["b"]), max_size=3)
    return before, draw(TREES) | draw(moved)


def check_round_trip(trees):
    with tempfile.TemporaryDirectory() as name:
        project, wanted, patched = (build(Path(name, place), trees[place == "w"]) for place in "pwg")
        start = exactly(project)
        policy = Policy(workspace={"mounts": [{"source": str(wanted), "target": "/wanted"}]})
        box = run(project, "find . -mindepth 1 -delete; cp -a /wanted/. .", policy)
        if patch := box.changes().patch_bytes:
            subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=patched, check=True)
        box.apply()
        assert exactly(project)[0] == tree(wanted) == tree(patched)
        if patch:
            FinishedRun(box.id).undo()
        assert exactly(project) == start


@settings(max_examples=12)
@given(two_trees())
@example(({"d": "b"}, {"d/a": "b"}))
def test_apply_and_the_patch_give_the_sandboxs_tree_and_undo_restores(trees):
    check_round_trip(trees)


@pytest.mark.big
@settings(max_examples=40)
@given(two_trees())
def test_the_same_for_more_trees(trees):
    check_round_trip(trees)


def test_binary_files_and_private_modes(project):
    (project / "app.txt").chmod(0o600)
    box = run(project, "head -c 3M /dev/zero > blob; echo two > app.txt; chmod 6755 blob")
    assert "GIT binary patch" in box.changes().patch
    assert box.changes().readable.endswith("new file mode 100755\nBinary file\n")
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


def test_discarding_drops_what_was_kept_for_resuming(project, state):
    box = run(project, "echo two > app.txt")
    box.apply()
    write(state / "runs" / box.id, {"state/home/notes": "x"})
    assert cli("discard", box.id).returncode == 0
    assert not (state / "runs" / box.id / "state").exists()
    assert FinishedRun(box.id[:8]).undo().files == ["app.txt"]


@pytest.mark.parametrize("init", ["true", "git init -q --object-format=sha256"])
def test_a_piped_diff_carries_binaries_and_renames(project, init):
    write(project, {"logo": bytes(range(256)) * 9, "old name": LINES})
    sh(init)
    box = run(project, "head -c 999 /dev/zero >> logo; mv 'old name' new; echo more >> new")
    assert cli("diff", "--stat").stdout == "modified  logo\nrenamed   old name -> new\n"
    patch = cli("diff", box.id).stdout
    assert "rename from old name\nrename to new\n" in patch
    subprocess.run(["git", "apply"], input=patch.encode(), check=True)
    assert (project / "logo").read_bytes() == bytes(range(256)) * 9 + bytes(999)
    assert not box.apply()


@pytest.mark.parametrize(
    ("inside", "meanwhile", "path"),
    [
        ("sed -i 2s/line/run/ a", "sed -i 18s/line/mine/ a", "a"),
        ("mv a b; sed -i 2s/line/run/ b", "sed -i 18s/line/mine/ a", "b"),
        ("sed -i 2s/line/run/ a", "mkdir d; mv a d/c; sed -i 18s/line/mine/ d/c", "d/c"),
        ("mv a b; sed -i 2s/line/run/ b", "mv a b; sed -i 18s/line/mine/ b", "b"),
    ],
)
def test_edits_are_merged_through_either_sides_renames(project, inside, meanwhile, path):
    write(project, {"a": LINES})
    box = run(project, inside)
    sh(f"{meanwhile}; chmod 750 $(find . -type f -name '[abc]')")
    before = exactly(project)
    assert box.apply().merged == [path]
    both = LINES.replace("line 2\n", "run 2\n").replace("line 18", "mine 18")
    assert tree(project) == {"app.txt": (b"one\n", False), path: (both.encode(), True)}
    FinishedRun(box.id).undo()
    assert exactly(project) == before


def test_a_similar_file_that_was_always_there_is_no_rename(project):
    write(project, {"a": LINES, "twin": LINES, "a.bak": LINES, ".gitignore": "*.bak"})
    box = run(project, "echo more >> a")
    sh("rm a; touch twin a.bak")
    with pytest.raises(ConflictError, match="a: you deleted it") as caught:
        box.apply()
    assert caught.value.paths == ("a",)


def test_a_change_of_line_endings_is_no_conflict(project):
    write(project, {"a": LINES})
    box = run(project, "sed -i 2s/line/run/ a")
    write(project, {"a": LINES.replace("\n", "\r\n")})
    box.apply()
    assert (project / "a").read_bytes() == LINES.replace("line 2\n", "run 2\n").replace("\n", "\r\n").encode()


EDITS = st.dictionaries(st.integers(0, 11), st.sampled_from([b"", b"x\n", b"y\nz\n", b"\xff\n"]), max_size=3)


@settings(max_examples=80)
@given(EDITS, EDITS)
def test_merges_agree_with_git(mine, theirs):
    texts = [b"".join(each.get(at, b"%d\n" % (at % 7)) for at in range(12)) for each in (mine, {}, theirs)]
    with tempfile.TemporaryDirectory() as name:
        blobs = write(Path(name), {"p/f": texts[0], "start": texts[1], "run": texts[2]})
        by_git = subprocess.run(
            ["git", "merge-file", "-p", "p/f", "start", "run"], cwd=name, capture_output=True
        )
        plan = Plan(f"{name}/p", blobs)
        plan.add([Change(b"f", *(Version(FILE, *store_bytes(blobs, [text])) for text in texts[1:]))])
        if by_git.returncode:
            with pytest.raises(ConflictError):
                plan.swaps("")
        else:
            assert (
                (blobs / plan.edits["f"].after.digest).read_bytes() if plan.swaps("") else texts[0]
            ) == by_git.stdout


def test_discarding_after_a_conflict_leaves_no_content(project, state):
    box = run(project, "echo theirs > app.txt")
    sh("echo mine > app.txt")
    assert cli("apply", box.id).returncode == 1
    box.discard()
    assert [path for path in (state / "runs" / box.id).iterdir() if path.is_dir()] == []


def test_the_folder_that_the_owner_stands_in_stays(project):
    write(project, {"here/a": "a", "there/b": "b"})
    assert cli("apply", run(project, "rm -r here there").id, cwd=project / "here").returncode == 0
    assert sorted(path.name for path in project.iterdir()) == ["app.txt", "here"]


def test_conflicts_can_be_written_between_markers(project):
    box = run(project, "echo theirs > app.txt")
    sh("echo mine > app.txt")
    assert "resolve the conflicts" in cli("apply", box.id, "--markers").stderr
    assert (project / "app.txt").read_text() == "<<<<<<< yours\nmine\n=======\ntheirs\n>>>>>>> run\n"


def test_undo_never_loses_later_edits(project):
    write(project, {"a": LINES})
    sh("mkdir -m 700 empty")
    box = run(project, "sed -i 2s/line/run/ a; echo new > new; echo x > empty/x")
    assert cli("apply", "--undo", box.id).returncode == 2
    box.apply(skip=["new"])
    sh("sed -i 18s/line/mine/ a")
    assert box.apply().files == ["new"]
    sh("echo mine >> new")
    before = exactly(project)
    refused = cli("apply", "--undo", box.id)
    assert (refused.returncode, "new: you changed it" in refused.stderr, exactly(project)) == (
        1,
        True,
        before,
    )
    assert cli("apply", "--undo", box.id, "--skip", "new").returncode == 0
    assert (project / "a").read_text() == LINES.replace("line 18", "mine 18")
    assert ((project / "new").read_text(), list((project / "empty").iterdir())) == ("new\nmine\n", [])
    assert box.apply(skip=["new"]).files == ["a", "empty/x"]
    assert cli("runs", "verify", box.id).returncode == 0


def at_a_terminal(script):
    return pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], "exec", "sh", "-c", script], timeout=60)


def test_exec_offers_the_diff_and_the_apply(project, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    assert "decide later" not in cli("exec", "sh", "-c", "echo two > app.txt", stdin="a\n").stderr
    shell = at_a_terminal("echo two > app.txt; exit 3")
    for expected, answer in (("decide later", "d"), (r"(?s)\+two.*decide later", "a")):
        shell.expect(expected)
        assert (project / "app.txt").read_text() == "one\n"
        shell.sendline(answer)
    shell.expect(pexpect.EOF)
    assert (shell.wait(), (project / "app.txt").read_text()) == (3, "two\n")


def test_keys_from_before_the_offer_do_not_answer_it(project, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    shell = at_a_terminal("echo two > app.txt; echo a > /dev/tty; echo ready; read line")
    shell.delaybeforesend = None
    shell.expect("ready")
    shell.send("\na\na\n")
    shell.expect("changed in the copy")
    shell.send("a\na")
    shell.expect("decide later")
    shell.sendline("")
    shell.expect("the changes wait")
    assert (shell.wait(), (project / "app.txt").read_text()) == (0, "one\n")
