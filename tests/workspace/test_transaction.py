"""An apply is whole or absent, whatever is killed and whichever disk is full."""

import itertools
import os
import random
import shlex
import subprocess
import time

import pytest
from support.shell import FUMEHOOD, cli, ok, sh, soon, tree, write

from fumehood import ConflictError, FinishedRun, Sandbox
from fumehood.record.locks import Lock
from fumehood.sandbox.runs import open_store
from fumehood.workspace import transaction
from fumehood.workspace.kept import JOURNAL

UNSHARE = ["unshare", *["-r"] * bool(os.geteuid())]
EVERY_KIND = """echo two > app.txt; rm -r gone file folder; mkdir -p file/in new/deep
echo x | tee file/in/x folder new/deep/x; ln -s app.txt link"""


class Killed(BaseException):
    pass


def snapshot(project):
    return tree(project), sorted(str(path) for path in project.rglob("*"))


def prepare(project, command=EVERY_KIND):
    """The run, and the project before and after it."""
    write(project, {"gone/a": "a", "file": "f", "folder/b": "b"})
    with Sandbox(workspace=project) as box:
        ok(box, command)
    before, run = snapshot(project), FinishedRun(box.id)
    run.apply()
    after = snapshot(project)
    run.undo()
    return run, before, after


@pytest.fixture
def in_this_process(monkeypatch):
    """Carries a transaction out here, and calls `hook` before each step that changes a name."""

    def install(hook):
        def hooked(step):
            return lambda *args, **options: (hook(*args), step(*args, **options))[1]

        def run(store, journal, lock):
            journal.save(store.home / JOURNAL)
            with monkeypatch.context() as patch:
                for name in ("rename", "unlink", "mkdir", "rmdir", "symlink"):
                    patch.setattr(os, name, hooked(getattr(os, name)))
                work = transaction.Transaction(store, journal)
                work.carry_out()
                work.settle()

        monkeypatch.setattr(transaction, "run", run)

    return install


def test_the_next_command_recovers_from_an_end_at_any_step(project, state, in_this_process):
    run, before, after = prepare(project)
    left, outcomes = [0], set()

    def hook(*_):
        left[0] -= 1
        if left[0] == 0:
            raise Killed

    in_this_process(hook)
    for steps in itertools.count(1):
        left[0] = steps
        try:
            run.apply()
            break
        except Killed:
            outcome = open_store().find(run.id).changes
        assert snapshot(project) == {"pending": before, "applied": after}[outcome]
        outcomes.add(outcome)
        if outcome == "applied":
            run.undo()
    assert (outcomes, snapshot(project)) == ({"pending", "applied"}, after)


def test_recovery_keeps_an_edit_made_after_the_crash(project, state, in_this_process):
    run, before, _ = prepare(project)

    def hook(*args):
        if args[-1] == "link":
            raise Killed

    in_this_process(hook)
    with pytest.raises(Killed):
        run.apply()
    assert sh("echo mine >> app.txt; cat app.txt") == "two\nmine\n"
    open_store()
    assert tree(project) == before[0] | {"app.txt": (b"two\nmine\n", False)}


def test_an_edit_saved_during_the_apply_stops_it(project, state, in_this_process):
    run, before, _ = prepare(project)
    in_this_process(lambda *args: args[0] == "file" and write(project, {"file": "just saved"}))
    with pytest.raises(ConflictError, match="file was written meanwhile"):
        run.apply()
    in_this_process(lambda *_: None)
    open_store()
    assert tree(project) == before[0] | {"file": (b"just saved", False)}


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.big)])
def test_kills_at_random_moments(project, state, everything):
    """With fumehood alone killed, no other command is needed. With its process namespace, the next recovers."""
    write(project, {f"many/{number}": "old" for number in range(60)})
    run, before, after = prepare(project, f"{EVERY_KIND}; sed -i s/old/new/ many/*")
    wrapper = [*UNSHARE, "-pf", "--kill-child"] * everything
    chance = random.Random(1)
    for _ in range(8 if everything else 3):
        process = subprocess.Popen([*wrapper, *FUMEHOOD, "apply", run.id], start_new_session=True)
        while process.poll() is None and not any(project.glob(".fumehood-*")):
            time.sleep(0.001)
        time.sleep(chance.random() * 0.06)
        if process.poll() is None:
            os.killpg(process.pid, 9)
        process.wait()
        soon(lambda: Lock.if_free(state / "applying"), 60).release()
        if everything:
            cli("runs", "list")
        assert snapshot(project) in ((before, after) if everything else (after,))
        if snapshot(project) == after:
            run.undo()


@pytest.mark.parametrize("full", ["project", "state"])
def test_a_full_disk_changes_nothing(project, state, tmp_path, full):
    cli("exec", "sh", "-c", "echo two > app.txt; mkdir new; yes | head -c 300000 > new/big")
    apply = f"{shlex.join(FUMEHOOD)} apply last"
    script = f"""cd {tmp_path}; cp -a {full} copy; mount -t tmpfs -o size=32m,mode=700 none {full}; cp -a copy/. {full}
    cat /dev/zero > {full}/filler || true
    for step in $(seq 40); do
        if {apply}; then break; fi
        echo $(ls -A project | grep -v filler) $(cat project/app.txt)
        truncate -s -{100 if full == "project" else 24}K {full}/filler
    done
    echo $(ls -A project | grep -v filler) $(cat project/app.txt) $(wc -c < project/new/big)"""
    *refused, last = sh(shlex.join([*UNSHARE, "-m", "bash", "-ec", script])).splitlines()
    assert (set(refused), last) == ({"app.txt one"}, "app.txt new two 300000")
