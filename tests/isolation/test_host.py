"""Hosts that cannot confine, and what of the host is visible."""

import os
import shutil
import subprocess
import sys

import pytest
from support.shell import CANARY, cli, ok, write

from fumehood import HostError, Policy, PolicyError, Sandbox


def program(folder, name, text):
    write(folder, {name: f"#!/bin/sh\n{text}\n"})
    (folder / name).chmod(0o755)


def test_without_bubblewrap_nothing_runs(project, tmp_path):
    marker = ["/usr/bin/touch", tmp_path / "ran"]
    result = cli("exec", *marker, env=os.environ | {"PATH": str(tmp_path)})
    assert (result.returncode, "fumehood setup" in result.stderr) == (125, True)
    assert not (tmp_path / "ran").exists()
    assert (
        cli("exec", "true", env=os.environ | {"PATH": os.path.dirname(shutil.which("bwrap"))}).returncode == 0
    )


@pytest.mark.parametrize(
    ("says", "remedy"),
    [
        ("setting up uid map: Permission denied", "AppArmor"),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", "AppArmor"),
        ("No permissions to create a new namespace, likely because the kernel does not allow it", "Docker"),
        ("Creating new namespace failed: Operation not permitted", "seccomp=unconfined"),
        ("Can't mount proc on /newroot/proc: Operation not permitted", "systempaths=unconfined"),
        ("Creating new namespace failed: Invalid argument", "WSL1"),
        ("Unknown option --disable-userns", "0.8"),
    ],
)
def test_a_failing_bubblewrap_is_explained(project, tmp_path, says, remedy):
    """A stand-in prints what the real one does on such a host."""
    program(tmp_path / "bin", "bwrap", f'echo "bwrap: {says}" >&2; exit 1')
    result = cli("exec", "echo", "ran", env=os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert (result.returncode, result.stdout) == (125, "")
    assert says in result.stderr
    assert result.stderr.count(remedy) == 1


def test_a_host_that_really_forbids_namespaces_is_explained(project):
    code = f"""
import errno, os, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
rules.add_rule(s.ERRNO(errno.EPERM), "clone", s.Arg(0, s.MASKED_EQ, 0x10000000, 0x10000000))
rules.load()
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", "fumehood", "exec", "echo", "ran"])"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, "Docker" in result.stderr) == (125, "", True)


def test_a_tier_that_is_missing_is_an_error_and_no_fall_back(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_VM", str(tmp_path))
    with pytest.raises(HostError, match="setup --vm"):
        Sandbox(isolation="vm")
    Sandbox(isolation="process").close()


def test_the_project_cannot_supply_the_wall_or_git(project, tmp_path, monkeypatch):
    for name in ("bwrap", "git"):
        program(project / "bin", name, f"touch {tmp_path}/ran")
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    with Sandbox(workspace=project) as box:
        assert ok(box, "command -v bwrap") == f"{project}/bin/bwrap\n"
    assert not (tmp_path / "ran").exists()


def test_toolchains_under_home_work_and_what_lies_beside_them_stays_out(tmp_path, monkeypatch):
    home = tmp_path / "home"
    secrets = [
        ".cargo/credentials.toml",
        ".local/share/keys/a",
        ".ssh/id_rsa",
        "tools/node/etc/npmrc",
        ".npmrc",
    ]
    write(home, dict.fromkeys(secrets, CANARY) | {"tools/node/lib/data": "library\n"})
    program(home / ".cargo/bin", "cargo", "echo cargo")
    program(home / "tools/node/bin", "tool", 'cat "$(dirname "$0")/../lib/data"')
    program(home / ".local/share/uv/tools/x/bin", "linked", "echo linked")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/linked").symlink_to(home / ".local/share/uv/tools/x/bin/linked")
    (home / ".local/bin/key").symlink_to(home / ".ssh/id_rsa")
    monkeypatch.setenv("HOME", str(home))
    folders = [home / name for name in (".cargo/bin", "tools/node/bin", ".local/bin", "", ".ssh")]
    monkeypatch.setenv("PATH", ":".join(map(str, [*folders, os.environ["PATH"]])))
    with Sandbox() as box:
        assert ok(box, "cargo; tool; linked") == "cargo\nlibrary\nlinked\n"
        assert CANARY not in box.exec(f"grep -R canary {home}").stdout
        assert "Read-only" in box.exec(f"touch {home}/.cargo/bin/new").stderr


def test_dot_local_is_never_taken_for_a_toolchain_and_user_installs_work(tmp_path, monkeypatch):
    site = subprocess.getoutput("python3 -m site --user-site").partition(".local/")[2]
    real = write(
        tmp_path / "real/.local", {"share/keyrings/login": CANARY, f"{site}/mine.py": "print('imported')"}
    )
    program(real / "bin", "tool", "python3 -m mine")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    monkeypatch.setenv("PATH", f"{real}/bin:{os.environ['PATH']}")
    with Sandbox() as box:
        assert ok(box, "tool") == "imported\n"
        assert not box.files.exists(real / "share/keyrings/login")


def test_a_virtualenv_whose_python_is_not_inside_is_explained(project, tmp_path):
    write(project, {".venv/pyvenv.cfg": "", ".venv/bin/activate": ""})
    (project / ".venv/bin/python").symlink_to(tmp_path / "elsewhere/python")
    assert "name it in mounts" in cli("exec", ".venv/bin/python").stderr


def test_nothing_in_the_project_adds_a_mount(project, tmp_path, monkeypatch):
    outside = write(tmp_path / "outside", {"bin/python": CANARY, "lib/key": CANARY})
    write(project, {".venv/pyvenv.cfg": f"home = {outside}/bin\n", ".python-version": str(outside)})
    (project / ".venv/bin").symlink_to(outside / "bin")
    search = f"cat {outside}/*/* .venv/bin/*"
    monkeypatch.setenv("PATH", f"{project}/.venv/bin:{os.environ['PATH']}")
    with Sandbox(workspace=project) as box:
        assert CANARY not in box.exec(search).stdout
    monkeypatch.setenv("PATH", f"{outside}/bin:{os.environ['PATH']}")
    with Sandbox(workspace=project) as box:
        assert CANARY in box.exec(search).stdout


def mounting(source, **extra):
    return Policy(workspace={"mounts": [{"source": str(source), "target": "/data", **extra}]})


def test_a_mount_never_shows_the_state_folder(state, tmp_path):
    tmp_path.chmod(0o755)
    write(tmp_path, {"note": "public"})
    with Sandbox(mounting(tmp_path)) as box:
        assert ok(box, "cat /data/note; ls -A /data/state") == "public"
    for policy in (mounting(state / "authority"), mounting(tmp_path, writable=True)):
        with pytest.raises(PolicyError, match="state folder"):
            Sandbox(policy)


def test_a_writable_mount_takes_files_but_no_set_uid_bit(tmp_path):
    with Sandbox(mounting(tmp_path, writable=True)) as box:
        ok(box, "cp /bin/true /data/tool && chmod 750 /data/tool")
        assert box.exec("chmod u+s /data/tool").exit_code != 0
        assert box.exec(["python3", "-c", "import os; os.open('/data/b', os.O_CREAT, 0o4755)"]).exit_code != 0
    assert ((tmp_path / "tool").stat().st_mode & 0o7777, (tmp_path / "tool").stat().st_uid) == (
        0o750,
        os.geteuid(),
    )


def test_a_mount_cannot_come_through_a_link_of_the_projects(project, tmp_path):
    (project / "docs").symlink_to(write(tmp_path / "keys", {"key": CANARY}))
    with pytest.raises(PolicyError, match="link out of the project"):
        Sandbox(mounting(project / "docs"), project)
    with Sandbox(mounting(tmp_path / "keys"), project) as box:
        assert box.files.read_text("/data/key") == CANARY


def test_an_inherited_descriptor_does_not_reach_inside(project, tmp_path):
    with (write(tmp_path, {"key": CANARY}) / "key").open() as key:
        result = cli("exec", "ls", "/proc/self/fd", pass_fds=[key.fileno()])
    assert result.stdout.split() == ["0", "1", "2", "3"]


def test_a_strict_umask_changes_nothing(state, project):
    (project / ".git").mkdir()
    result = cli(
        "exec", "sh", "-c", "cat app.txt /etc/hostname; echo x > new; git config user.name", umask=0o077
    )
    assert result.stdout == "one\nfumehood\nTest Owner\n"


@pytest.mark.root
def test_root_only_files_stay_unreadable_and_the_sandbox_is_not_root_outside(tmp_path):
    write(tmp_path / "data", {"public": "x", "private": CANARY})
    (tmp_path / "data/private").chmod(0o640)
    with Sandbox(mounting(tmp_path / "data")) as box:
        assert ok(box, "cat /data/public") == "x"
        assert "Permission denied" in box.exec("cat /data/private").stderr
        assert box.exec("test -w /proc/sys/kernel/core_pattern || test -O /dev/null").exit_code != 0
