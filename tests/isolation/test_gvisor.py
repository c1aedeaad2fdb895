"""What the gVisor tier must do beyond the backend suite."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.shell import ok, soon

from fumehood import Policy, Sandbox

pytestmark = pytest.mark.big
_OWNER = "import fumehood, sys; box = fumehood.Sandbox(isolation='gvisor'); print(box.id, flush=True); sys.stdin.read()"


def test_it_is_another_kernel_with_the_same_limits_and_record():
    policy = Policy(limits={"memory": "256MiB", "processes": 32})
    with Sandbox(policy, isolation="gvisor") as box:
        assert ok(box, "grep -c '^none / 9p' /proc/mounts; id -un; ls -l / 2>&1 >/dev/null") == "1\nagent\n"
        assert ok(box, "kill -9 1; kill -STOP 1; echo on") == "on\n"
        assert box.exec("test -e /state || test -e /runsc").exit_code == 1
        hold = "python3 -c 'import time; x = b\"x\" * ({} << 20); time.sleep({})'"
        assert box.exec(hold.format(64, 0)).exit_code == 0
        assert box.exec(hold.format(320, 100)).limit == "memory"
        assert box.exec("for n in $(seq 40); do sleep 100 & done; wait").limit == "processes"
        assert box.exec("echo > /dev/tcp/b.test/99").exit_code == 1
        assert soon(lambda: [each.action for each in box.refusals()] == ["a connection to b.test:99"])


def test_runsc_is_in_the_sandboxs_cgroups_and_dies_with_its_owner(state):
    with subprocess.Popen(
        [sys.executable, "-c", _OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        run = owner.stdout.readline().decode().strip()
        launcher = (state / "live" / run / "handles").read_text().split()[0]
        family = {pid: read(pid, "cmdline") for pid in descendants(launcher)}
        assert {"runsc-sandbox", "runsc-gofer"} <= {each.split("\0")[0] for each in family.values()}
        assert {read(pid, "cgroup") for pid in family} - {""} == {read(launcher, "cgroup")}
        assert not any("Uid:\t0\t" in read(pid, "status") for pid in family)
        owner.kill()
    assert soon(lambda: not any(read(pid, "cmdline") for pid in family))


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def descendants(pid):
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        for child in read(pid, f"task/{thread.name}/children").split():
            yield child
            yield from descendants(child)
