"""Each limit, with cgroups where this machine gives them, and with the fallback."""

import os
import subprocess

import pytest
from support.shell import events, ok, soon

from fumehood import BrowserError, FileError, LimitError, Policy, Sandbox
from fumehood.doctor.probes import is_running
from fumehood.isolation.process import cgroups


@pytest.fixture(params=["as found", "no cgroup"])
def limited(request, monkeypatch):
    if request.param == "no cgroup":
        monkeypatch.setattr(cgroups, "find_parents", lambda _: cgroups.Parents(1, {}))
    return lambda **limits: Sandbox(Policy(limits=limits))


def hold(megabytes, seconds):
    return f"python3 -c 'import time; x = b\"x\" * ({megabytes} << 20); time.sleep({seconds})'"


def hit(result, limit):
    assert (result.limit, result.exit_code) == (limit, 124 if limit == "timeout" else 137), result
    assert limit.replace("timeout", "time") in result.message


def test_the_record_says_what_is_enforced_and_what_is_watched(limited):
    with limited(cpus=1) as box:
        (start,) = events(box, "run.start")
        in_cgroup = f"fumehood-{os.getpid()}-" in subprocess.getoutput(
            "find /sys/fs/cgroup -name 'fumehood-*'"
        )
    how = {start["enforcement"][name] for name in ("memory", "processes", "cpus")}
    assert ("enforced" in how) == (start["mechanism"] != "no cgroup") == in_cgroup


def test_memory(limited):
    with limited(memory="200MiB") as box:
        bystander = box.spawn("sleep 100")
        ok(box, hold(100, 0.2))
        hit(box.exec(hold(400, 10)), "memory")
        assert box.exec("exit 1").limit is None
        assert bystander.exit_code is None
    assert events(box, "limit")[0]["limit"] == "memory"


def test_memory_is_shared_by_all_commands(limited):
    with limited(memory="200MiB") as box:
        both = [box.spawn(hold(130, 1.5)) for _ in range(2)]
        assert sorted(str(each.wait().limit) for each in both) == ["None", "memory"]


def test_memory_that_no_process_maps_counts_too(limited):
    fill = "import ctypes, os, time; fd = ctypes.CDLL(None).memfd_create(b'', 0); [os.write(fd, bytes(1 << 20)) for _ in range({})]; time.sleep({})"
    with limited(memory="200MiB") as box:
        ok(box, ["python3", "-c", fill.format(100, 0.2)])
        hit(box.exec(["python3", "-c", fill.format(400, 10)]), "memory")


def test_processes(limited):
    with limited(processes=40) as box:
        ok(box, "for n in $(seq 20); do sleep 0.2 & done; wait")
        hit(box.exec("for n in $(seq 200); do setsid sleep 20 & done; wait"), "processes")
        assert soon(lambda: box.exec("grep -qx sleep /proc/*/comm").exit_code in (1, 2))


def test_cpus(limited):
    spin = "timeout 1 sh -c 'while :; do :; done'"
    with limited(cpus=1) as box:
        result = box.exec(f"TIMEFORMAT='%P'; time (taskset -c 0-63 {spin} & {spin}; wait)")
    assert 0 < float(result.stderr) < 135


def test_cpu_time(limited):
    with limited(cpu_time="0.6s") as box:
        ok(box, "sleep 0.7")
        hit(box.exec("while :; do /bin/true; done", timeout=30), "cpu_time")
        with pytest.raises(LimitError, match="cpu_time"):
            box.exec("true")


@pytest.mark.parametrize(
    "fill",
    [
        "head -c 200M /dev/zero > big",
        "for n in $(seq 40); do head -c 5M /dev/zero > /tmp/$n; done",
        "for n in $(seq 10); do exec {fd}>~/gone; rm ~/gone; head -c 20M /dev/zero >&$fd; done; sleep 10",
        "mkdir -m 300 dark; for n in $(seq 40); do head -c 5M /dev/zero > dark/$n; done",
    ],
    ids=["one file", "many", "deleted but open", "in an unreadable folder"],
)
def test_disk(fill):
    with Sandbox(Policy(limits={"disk": "50MiB"})) as box:
        ok(box, "head -c 30M /dev/zero > fits; sleep 0.2; rm fits")
        hit(box.exec(fill), "disk")
        ok(box, "chmod -R u+r .; rm -rf ./* /tmp/[0-9]*")


def test_a_write_past_the_disk_limit_keeps_the_old_content():
    with Sandbox(Policy(limits={"disk": "8MiB"})) as box:
        box.files.write("a", "old")
        with pytest.raises(FileError, match="too large"):
            box.files.write("a", bytes(20 << 20))
        assert ok(box, "ls -A; cat a") == "a\nold"


def test_no_command_is_ended_for_what_the_owner_writes():
    with Sandbox(Policy(limits={"disk": "8MiB"})) as box:
        bystander = box.spawn("sleep 100")
        for _ in range(5):
            with pytest.raises(FileError, match="too large"):
                box.files.write("refused", bytes(9 << 20))
            ok(box, "true")
        for name in "ab":
            box.files.write(name, bytes(5 << 20))
        ok(box, "sleep 0.2")
        assert bystander.exit_code is None
        hit(box.exec("head -c 5M /dev/zero > c"), "disk")


def test_output():
    with Sandbox(Policy(limits={"output": "20MiB", "command": {"output": "1MiB"}})) as box:
        assert len(ok(box, "head -c 1M /dev/zero")) == 1 << 20
        hit(result := box.exec("yes"), "output")
        assert len(result.stdout) == 1 << 20
        hit(box.exec("yes", limits={"output": "1GiB"}), "output")
        assert not box.is_open


def test_a_time_limit_ends_every_descendant_and_the_sandbox_goes_on(box):
    stray = "sh -c 'trap \"\" TERM HUP; sleep 100; :' stray-of-timeout"
    result = box.exec(
        f"echo early; {stray} & (setsid env -i {stray} &); nohup {stray} >&- 2>&- & wait", timeout=0.5
    )
    hit(result, "timeout")
    assert (result.timed_out, result.stdout) == (True, "early\n")
    assert soon(lambda: not is_running("stray-of-timeout"), 2)
    assert not box.exec("true", timeout=5).timed_out


def test_the_sandboxs_time_limit_keeps_its_work(project):
    with Sandbox(workspace=project, timeout=1) as box:
        hit(box.exec("echo two > app.txt; sleep 100"), "timeout")
        with pytest.raises(LimitError, match="--timeout"):
            box.exec("true")
        box.apply()
    assert (project / "app.txt").read_text() == "two\n"


@pytest.mark.parametrize(
    ("limits", "within", "beyond"),
    [
        ({"memory": "100MiB"}, hold(30, 0.2), hold(200, 10)),
        ({"processes": 5}, "sleep 0.2 & wait", "for n in $(seq 9); do sleep 10 & done; wait"),
        ({"cpu_time": "0.2s"}, "sleep 0.4", "while :; do :; done"),
        ({"disk": "10MiB"}, "head -c 5M /dev/zero > a; sleep 0.2", "head -c 30M /dev/zero > a; sleep 10"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_one_commands_own_limits(box, limits, within, beyond):
    ok(box, within, limits=limits)
    hit(box.exec(beyond, limits=limits, timeout=20), next(iter(limits)))


def test_the_browser_is_counted_in(limited):
    page = "<script>a = []; for (let n = 0; n < {}; n++) a.push(new Uint8Array(1e7).fill(1)); for (t = Date.now(); Date.now() < t + {};);</script>"
    with limited(memory="600MiB") as box:
        box.files.write("small.html", page.format(1, 0) + "small")
        box.files.write("big.html", page.format(150, 3000))
        box.spawn("python3 -m http.server 8000")
        box.wait_for_port(8000)
        with pytest.raises(BrowserError, match="memory limit"):
            box.browser.open("http://localhost:8000/big.html").observe()
        assert "small" in box.browser.open("http://localhost:8000/small.html").observe().text
