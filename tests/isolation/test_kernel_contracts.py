"""Where the kernel's documented behaviour is easy to get wrong."""

import errno
import os
import signal

import pytest
from support.shell import write

from fumehood.isolation.backend import Resources
from fumehood.isolation.process import cgroups


def refusing(monkeypatch, *refused):
    """Stands for a kernel that refuses these files or values. Gives what it took."""
    taken = {}

    def take(path, text):
        if (name := os.path.basename(path)) in refused or any(word in refused for word in text.split()):
            raise OSError(errno.EINVAL, "refused")
        taken[name] = text

    monkeypatch.setattr(cgroups, "write", take)
    return taken


def test_without_swap_accounting_v1_still_keeps_out_of_swap_and_kills(tmp_path, monkeypatch):
    taken = refusing(monkeypatch, "memory.memsw.limit_in_bytes")
    made = cgroups.Cgroups(
        cgroups.Parents(1, {"memory": str(tmp_path)}), Resources(1 << 28, 64, None, 1 << 30)
    )
    assert list(made.folders) == ["memory"]
    assert (taken["memory.swappiness"], taken["memory.oom_control"]) == ("0", "0")


@pytest.mark.parametrize(
    ("refused", "enabled"), [("", {"cpu", "memory", "pids"}), ("+cpu", {"memory", "pids"})]
)
def test_one_refused_controller_does_not_cost_the_others(tmp_path, monkeypatch, refused, enabled):
    write(tmp_path, {"cgroup.controllers": "cpu memory pids", "cgroup.procs": "7"})
    refusing(monkeypatch, refused)
    assert set(cgroups._claim(str(tmp_path), {7}, delegated=True)) == enabled


def test_a_call_by_another_abi_ends_the_whole_program(box):
    """Only x86-64 has such calls within one program: getpid is 39, and x32 sets bit 30."""
    code = "import ctypes, sys, threading as t; (it := t.Thread(target=ctypes.CDLL(None).syscall, args=[int(sys.argv[1])])).start(); it.join()"
    ends = [box.exec(["python3", "-c", code, str(call)], timeout=60).exit_code for call in (39, 39 | 1 << 30)]
    assert ends == [0, 128 + signal.SIGSYS if os.uname().machine == "x86_64" else 0]
