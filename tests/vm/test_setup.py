"""What the VM tier says when the host lacks something."""

import os
import shutil

import pytest
from support.shell import cli

from fumehood import FumehoodError, HostError, Policy, Sandbox
from fumehood.isolation.vm import kit, qemu


@pytest.mark.big
def test_without_a_guest_nothing_runs(tmp_path, monkeypatch):
    assert kit.find()
    monkeypatch.setenv("FUMEHOOD_VM", str(tmp_path))
    with pytest.raises(HostError, match="setup --vm"):
        Sandbox(isolation="vm")


def test_emulation_must_be_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr(qemu, "KVM", str(tmp_path / "no-kvm"))
    with pytest.raises(HostError, match=r"no KVM.*--emulate"):
        qemu.uses_kvm(tmp_path)
    (tmp_path / "emulate").touch()
    assert qemu.uses_kvm(tmp_path) is False


@pytest.mark.big
def test_a_bad_package_leaves_the_prepared_guest(tmp_path, monkeypatch):
    shutil.copytree(kit.find(), tmp_path / "guest", ignore=shutil.ignore_patterns("booted", "kernel"))
    monkeypatch.setenv("FUMEHOOD_VM", str(tmp_path))
    (package := tmp_path / "kernel.deb").write_text("not one")
    with pytest.raises(HostError, match="not a Debian package"):
        kit.prepare([str(package)], emulate=False)
    assert (kit.accepts_emulation(kit.find()), sorted(os.listdir(tmp_path))) == (
        True,
        ["guest", "kernel.deb"],
    )


def test_another_folder_named_guest_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_VM", str(tmp_path))
    (tmp_path / "guest").mkdir()
    (tmp_path / "guest/notes").touch()
    with pytest.raises(HostError, match="holds something else"):
        kit.prepare(["none.deb"], emulate=False)
    (tmp_path / "guest/notes").rename(tmp_path / "guest/version-0")
    with pytest.raises(HostError, match="not a Debian package"):
        kit.prepare(["none.deb"], emulate=False)


def test_no_sandbox_may_write_to_the_guest(tmp_path, monkeypatch):
    (booted := tmp_path / "data/guest/booted").mkdir(parents=True)
    monkeypatch.setenv("FUMEHOOD_VM", str(data := tmp_path / "data"))

    def mounting(source, writable):
        return Policy(
            workspace={"mounts": [{"source": str(source), "target": "/data", "writable": writable}]}
        )

    direct = Policy(workspace={"mode": "direct"})
    for arguments in ([mounting(data, True)], [mounting(booted, True)], [direct, data]):
        with pytest.raises(FumehoodError, match="holds the VM tier's guest"):
            Sandbox(*arguments)
    with Sandbox(mounting(data, False)) as box:
        assert box.exec("ls /data").stdout == "guest\n"


def test_modules_follow_those_that_they_need(tmp_path):
    for name, needs in {"a": "b-c,built", "b-c": ""}.items():
        (tmp_path / f"{name}.ko").write_text(f"{name}\0depends={needs}\0")
    (tmp_path / "modules.builtin").write_text("kernel/built.ko\n")
    assert [code.partition(b"\0")[0] for code in kit.modules(tmp_path, ["a", "b_c"])] == [b"b-c", b"a"]
    with pytest.raises(HostError, match="lacks the module 9p"):
        list(kit.modules(tmp_path, ["9p"]))


def test_emulate_needs_vm():
    assert "add --vm" in cli("setup", "--emulate").stderr
