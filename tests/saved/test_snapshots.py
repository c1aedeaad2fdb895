"""Snapshots: start from one, fork, roll back, mount."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shell import CANARY, FUMEHOOD, cli, events, ok, sh, soon, tree, write

from fumehood import Policy, Sandbox, UsageError, WorkspaceError
from fumehood.isolation.process.machine import ProcessBackend
from fumehood.saved.trees import Writer
from fumehood.wire.trees import Entry

MANY = "mkdir -p {0}; (cd {0}; seq 1100 | xargs touch; echo old > 1)"
DESCRIBE = r"""for top in /workspace/ ~ /tmp/t; do (cd $top && find . -mindepth 1 -not -path './.aws*' -printf '%p %y %m %l\0' | sort -z
find . -type f -not -path './.aws*' -print0 | sort -z | xargs -0r sha256sum); done | od -c"""


@pytest.fixture(params=[False, True], ids=["process", "streams alone"])
def backend(request):
    return ProcessBackend(streams_only=request.param)


def test_forks_start_alike_and_share_nothing(backend):
    with Sandbox(backend=backend) as box:
        ok(box, "echo w > w; echo h > ~/h; echo t > /tmp/t; ln -s /etc/passwd link; chmod 750 w; mkfifo pipe")
        ok(box, MANY.format("node_modules") + "; " + MANY.format("~/.cache"))
        snapshot = box.snapshot()
        ok(box, "echo later > w")
    with Sandbox(snapshot=snapshot, backend=backend) as one, Sandbox(snapshot=snapshot.id[:8]) as other:
        ok(one, "echo one | tee w ~/h /tmp/t node_modules/1 ~/.cache/1; rm node_modules/2")
        said = ok(other, "cat w ~/h /tmp/t node_modules/[12] ~/.cache/1; readlink link; stat -c %a w")
        assert said.split() == ["w", "h", "t", "old", "old", "/etc/passwd", "750"]
        with Sandbox(snapshot=one.snapshot()) as third:
            assert ok(third, "cat node_modules/1; ls node_modules | wc -l").split() == ["one", "1099"]
        with pytest.raises(UsageError, match="running sandbox"):
            snapshot.remove()
    snapshot.remove()
    with pytest.raises(UsageError, match="no snapshot"):
        Sandbox(snapshot=snapshot)


NAMES = st.sampled_from(
    ["a", "d", "d/a", "d/e", "d/e/f", "'s p'", "$'n\\nl\\xff'", "~/a", "~/d/a", "/tmp/t/a"]
)
STEPS = st.lists(
    st.builds(
        str.format,
        st.sampled_from(
            [
                "mkdir -p $(dirname {0}); echo $RANDOM > {0}",
                "mkdir -p {0}",
                "rm -rf {0}",
                "mv {0} {1}",
                "ln -s {1} {0}",
                "ln {0} {1}",
                "chmod 700 {0}",
                "cp -p {0} /tmp/was; tr 0-9 a-j < /tmp/was > {0}; touch -r /tmp/was {0}",
            ]
        ),
        NAMES,
        NAMES,
    ),
    max_size=8,
).map("\n".join)


@settings(max_examples=20)
@given(STEPS, STEPS, STEPS)
def test_a_rollback_and_a_fork_both_give_exactly_the_files_of_then(first, second, third):
    with Sandbox() as box:
        box.exec(f"mkdir /tmp/t\n{first}")
        time.sleep(0.03)  # so that unchanged files are known to be
        early, was = box.snapshot(), ok(box, DESCRIBE)
        box.exec(second)
        time.sleep(0.03)
        late, then = box.snapshot(), ok(box, DESCRIBE)
        box.exec(third)
        box.rollback(early)
        assert ok(box, DESCRIBE) == was
        box.rollback(late)
        assert ok(box, DESCRIBE) == then
    with Sandbox(snapshot=late) as fork:
        assert ok(fork, DESCRIBE) == then
    early.remove()
    late.remove()


def test_a_snapshot_pauses_processes_and_a_rollback_ends_them(box):
    box.python("x = 1")
    writer = box.spawn("n=0; while :; do n=$((n+1)); echo $n >> a; echo $n >> b; done")
    assert soon(lambda: box.files.exists("b"))
    snapshot = box.snapshot()
    size = box.files.stat("b").size
    assert soon(lambda: box.files.stat("b").size > size) and box.python("x").text == "1"
    ok(box, "mkdir -p dark/d; touch dark/d/f; chmod 0 dark/d dark")
    box.rollback(snapshot)
    assert writer.wait(10).exit_code == 137
    assert box.files.read("a").count(b"\n") - box.files.read("b").count(b"\n") in (0, 1)
    assert not box.files.exists("dark")
    assert box.python("x").error.name == "NameError"
    with Sandbox() as other, pytest.raises(UsageError, match="another sandbox"):
        other.rollback(snapshot)


def test_a_forks_changes_and_commits_count_from_the_project(project, state):
    write(project, {".gitignore": "node_modules\n.env", ".env": CANARY, "other": "1\n2\n3\n4\n5\n6\n7\n"})
    sh("git init -q; git add -A; git commit -qm first; " + MANY.format("node_modules"))
    with Sandbox(workspace=project) as box:
        ok(box, "echo two > app.txt; git commit -qam second; echo new > node_modules/1")
        snapshot = box.snapshot()
        ok(box, "echo wrong > other; touch stray; git commit -qam wrong")
        box.rollback(snapshot)
        assert [each.path for each in box.changes().files] == ["app.txt"]
        box.discard()
    sh("rm -r node_modules; sed -i s/1/mine/ other")
    Sandbox(workspace=project).close()  # the cache of originals moves on
    with Sandbox(snapshot=snapshot) as fork:
        assert ok(fork, "pwd; cat node_modules/1; head -1 other; git log -1 --format=%s; git status -s").split() == [
            str(project), "new", "1", "second",
        ]  # fmt: skip
        ok(fork, "test ! -e .env; sed -i s/7/theirs/ other; git commit -qam third")
    assert [each.path for each in fork.changes().files] == ["app.txt", "other"]
    fork.apply()
    assert (project / "other").read_text() == "mine\n2\n3\n4\n5\n6\ntheirs\n"
    assert sh("git log --topo-order --branches --format=%s").split() == ["third", "second", "first"]
    with pytest.raises(UsageError, match="leave the workspace out"):
        Sandbox(workspace=write(state.parent / "else", {"a": ""}), snapshot=snapshot)


def test_a_later_snapshot_shares_what_has_not_changed(box, owner):
    ok(box, "echo same > same; echo one > changed; sleep 0.05")
    folders = [os.environ["FUMEHOOD_HOME"] + f"/snapshots/default/{box.snapshot().id}/workspace"]
    ok(box, "echo two > changed")
    folders.append(os.environ["FUMEHOOD_HOME"] + f"/snapshots/default/{box.snapshot().id}/workspace")
    assert [os.path.samefile(*(f"{each}/{name}" for each in folders)) for name in ("same", "changed")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("fill", ["mkdir data; echo old > data/1", MANY.format("data")], ids=["small", "big"])
def test_a_folder_is_mounted_into_a_running_sandbox(backend, fill):
    with Sandbox() as source:
        ok(source, f"{fill}; touch beside")
        snapshot = source.snapshot("data")
    assert snapshot.folder == "data"
    with Sandbox(backend=backend) as box, Sandbox(snapshot=snapshot) as started:
        sleeper = box.spawn("sleep 100")
        box.mount(snapshot, "/tmp/x")
        box.mount(snapshot)
        assert ("/tmp/x" in ok(box, "cat /proc/mounts")) == (
            snapshot.files > 1000 and not backend._streams_only
        )
        ok(box, "echo new > data/1; touch data/more")
        assert ok(box, "cat /tmp/x/1; ls") == ok(started, "cat data/1; ls") == "old\ndata\n"
        box.rollback(snapshot)
        assert ok(box, "cat data/1; test ! -e data/more") == "old\n" and sleeper.exit_code is None


def test_a_folder_mounted_in_a_project_is_a_change_like_any_other(project, box):
    ok(box, MANY.format("data"))
    with Sandbox(workspace=project, snapshot=box.snapshot("data")) as over:
        assert len(over.changes().files) == 1100
        over.discard()


def test_links_in_a_snapshot_lead_nowhere_on_the_host(tmp_path, project):
    outside = write(tmp_path / "outside", {"key": CANARY})
    with Sandbox() as box:
        ok(
            box,
            f"rm -rf ~/.aws; for at in ~/.aws ~/.gitconfig ~/ref /tmp/ref d; do ln -s /oldroot{outside} $at; done",
        )
        ok(box, f"ln -s {outside} e; sleep 0.05")
        box.snapshot()
        info = (outside / "key").stat()
        ok(
            box,
            f"rm e; mkdir e; head -c {info.st_size} /dev/zero > e/key; touch -d @{info.st_mtime_ns / 1e9} e/key",
        )
        ok(box, "test ! -e d/key")
        snapshot = box.snapshot()
    mounts = [{"source": str(project), "target": at} for at in ("/home/agent/ref/in", "/tmp/ref/in")]
    with Sandbox(Policy(workspace={"mounts": mounts}), snapshot=snapshot) as fork:
        assert CANARY not in ok(fork, "cat e/key /tmp/ref/in/app.txt ~/ref/in/app.txt")
    assert sorted(os.listdir(outside)) == ["key"]


@pytest.mark.parametrize(
    "path", [b"..", b"../x", b"/x", b"link/x", b"d/../../x", b"file/x", b"", b"d//x", b"a\0b"]
)
def test_a_stored_tree_takes_no_path_that_leaves_it(tmp_path, path):
    writer = Writer(tmp_path / "tree", 100)
    for entry in (Entry(b"d", 0o40755), Entry(b"link", 0o120777, target=b".."), Entry(b"file", 0o106755)):
        writer.add(entry)
    with pytest.raises(WorkspaceError, match="not a path within"):
        writer.add(Entry(path, 0o100644))
    writer.add(Entry(b"d/x", 0o100644), [b"x"])
    assert set(tree(tmp_path)) == {"tree/d/x", "tree/link", "tree/file"}
    assert (tmp_path / "tree/file").stat().st_mode & 0o7777 == 0o755


def test_the_private_mark_and_the_tenant_follow_a_snapshot(net):
    with Sandbox(Policy(workspace={"private": True}), tenant="acme") as box:
        private = box.snapshot()
    with Sandbox() as box:
        plain = box.snapshot()
    policy, fetch = net.policy(allow=[net.a.place]), f"curl -fs {net.a.url}/"
    with Sandbox(policy, snapshot=private) as fork, Sandbox(policy, snapshot=plain, tenant="acme") as twin:
        assert (fork.exec(fetch).exit_code, twin.exec(fetch).exit_code, len(net.a.seen)) == (22, 0, 1)
    assert events(fork, "run.start")[0]["tenant"] == "acme"
    with pytest.raises(UsageError, match="no snapshot"):
        Sandbox(snapshot=private, tenant="other")


def test_one_that_does_not_fit_is_absent_and_the_sandbox_goes_on(state):
    with Sandbox(Policy(limits={"disk": "20MiB"})) as box:
        ok(box, "for n in 1 2 3; do truncate -s 15M $n; done")
        ticking = box.spawn("while sleep 0.01; do echo; done")
        with pytest.raises(WorkspaceError, match="disk limit"):
            box.snapshot()
        assert not list(state.glob("snapshots/*/*")) and not list(state.glob("live/*/snapshot-*"))
        assert all(ticking.stdout.readline() for _ in range(30))
        ok(box, "rm 2 3")
        assert box.snapshot().size > 15 << 20


def test_a_kill_leaves_each_one_whole_or_absent(state):
    script = f"""
from fumehood import Sandbox
box = Sandbox()
box.exec({MANY.format("d")!r})
while True:
    box.exec("touch d/*")
    print(box.snapshot().id, flush=True)
"""
    for delay in (0.02, 0.1, 0.2):
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
            owner.stdout.readline()
            time.sleep(delay)
            owner.kill()
    listed = json.loads(cli("snapshot", "list", "--json").stdout)
    assert len(listed) >= 3 and not list((state / "live").iterdir())
    assert {len(os.listdir(state / f"snapshots/default/{each['id']}/workspace/d")) for each in listed} == {
        1100
    }


def test_a_full_disk_stores_no_part_of_a_snapshot_or_template(project, state, tmp_path):
    (tmp_path / "t.toml").write_text('[template]\nsetup = ["head -c 2M /dev/zero > ~/t"]')
    fumehood, make = shlex.join(FUMEHOOD), "head -c 2M /dev/zero > ~/h"
    script = f"""mkdir -p {state}; mount -t tmpfs -o mode=700 none {state}; {fumehood} exec true
    for room in 1024 3072 4000000; do
        mount --options-source disable -o remount,size=$(($(du -sk {state} | cut -f1) + room))k {state}
        {fumehood} snapshot create sh -c {shlex.quote(make)} >&2 || true
        {fumehood} template build --policy ../t.toml >&2 || true
        echo $(find {state}/snapshots {state}/templates -path '*/home/?' -printf '%s ') .
    done
    ls {state}/live"""
    said = sh(shlex.join(["unshare", "-rm" if os.geteuid() else "-m", "bash", "-ec", script])).splitlines()
    assert said == [".", ".", f"{2 << 20} {2 << 20} ."]


def test_the_command_line(project, state):
    made = cli("snapshot", "create", "--", "sh", "-c", "echo two > app.txt").stdout.strip()
    assert cli("snapshot", "create", "false").returncode == 1
    assert cli("exec", "--snapshot", made, "cat", "app.txt", cwd=state.parent).stdout == "two\n"
    assert made in cli("snapshot", "list").stdout
    assert [cli("snapshot", "rm", name).returncode for name in ("*", "..", made, made)] == [2, 2, 0, 2]
    assert (project / "app.txt").read_text() == "one\n"
