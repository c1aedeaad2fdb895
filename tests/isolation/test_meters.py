"""What is measured and swept from outside, while others use the same disk and the same parent cgroup."""

import asyncio
import os
import subprocess
import sys

import pytest
from support.shell import ok, soon

from fumehood import Policy, Sandbox
from fumehood.isolation.backend import Usage
from fumehood.isolation.process import meter
from fumehood.sandbox import watchdog

HOLD_A_CGROUP = """
import sys
from fumehood.isolation.backend import Resources
from fumehood.isolation.process import cgroups
print(*cgroups.Cgroups(cgroups.find_parents(0), Resources(1 << 30, 9, None, 1)).folders.values(), flush=True)
sys.stdin.read()
"""


def test_a_compartment_that_is_still_starting_is_not_charged_with_the_host():
    """Like a launcher before its first mount, this process has the host's /proc. A started one: test_limits.py."""
    assert meter.sample([os.getpid()], 1) == Usage()


def test_space_that_others_free_earns_a_sandbox_nothing(tmp_path, monkeypatch):
    fills = iter([1000, 400, 450, 100, 130])
    monkeypatch.setattr(meter.DiskMeter, "_filled", lambda _: next(fills))
    disk = meter.DiskMeter(str(tmp_path), [])
    assert [disk.bound() for _ in range(4)] == [0, 50, 50, 80]


@pytest.mark.parametrize(
    "fill", ["head -c 9M /dev/zero > a", "for n in a b; do head -c 5M /dev/zero > $n; done"]
)
def test_the_disk_limit_holds_when_others_free_as_much_as_is_written(monkeypatch, fill):
    monkeypatch.setattr(meter.DiskMeter, "_filled", lambda _: 0)
    monkeypatch.setattr(watchdog, "_QUICK_WALK_SECONDS", 60)  # however busy this machine is
    with Sandbox(Policy(limits={"disk": "8MiB"})) as box:
        ok(box, "head -c 5M /dev/zero > a")
        assert box.exec(fill).limit == "disk"


def test_a_sleeping_sandbox_is_not_walked_and_a_working_one_is(monkeypatch):
    walks, walk = [], meter._walk
    monkeypatch.setattr(meter, "_walk", lambda folders: walks.append(folders) or walk(folders))
    monkeypatch.setattr(meter, "_LEAST_SECONDS_BETWEEN_WALKS", 0)
    monkeypatch.setattr(meter, "_WALK_SHARE", 0)
    rising = iter(range(1 << 30))
    monkeypatch.setattr(meter.DiskMeter, "_filled", lambda _: next(rising))
    with Sandbox() as box:
        dog = box._core._session.watchdog
        box.spawn("sleep 100")
        assert soon(lambda: walks, 60)
        monkeypatch.setattr(watchdog, "_DOZING_SECONDS", 0)
        counts = []
        for _ in range(2):
            asyncio.run_coroutine_threadsafe(dog._check_disk(), box._core._loop).result()
            counts.append(len(walks))
        assert counts[0] == counts[1]


@pytest.mark.root
def test_only_a_dead_owners_cgroups_are_swept_whatever_its_pid_namespace():
    def sweep_from_another_namespace():
        apart = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c"]
        sweep = "from fumehood.isolation.process import cgroups; cgroups.find_parents(0)"
        subprocess.run([*apart, sweep], check=True)

    command = [sys.executable, "-c", HOLD_A_CGROUP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        made = owner.stdout.readline().split()
        sweep_from_another_namespace()
        assert all(map(os.path.exists, made))
    sweep_from_another_namespace()
    assert not any(map(os.path.exists, made))


def test_on_a_nearly_full_disk_the_writer_is_ended_and_its_neighbour_is_not(monkeypatch):
    with Sandbox() as neighbour, Sandbox() as writer:
        monkeypatch.setattr(watchdog, "_QUICK_WALK_SECONDS", 60)
        ok(neighbour, "head -c 3M /dev/zero > own")
        dog = neighbour._core._session.watchdog
        neighbour._core._submit(dog._review_disk(None, 60)).result()  # its own file is known
        monkeypatch.setattr(watchdog, "_FREE_BYTES", 1 << 60)
        waiting = neighbour.spawn("while sleep 0.01; do :; done")
        result = writer.exec("for n in $(seq 200); do head -c 1M /dev/zero > $n; sleep 0.1; done")
        assert "nearly full" in result.message
        neighbour._core._submit(dog._check_disk()).result()
        assert waiting.exit_code is None
