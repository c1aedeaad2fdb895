import asyncio
import concurrent.futures
import errno
import os
import signal
import subprocess
import sys
import threading

import pytest
from support.shell import CANARY, events, ok, soon

from fumehood import AsyncSandbox, FileError, Sandbox, SandboxError, UsageError, WaitTimeout
from fumehood.doctor.probes import is_running
from fumehood.record.store import Store


def test_a_list_is_not_read_by_a_shell(box):
    words = ["$HOME", "a b", "", "*", "\udcff", "line\nbreak"]
    assert box.exec(["printf", "%s|", *words]).stdout_bytes == b"$HOME|a b||*|\xff|line\nbreak|"


def test_exit_codes_are_a_shells(box):
    box.files.write("plain", "echo ran")
    assert [box.exec(argv).exit_code for argv in (["nope"], ["./plain"], ["/tmp"])] == [127, 126, 126]
    assert "command not found" in box.exec(["nope"]).stderr
    assert "no such folder" in box.exec("true", cwd="nope").stderr
    box.files.write("plain", "echo ran", mode=0o755)
    assert ok(box, ["./plain"]) == "ran\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.exec([]),
        lambda box: box.exec(5),
        lambda box: box.exec("a\0b"),
        lambda box: box.exec("x" * (5 << 20)),
        lambda box: box.exec("true", env={"A=B": "c"}),
        lambda box: box.exec("true", env={"A": 1}),
        lambda box: box.exec("true", timeout=-1),
        lambda box: box.exec("true", limits={"memroy": "1GiB"}),
        lambda box: box.exec("cat", stdin=5),
        lambda box: box.spawn("true", pty=(1, 70000)),
        lambda box: box.files.write("a\0", ""),
        lambda box: box.python(b"1"),
        lambda box: box.wait_for_port(0),
        lambda box: Sandbox("fumehood.toml"),
        lambda box: Sandbox(alow="a.test"),
    ],
)
def test_bad_arguments_are_refused_and_the_sandbox_goes_on(box, call):
    with pytest.raises(UsageError):
        call(box)
    assert ok(box, "echo fine") == "fine\n"


def test_ordinary_facilities_work_and_leave_nothing_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("SECRET", CANARY)
    script = """
import multiprocessing, multiprocessing.shared_memory as shm, socket
memory = shm.SharedMemory("fumehood-test", True, 100)
with multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1]))
unix = socket.socket(socket.AF_UNIX); unix.bind("/tmp/fumehood-test.sock"); unix.listen()
socket.socket(socket.AF_UNIX).connect("/tmp/fumehood-test.sock")
server = socket.create_server(("", 0)); socket.create_connection(("localhost", server.getsockname()[1]))
socket.getaddrinfo(socket.gethostname(), 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
print(open("/dev/shm/fumehood-test").name); memory.unlink()"""
    with Sandbox() as box:
        assert ok(box, "mktemp; cat <<END\nhere\nEND\nwhoami; cat <(echo sub)").split()[1:] == [
            "here",
            "agent",
            "sub",
        ]
        assert ok(box, ["python3", "-c", script]) == "[1]\n/dev/shm/fumehood-test\n"
        assert CANARY not in ok(box, "env")
        assert ok(box, "bash -lc 'echo $PATH'") == ok(box, "echo $PATH")
    assert os.listdir(tmp_path) == []
    assert not os.path.exists("/tmp/fumehood-test.sock")


def test_streaming_and_stdin(box):
    process = box.spawn("while read line; do echo got $line; done; echo bye >&2")
    process.write("one\n")
    assert (process.stdout.readline(), process.exit_code) == ("got one\n", None)
    with pytest.raises(WaitTimeout):
        process.wait(0.01)
    process.close_stdin()
    assert (process.wait().stdout, process.stderr.read(), process.exit_code) == ("got one\n", b"bye\n", 0)


def test_input_that_is_never_read_is_no_error(box):
    assert box.exec("echo done", stdin=bytes(10 << 20)).stdout == "done\n"


def test_unkept_output_makes_the_command_wait(box):
    process = box.spawn("head -c 50M /dev/zero", keep_output=False)
    with pytest.raises(WaitTimeout):
        process.wait(0.3)
    assert sum(map(len, iter(process.stdout.read, b""))) == 50 << 20


def test_a_chatty_background_service_outlives_its_command(box):
    assert (
        ok(box, "(while echo log; do date +%N > beat; sleep 0.01; done) & echo started").count("started") == 1
    )
    beats = set()
    assert soon(lambda: beats.add(box.exec("cat beat").stdout) or len(beats) > 5)


def test_kill_ends_one_command_with_all_that_it_started(box):
    bystander = box.spawn("sleep 100")
    process = box.spawn("setsid env -i sh -c 'sleep 100; :' stray-of-kill & sleep 100")
    assert soon(lambda: is_running("stray-of-kill"))
    assert process.kill().exit_code == 137
    assert soon(lambda: not is_running("stray-of-kill"))
    assert bystander.exit_code is None


def test_killing_everything_inside_leaves_the_sandbox_usable(box):
    box.exec("kill -9 -1; kill -INT 1; kill -TERM 1")
    assert ok(box, "echo fine") == "fine\n"


def test_a_closed_sandbox_says_so(box):
    process = box.spawn("echo early; sleep 100")
    process.stdout.readline()
    box.close()
    assert (process.wait().exit_code, process.wait().stdout, box.is_open) == (137, "early\n", False)
    for call in (lambda: box.exec("true"), lambda: box.files.read("a"), lambda: box.python("1")):
        with pytest.raises(SandboxError, match="closed"):
            call()


def test_files(box, tmp_path):
    box.files.write("dir/é.txt", "hé")
    assert (box.files.read_text("/workspace/dir/é.txt"), box.files.stat("dir/é.txt").size) == ("hé", 3)
    (tmp_path / "in").write_bytes(os.urandom(3 << 20))
    box.files.upload(tmp_path / "in", "/tmp/blob")
    box.files.download("/tmp/blob", tmp_path / "out")
    assert (tmp_path / "in").read_bytes() == (tmp_path / "out").read_bytes()
    ok(box, f"mkfifo pipe; ln -s {tmp_path}/in link")
    for path, code in (
        ("no", errno.ENOENT),
        ("link", errno.ENOENT),
        ("dir", errno.EISDIR),
        ("pipe", errno.EINVAL),
    ):
        with pytest.raises(FileError) as error:
            box.files.download(path, tmp_path / "out")
        assert (error.value.errno, error.value.filename) == (code, path)
    with pytest.raises(FileNotFoundError):
        box.files.read("no")
    with pytest.raises(FileError, match="Not utf-8"):
        box.files.read_text("/tmp/blob")
    with pytest.raises(FileError, match="Read-only"):
        box.files.write("/usr/new", "x")
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
    assert (box.files.exists("link"), box.files.exists("no")) == (True, False)


def test_threads_share_one_sandbox_and_make_their_own(box):
    def work(number):
        with Sandbox() as own:
            return ok(box, f"echo {number}") + ok(own, f"echo {number}")

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(48))) == [f"{number}\n" * 2 for number in range(48)]


def test_a_sandbox_outlives_the_thread_that_made_it():
    code = """
import threading, time, fumehood
made = []
thread = threading.Thread(target=lambda: made.append(fumehood.Sandbox())); thread.start(); thread.join()
time.sleep(0.2)
print(made[0].id, made[0].exec("echo alive").stdout)"""
    run, said = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (said, Store().find(run).status) == ("alive", "finished")


def test_async_commands_overlap_and_the_blocking_sdk_works_inside_a_loop():
    async def main():
        async with AsyncSandbox() as box:
            await box.exec("mkfifo meet")
            reader, _ = await asyncio.gather(box.exec("cat meet"), box.exec("echo met > meet"))
            lines = [line async for line in (await box.spawn("seq 2")).stdout]
            with Sandbox() as other:
                return reader.stdout, lines, ok(other, "echo blocking")

    assert asyncio.run(main()) == ("met\n", ["1\n", "2\n"], "blocking\n")


def test_a_cancelled_command_is_ended():
    async def main():
        async with AsyncSandbox() as box:
            task = asyncio.create_task(box.exec("sh -c 'sleep 100; :' cancelled-command"))
            assert await asyncio.to_thread(soon, lambda: is_running("cancelled-command"))
            task.cancel()
            assert await asyncio.to_thread(soon, lambda: not is_running("cancelled-command"))

    asyncio.run(main())


def test_a_start_that_is_cancelled_leaves_nothing(state):
    async def main():
        for step in range(30):
            box = AsyncSandbox()
            task = asyncio.create_task(box.start())
            await asyncio.sleep(step / 1000)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            await box.close()

    Sandbox().close()
    asyncio.run(main())
    assert list((state / "live").iterdir()) == []
    assert all(run.ended for run in Store().runs())


def test_ctrl_c_ends_the_command_and_not_the_sandbox(box):
    main = threading.get_ident()
    threading.Thread(
        target=lambda: soon(lambda: is_running("ctrl-c")) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        box.exec("sh -c 'sleep 100; :' ctrl-c")
    assert soon(lambda: not is_running("ctrl-c"))
    assert ok(box, "echo fine") == "fine\n"


FORKING_SERVER = """
import os, sys, fumehood
parent = fumehood.Sandbox()
workers = []
for number in range(3):
    if (pid := os.fork()) == 0:
        try:
            parent.exec("true")
        except fumehood.SandboxError:
            parent.close()
            for _ in range(3):
                with fumehood.Sandbox() as own:
                    os.write(1, own.exec("echo worker").stdout_bytes)
        sys.exit(0)
    workers.append(pid)
    parent.exec("true")
assert [os.waitpid(pid, 0)[1] for pid in workers] == [0, 0, 0]
print(parent.exec("curl -s http://b.test >/dev/null; echo parent").stdout)
"""


def test_a_pre_forking_server(state):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", FORKING_SERVER], capture_output=True, text=True, check=True
    )
    assert (result.stdout.split(), result.stderr) == (["worker"] * 9 + ["parent"], "")
    store = Store()
    assert [(run.status, store.verify(run)) for run in store.runs()] == [("finished", None)] * 10


def test_many_sandboxes_leak_no_descriptor_and_no_cgroup(net):
    def cycle():
        with Sandbox(net.policy(allow=[net.a.place])) as box:
            ok(box, f"curl -s {net.a.url} {net.b.url}")
            return events(box, "run.start")

    def held():
        groups = subprocess.getoutput(f"find /sys/fs/cgroup -name 'fumehood-{os.getpid()}-*' 2>/dev/null")
        return len(os.listdir("/proc/self/fd")), groups

    cycle()
    before = held()
    assert all(cycle() for _ in range(20))
    assert soon(lambda: held() <= before)
