"""The process tier as most users have it: cgroup v2, an ordinary user, and a delegated subtree.

A guest supplies that kernel. Its first command is replaced, so that the test can be root in it.
"""

import json
import sysconfig
from pathlib import Path

import pytest
from support.shell import soon

import fumehood
from fumehood import Policy, Sandbox
from fumehood.isolation.process.summon import PYTHON
from fumehood.isolation.vm import kit, plan
from fumehood.isolation.vm.machine import VmMachine

_HERE = f"{plan.DIRECT}{plan.VIEW}/workspace"
_AS_ROOT = f"""
cd /sys/fs/cgroup
echo +cpu > cgroup.subtree_control
mkdir delegated
chown 1000:1000 delegated delegated/cgroup.procs delegated/cgroup.subtree_control delegated/cgroup.threads
mount -t tmpfs tmp /tmp
cd /tmp
echo $$ > /sys/fs/cgroup/delegated/cgroup.procs
exec setpriv --reuid 1000 --regid 1000 --clear-groups env -i PATH=/usr/bin:/usr/sbin HOME=/tmp/home \\
    PYTHONPATH={plan.VIEW}/source:{plan.VIEW}/libraries {PYTHON} -S {_HERE}/user.py
"""
_AS_USER = """
import json, os, pathlib
from fumehood import Policy, Sandbox
from fumehood.record.store import Store

top, seen = pathlib.Path("/sys/fs/cgroup/delegated"), {"user": os.getuid()}
with Sandbox(Policy(limits={"memory": "96MiB", "processes": 16, "cpus": 0.9})) as box:
    store = Store()
    start = next(store.events(store.find(box.id), "run.start"))
    seen |= {"mechanism": start["mechanism"], "enforcement": start["enforcement"]}
    (own,) = top.glob("fumehood-*")
    seen["cpu.max"] = (own / "cpu.max").read_text().strip()
    for name, command in {
        "fits": "dd if=/dev/zero of=/dev/null bs=16M count=1",
        "too big": "dd if=/dev/zero of=/dev/null bs=200M count=1",
        "too many": "for n in $(seq 30); do sleep 600 & done; wait",
        "goes on": "true",
    }.items():
        result = box.exec(command)
        seen[name] = result.limit or result.exit_code
seen["left"] = [path.name for path in top.iterdir() if path.is_dir()]
print(json.dumps(seen))
"""


@pytest.mark.big
@pytest.mark.timeout(1500)
def test_limits_are_enforced_for_an_ordinary_user(tmp_path, monkeypatch):
    steward = VmMachine._first_command
    job = (
        f"cd {_HERE}; until [ -e go ]; do sleep 1; done; unshare --mount sh -e root.sh >out 2>&1; touch done"
    )
    wrapper = ["/bin/sh", "-c", f'export PATH=/usr/bin:/usr/sbin; ({job}) & exec "$@"', "sh"]
    monkeypatch.setattr(VmMachine, "_first_command", lambda self: wrapper + steward(self))
    monkeypatch.setattr(kit, "booted", lambda *_: tmp_path / "booted")
    sources = {
        "/source/fumehood": Path(fumehood.__file__).parent,
        "/libraries": sysconfig.get_path("purelib"),
    }
    mounts = [{"source": str(source), "target": target} for target, source in sources.items()]
    with Sandbox(Policy(workspace={"mounts": mounts}), isolation="vm") as box:
        for name, text in {"root.sh": _AS_ROOT, "user.py": _AS_USER, "go": ""}.items():
            box.files.write(name, text)
        workspace = box._core._session.workspace.copy
        assert soon((workspace / "done").exists, 1400)
        output = (workspace / "out").read_text()
    assert output.startswith("{"), output
    seen = json.loads(output)
    assert [seen["enforcement"][limit] for limit in ("memory", "processes", "cpus")] == ["enforced"] * 3
    del seen["enforcement"]
    assert seen == {
        "user": 1000,
        "mechanism": "cgroup v2",
        "cpu.max": "90000 100000",
        "fits": 0,
        "too big": "memory",
        "too many": "processes",
        "goes on": 0,
        "left": ["fumehood.owner"],
    }
