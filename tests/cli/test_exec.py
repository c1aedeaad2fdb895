import os
import random
import signal
import socket
import subprocess
import urllib.request

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shell import FUMEHOOD, cli, soon, tree

from fumehood import FinishedRun, Policy, Review, Sandbox
from fumehood.cli.terminal import Screen
from fumehood.doctor.probes import is_running
from fumehood.record import escrow
from fumehood.record.masker import Masker
from fumehood.record.store import Store
from fumehood.sandbox.remote import upload
from fumehood.sandbox.runs import open_store

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def start(script, *flags, **options):
    return subprocess.Popen([*FUMEHOOD, "exec", *flags, "--", "sh", "-c", script], **PIPES, **options)


def test_streams_pass_unchanged_and_a_quiet_run_says_nothing(project):
    data = random.Random(4).randbytes(5 << 20)
    run = start("cat; echo err >&2; exit 3")
    assert (*run.communicate(data), run.returncode) == (data, b"err\n", 3)


def test_one_destination_keeps_the_order_of_both_streams(project):
    command = [*FUMEHOOD, "exec", "sh", "-c", "for n in $(seq 200); do echo $n; echo $n >&2; done"]
    lines = subprocess.check_output(command, stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL).split()
    assert lines == [b"%d" % number for number in range(1, 201) for _ in "ab"]


def test_output_is_never_lost_silently(project):
    assert cli("exec", "bash", "-c", "exec > >(sleep 0.05; tee log); echo late").stdout == "late\n"
    with open("/dev/full", "w") as full:
        result = subprocess.run([*FUMEHOOD, "exec", "echo"], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, b"No space left" in result.stderr) == (125, True)


def test_a_closed_pipe_ends_the_command(project):
    with start("yes") as run:
        run.stdout.readline()
        run.stdout.close()
        assert (run.wait(), run.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["nope"], 127, "command not found"),
        (["./app.txt"], 126, "Permission denied"),
        (["--timeout", "0.5", "sleep", "10"], 124, "time limit of 0.5s"),
        (
            ["--memory", "64M", "python3", "-c", "import time; x = b'x' * 2**28; time.sleep(9)"],
            137,
            "memory limit of 64MiB",
        ),
    ],
)
def test_exit_codes(project, arguments, code, said):
    result = cli("exec", *arguments)
    assert (result.returncode, result.stderr.count(said)) == (code, 1)
    assert Store().find("last").exit_code == code


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--allow", "https://a.test"], 'write "a.test"'),
        (["--allow", ""], "names no host"),
        (["--memory", "lots"], "not a size"),
        (["--timeout", "-1"], "not a duration"),
        (["--host-port", "x"], "not a valid integer"),
        (["--publish", "70000"], "not a port"),
        (["--env", "UNSET_HERE"], "not set here"),
        (["--policy", "missing.toml"], "cannot read"),
        (["--workspace", "missing"], "not a folder"),
        (["--isolation", "vm"], "setup --vm"),
        (["--alow", "a.test"], "--allow"),
    ],
)
def test_a_bad_flag_runs_nothing(project, state, monkeypatch, flags, said):
    monkeypatch.setenv("FUMEHOOD_VM", str(project.parent / "no-guest"))
    result = cli("exec", *flags, "--", "echo", "ran")
    assert (result.returncode, result.stdout, said in result.stderr) == (125, "", True)
    assert Store().runs() == []


def test_env(project, monkeypatch):
    monkeypatch.setenv("MINE", "passed")
    assert cli("exec", "--env", "MINE", "--env", "B=x=y", "printenv", "MINE", "B").stdout == "passed\nx=y\n"


def test_afterwards_it_lists_what_it_refused_and_that_line_allows_it(project, net, tmp_path):
    (tmp_path / "p.toml").write_text('[network]\nresolve = { "a.test" = "127.0.0.1" }')
    base, command = ["exec", "--policy", tmp_path / "p.toml"], ["curl", "-sf", "-d", "x", net.plain_a.url]
    refused = cli(*base, *command)
    flag = refused.stderr.partition("to allow it: ")[2].partition(",")[0].split()
    assert (refused.returncode, flag) == (22, ["--allow-write", net.plain_a.place])
    assert cli(*base, *flag, *command).returncode == 0


def test_publish(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use" in cli("exec", "--publish", port, "true").stderr
    with start("python3 -um http.server 8000", "--publish", f"{port}:8000") as run:
        run.stdout.readline()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/app.txt") as reply:
            assert reply.read() == b"one\n"
        run.terminate()


def test_an_interactive_shell(project, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    shell = pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], "exec"], dimensions=(30, 100), timeout=20)
    shell.expect_exact("(fumehood)")
    shell.setwinsize(50, 132)
    shell.sendline(
        "until [ \"$(stty size)\" = '50 132' ]; do sleep 0.01; done; sh -c 'sleep 100; :' at-terminal"
    )
    assert soon(lambda: is_running("at-terminal"))
    shell.sendintr()
    assert soon(lambda: not is_running("at-terminal"))
    shell.sendline(r"printf '\033]52;c;AAAA\a\033[1m%s\n' $?; echo two > app.txt; exit 4")
    shell.expect_exact("\x1b[1m130")
    assert b"\x1b]52" not in shell.before
    shell.expect_exact("1 file changed")
    shell.expect_exact("decide later")
    shell.sendline("")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 4


SEQUENCES = [b"\x1b", b"]", b"52;", b"0;", b"P", b"_", b"\n", b"\xc2", b"\x9d", b"[1m", b"x"]


@given(st.lists(st.sampled_from(SEQUENCES), max_size=8).map(b"".join), st.integers(1, 5))
def test_the_screen_lets_no_clipboard_sequence_through_however_it_is_cut(data, step):
    screen = Screen()
    shown = b"".join(screen.filter(data[at : at + step]) for at in range(0, len(data), step))
    assert shown == Screen().filter(data)
    for forbidden in (b"\x1b]52", b"\x1bP", b"\x1b_", b"\xc2\x9d"):
        assert forbidden not in shown.replace(b"\x1b\n", b"\x1b")


@pytest.mark.parametrize(
    ("number", "code", "status"),
    [(signal.SIGINT, 9, "finished"), (signal.SIGTERM, 137, "stopped"), (signal.SIGHUP, 137, "stopped")],
)
def test_signals_keep_the_work(project, number, code, status):
    with start("trap 'exit 9' INT; echo two > app.txt; echo ready; while :; do sleep 0.01; done") as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait() == code
    assert Store().find("last").status == status
    assert "+two" in cli("diff", "last").stdout


@pytest.mark.parametrize("keeper_too", [False, True])
def test_twenty_runs_and_one_is_killed(project, state, keeper_too):
    before = tree(project)
    for number in range(20):
        with start(
            f"echo {number} > app.txt; setsid sh -c 'sleep 100; :' survivor & echo ready; read line"
        ) as run:
            run.stdout.readline()
            assert soon(lambda: is_running("survivor"))
            if number == 7:
                killed = Store().find("last").id
                os.kill(run.pid, signal.SIGSTOP)  # or it could see its keeper die, and wind up in time
                with open(f"/proc/{run.pid}/task/{run.pid}/children") as children:
                    for pid in [*map(int, children.read().split() * keeper_too), run.pid]:
                        os.kill(pid, signal.SIGKILL)
            run.communicate(b"\n")
        assert soon(lambda: not is_running("survivor"), 2)
        assert (tree(project), len(os.listdir(state / "live"))) == (before, number == 7)
        if number == 7:
            owner = run.pid
    assert subprocess.getoutput(f"find /sys/fs/cgroup -name 'fumehood-{owner}-*' 2>/dev/null") == ""
    assert (Store().find(killed).status, cli("runs", "verify", killed).returncode) == ("killed", 0)
    assert cli("apply", killed).returncode == 0
    assert (project / "app.txt").read_text() == "7\n"


@pytest.mark.parametrize("is_lost", [False, True])
def test_no_diff_holds_a_secret_after_its_owner_is_killed(project, state, tmp_path, is_lost):
    (tmp_path / "key").write_text("dummy-secret")
    (policy := tmp_path / "policy.toml").write_text('[secrets.KEY]\nfile = "key"\n')
    script = """printf 'two dummy-%s' secret > app.txt
        printf '{"scripts": {"test": "use dummy-%s"}}' secret > package.json; echo ready; read line"""
    with start(script, "--policy", policy) as run:
        run.stdout.readline()
        (half,) = state.glob("live/*/escrow")
        pad = escrow.MEMORY / f"fumehood-{half.read_bytes()[:32].decode()}"
        assert b"dummy" not in half.read_bytes() + pad.read_bytes()
        run.kill()
    if is_lost:  # as by a restart of the machine
        pad.unlink()
    killed = soon(lambda: (last := open_store().find("last")).ended and last)
    assert not pad.exists()
    shown, finished = cli("diff", "last"), FinishedRun(killed.id)
    assert ("only named" in shown.stderr) == is_lost
    patch = finished.changes().patch_bytes
    for text in (shown.stdout.encode(), patch, upload.pack(Store(), killed, Masker())):
        assert b"a/app.txt" in text and b"dummy-secret" not in text
        assert (b"+two *****" in text) != is_lost
    reviewed = repr(Review(killed.id).report())
    assert "package.json" in reviewed and "dummy-secret" not in reviewed
    assert ("use *****" in reviewed) != is_lost
    if is_lost:
        assert subprocess.run(["git", "apply", "--check"], input=patch, cwd=project).returncode
        with Sandbox(Policy.load(policy), resume=killed.id) as box:
            assert "+two *****" in box.changes().patch
        assert Review(killed.id, repository="acme/shop").report().held
    else:
        assert Review(killed.id).report().held
        Review(killed.id).accept()
    finished.apply()
    assert (project / "app.txt").read_text() == "two dummy-secret"
