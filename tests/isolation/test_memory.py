"""Pause, resume and fork, on each tier that stores memory."""

import time

import pytest
from support.shell import ok

from fumehood import HostError, Policy, Pool, Sandbox, SandboxError, UsageError
from fumehood.record.home import state_home
from fumehood.saved import snapshots

_DRAW = "random.random(), os.urandom(8).hex(), ssl.RAND_bytes(8).hex()"


@pytest.fixture
def box(tier, net, project):
    with Sandbox(net.policy(allow=[net.a.place, net.b.place]), project, **tier.options) as sandbox:
        yield sandbox


def now(box):
    before, inside, after = time.time(), float(ok(box, "date +%s.%N")), time.time()
    return before - 1.5 < inside < after + 1.5


@pytest.mark.short
@pytest.mark.memory
def test_a_variable_and_a_server_survive_pause_and_fork(box, net):
    box.python(f"import os, random, ssl; x = 41; log = open('log', 'w', 1); print('one', file=log); {_DRAW}")
    ok(box, "python3 -m http.server 8000 &")
    box.wait_for_port(8000)
    echo = box.spawn("cat")
    box.pause()
    assert box.is_paused
    with pytest.raises(SandboxError, match="paused"):
        box.exec("true")
    box.resume()
    echo.write("still here\n")
    assert (box.python("x + 1").text, echo.stdout.readline(), now(box)) == ("42", "still here\n", True)
    stored = len(snapshots.every(state_home()))
    with box.fork() as fork:
        assert (fork.id != box.id, now(fork)) == (True, True)
        ours, theirs = (eval(each.python(_DRAW).text) for each in (box, fork))
        assert not set(ours) & set(theirs)
        assert len({ok(each, "cat /proc/sys/kernel/random/boot_id") for each in (box, fork)}) == 2
        assert fork.python("x += 1; print('two', file=log); x").text == "42"
        assert (box.python("x").text, ok(box, "cat log")) == ("41", "one\n")
        assert ok(fork, "curl -s localhost:8000/log") == "one\ntwo\n"
        assert ok(fork, f"curl -s --noproxy '*' {net.a.url}").startswith("a.test")
        assert [each.path for each in fork.changes().files] == ["log"]
    assert len(snapshots.every(state_home())) == stored


@pytest.mark.memory
def test_forks_of_one_snapshot_differ_and_can_be_forked(box, tier):
    box.python(f"import os, random, ssl; x = 1; {_DRAW}")
    snapshot = box.snapshot(memory=True)
    box.close()
    with (
        Pool(snapshot=snapshot, size=2, **tier.options) as pool,
        pool.acquire() as one,
        pool.acquire() as two,
    ):
        third = one.fork()
        drawn = [value for each in (one, two, third) for value in eval(each.python(_DRAW).text)]
        assert (len(set(drawn)), third.python("x").text) == (9, "1")
        third.close()
    with pytest.raises(UsageError, match=f"{tier.name} tier"):
        Sandbox(snapshot=snapshot)
    with Sandbox(snapshot=snapshot, files_only=True) as plain:
        assert (plain.python("x").error.name, ok(plain, "cat app.txt")) == ("NameError", "one\n")


@pytest.mark.memory
def test_a_fork_keeps_looked_up_addresses_under_its_own_policy(box, net, tier):
    box.python("import socket; b = socket.gethostbyname('b.test')")
    fetch = f"curl -s --noproxy '*' --resolve b.test:{net.b.port}:{box.python('print(b)').stdout.strip()} {net.b.url}"
    snapshot = box.snapshot(memory=True)
    with Sandbox(box.policy, snapshot=snapshot) as same:
        ok(same, "getent hosts a.test")
        assert ok(same, fetch).startswith("b.test")
    with Sandbox(net.policy(allow=[net.a.place]), snapshot=snapshot, **tier.options) as narrower:
        assert not narrower.exec(fetch).stdout.startswith("b.test")


@pytest.mark.memory
def test_private_marks_follow_a_fork(tier, net):
    with Sandbox(net.policy(write=[net.a.place]), **tier.options) as box:
        send = f"curl -s -d hello {net.a.url}"
        with box.fork() as clean:
            assert ok(clean, send).startswith("a.test")
        box._core._submit(mark(box)).result()
        with box.fork() as marked:
            assert (marked.job.private, "refused" in ok(marked, send)) == (["orders"], True)


async def mark(box):
    box._core._session.boundary.judge.mark_private("orders")


@pytest.mark.memory
def test_a_paused_sandbox_holds_its_clocks_and_keeps_its_changes(box):
    ok(box, "echo two > app.txt")
    clock = box._core._session.clock
    box.pause()
    held = clock.now()
    box.pause()
    assert clock.now() == held
    box.close()
    assert [each.path for each in box.changes().files] == ["app.txt"]


@pytest.mark.memory
def test_the_browser_starts_again_after_a_pause(box):
    ok(box, "python3 -m http.server 8000 &")
    box.wait_for_port(8000)
    box.browser.open("http://localhost:8000")
    box.pause()
    box.resume()
    assert "app.txt" in box.browser.open("http://localhost:8000").observe().text


@pytest.mark.memory
def test_a_busy_sandbox_is_paused_with_nothing_lost(box):
    box.python(
        "import os, socket, mmap; os.mkfifo('/tmp/f'); unix = socket.create_server('/tmp/s', family=socket.AF_UNIX)\n"
        "server = socket.create_server(('127.0.0.1', 0)); client = socket.create_connection(server.getsockname())\n"
        "peer, _ = server.accept(); client.send(b'sent')\n"
        "file = open('app.txt', 'r+b'); mapped = mmap.mmap(file.fileno(), 0); mapped[:3] = b'ONE'"
    )
    counter, shell = box.spawn("seq 2000000"), box.spawn(["sh"], pty=True)
    box.pause()
    box.resume()
    with box.fork() as fork:
        for each in (fork, box):
            assert (
                each.python("peer.recv(9), mapped[:3], open('app.txt').read()").text
                == r"(b'sent', b'ONE', 'ONE\n')"
            )
    assert counter.wait().stdout.split() == [str(number) for number in range(1, 2000001)]
    shell.write("exit 7\n")
    assert shell.wait().exit_code == 7


@pytest.mark.memory
def test_a_deleted_file_that_is_open_never_costs_the_sandbox(box):
    box.python("import tempfile; file = tempfile.TemporaryFile(buffering=0); file.write(b'kept')")
    try:
        box.pause()
    except SandboxError as error:
        assert "deleted" in str(error)
    box.resume()
    assert box.python("file.seek(0); data = file.read(); file.close(); data").text == "b'kept'"
    box.pause()
    assert box.is_paused


def test_the_process_tier_says_that_it_cannot():
    with Sandbox(Policy()) as box:
        for call in (box.pause, box.fork):
            with pytest.raises(HostError, match="gvisor"):
                call()
        assert ok(box, "echo on") == "on\n"
