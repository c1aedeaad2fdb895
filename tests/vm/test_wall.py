"""What is the VM's own: its wall, its file system and its end. The shared suites cover the rest."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.shell import CANARY, cli, ok, sh, soon, write

from fumehood import HostError, Policy, Sandbox, SandboxError
from fumehood.isolation.vm import kit

pytestmark = [pytest.mark.big, pytest.mark.timeout(900)]

_FILES = """
import fcntl, mmap, os, socket, sqlite3
os.makedirs("d/e"); held = open("d/e/f", "w+"); os.rename("d", "moved"); held.write("x"); held.flush()
assert open("moved/e/f").read() == "x"
os.link("moved/e/f", "hard"); assert os.path.samefile("hard", "moved/e/f")
fcntl.flock(held, fcntl.LOCK_EX)
try: fcntl.flock(open("moved/e/f"), fcntl.LOCK_EX | fcntl.LOCK_NB); assert False
except BlockingIOError: pass
os.unlink("moved/e/f"); os.unlink("hard"); held.truncate(5); assert os.fstat(held.fileno()).st_size == 5
os.write(os.open("fixed", os.O_CREAT | os.O_WRONLY, 0o444), b"x"); os.utime("fixed", (1, 2))
assert (os.stat("fixed").st_mode & 0o777, os.stat("fixed").st_mtime) == (0o444, 2)
server = socket.create_server("s", family=socket.AF_UNIX); socket.socket(socket.AF_UNIX).connect("s")
os.mkfifo("p"); pipe = os.open("p", os.O_RDWR); os.write(pipe, b"x"); assert os.read(pipe, 1) == b"x"
db = sqlite3.connect("db"); db.executescript("pragma journal_mode=wal; create table t(a); insert into t values(7)")
assert sqlite3.connect("db").execute("select a from t").fetchone() == (7,)
open(b"\\xff", "w").close(); assert b"\\xff" in os.listdir(b".")
"""
_MAPPER = """
import mmap, time
file = open("mapped", "w+b"); file.truncate(4); view = mmap.mmap(file.fileno(), 4); print(flush=True)
input(); view[:] = b"kept"; print(flush=True); time.sleep(600)
"""
_NOBODY = 65534
_FORKER = """
import fumehood
identity = "cat /proc/sys/kernel/random/boot_id"
with fumehood.Sandbox(isolation="vm") as box:
    box.exec("exec 3<>gone; echo kept >&3; exec 4<gone; rm gone; (until [ -e go ]; do sleep 1; done; cat <&4 >out) &")
    box.pause()
    box.resume()
    with box.fork() as fork:
        print(fork.exec("touch go; until [ -s out ]; do sleep 1; done; cat out", timeout=300).stdout)
        print(fork.exec(identity).stdout != box.exec(identity).stdout, box.exec("test -e out").exit_code == 1)
"""
_OWNER = """
import sys, fumehood
box = fumehood.Sandbox(workspace=".", isolation="vm")
box.spawn("exec 3>open.txt; echo unfinished >&3; echo ready; sleep 600").stdout.readline()
print(box.id, *box._core._session.machine._pids(), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vm")
    write(folder, {"project/app.txt": "one\n", "docs/page": "one\n", "beside": CANARY})
    mounts = [{"source": str(folder / "docs"), "target": "/reference"}]
    with Sandbox(Policy(workspace={"mounts": mounts}), folder / "project", isolation="vm") as sandbox:
        yield sandbox


def host_processes(box):
    """The file server and QEMU, as folders of /proc."""
    launchers = box._core._session.machine._pids()
    return [Path("/proc", Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()) for pid in launchers]


def test_the_guest_has_a_kernel_of_its_own(box):
    boot_id = "/proc/sys/kernel/random/boot_id"
    inside, *devices = ok(box, f"cat {boot_id} /proc/iomem").splitlines()
    assert inside != Path(boot_id).read_text().strip()
    assert len([line for line in devices if line.startswith("  ") and "LNRO0005" in line]) == 1


def test_qemu_and_the_file_server_are_confined(box):
    server, qemu = host_processes(box)
    assert "qemu" in (qemu / "comm").read_text()
    for process in (server, qemu):
        status = dict(line.split(":\t") for line in (process / "status").read_text().splitlines())
        assert (status["Seccomp"], int(status["CapEff"], 16), status["NoNewPrivs"]) == ("2", 0, "1")
        assert status["Uid"].split()[0] != "0"
        assert all(
            os.readlink(process / f"ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
            for kind in ("net", "pid")
        )
        assert not os.path.exists(process / "root/proc/self")
    project = ok(box, "pwd").strip()
    assert Path(f"{server}/root/view{project}/app.txt").read_text() == "one\n"
    assert not os.path.exists(f"{server}/root/view{project}/../beside")
    assert os.statvfs(server / "root/view/reference").f_flag & os.ST_RDONLY
    assert not os.path.exists(qemu / "root/view")


def test_files_behave_as_on_a_disk(box):
    ok(box, ["python3", "-S", "-c", _FILES], cwd="/tmp", timeout=600)


def test_a_command_is_held_to_its_own_disk_limit(box):
    write = "exec 3>/tmp/written; printf '%{}s' x >&3; sleep {}"
    assert box.exec(write.format(1000, 1), limits={"disk": "50KiB"}).exit_code == 0
    assert box.exec(write.format(100_000, 600), limits={"disk": "50KiB"}).limit == "disk"


def test_the_start_is_not_counted_as_cpu_time():
    with Sandbox(Policy(limits={"cpu_time": "1.5s"}), isolation="vm") as box:
        assert box._core._session.machine.usage().cpu_seconds < 0.5
        assert box.exec("while :; do :; done", timeout=300).limit == "cpu_time"


def test_a_mounted_folder_follows_the_host(box):
    docs = Path(ok(box, "pwd").strip()).parent / "docs"
    assert box.files.read_text("/reference/page") == "one\n"
    write(docs, {"page": "two and more\n"})
    assert box.files.read_text("/reference/page") == "two and more\n"


def test_after_sigkill_the_vm_is_gone_and_its_work_can_be_applied(project):
    with subprocess.Popen(
        [sys.executable, "-c", _OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        run, *pids = owner.stdout.readline().decode().split()
        assert [os.path.exists(f"/proc/{pid}") for pid in pids] == [True, True]
        owner.kill()
    assert soon(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids), 60)
    assert "+unfinished" in cli("diff", run).stdout
    assert (cli("apply", run).returncode, (project / "open.txt").read_text()) == (0, "unfinished\n")


def test_a_pause_writes_out_mapped_files(project):
    with Sandbox(workspace=project, isolation="vm") as box:
        mapper = box.spawn(["python3", "-S", "-c", _MAPPER])
        mapper.stdout.readline()
        mapper.write("\n")
        mapper.stdout.readline()
        box.pause()
    assert (cli("apply", box.id).returncode, (project / "mapped").read_text()) == (0, "kept")


def test_a_damaged_booted_guest_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "booted", lambda *_: tmp_path / "booted/one")
    Sandbox(isolation="vm").close()
    assert (tmp_path / "booted").stat().st_mode & 0o777 == 0o700
    os.truncate(tmp_path / "booted/one/memory", 1 << 20)
    with pytest.raises(HostError, match="could not start"):
        Sandbox(isolation="vm")
    with Sandbox(isolation="vm") as box:
        assert ok(box, "echo again") == "again\n"


def test_the_compartments_share_no_file_or_process(box):
    box.spawn("python3 -m http.server 8000")
    box.wait_for_port(8000)
    assert "app.txt" in box.browser.open("http://localhost:8000").observe().text
    core, look = box._core, "cat /proc/[0-9]*/comm; ls /tmp/mine /workspace/app.txt"

    async def in_browser():
        spawned = await core._session.guests[1].spawn(
            ["sh", "-c", f"touch /tmp/theirs; {look}"], lambda _: None
        )
        seen = b""
        while data := await spawned.stdio.read():
            seen += data
        return seen.decode()

    box.files.write("/tmp/mine", "")
    browser, code = core._submit(in_browser()).result(), box.exec(f"{look} /tmp/theirs").stdout
    words = ("chrom", "mine", "app.txt", "theirs")
    assert [word in browser for word in words] == [True, False, False, False]
    assert [word in code for word in words] == [False, True, True, False]


def test_limits_end_the_command_and_a_dead_qemu_ends_the_sandbox():
    with Sandbox(Policy(limits={"memory": "128MiB", "processes": 16}), isolation="vm") as box:
        assert box.exec("dd if=/dev/zero of=/dev/null bs=32M count=1").exit_code == 0
        assert box.exec("dd if=/dev/zero of=/dev/null bs=1G count=1").limit == "memory"
        assert box.exec("for n in $(seq 30); do sleep 600 & done; wait").limit == "processes"
        os.kill(int(host_processes(box)[1].name), 9)
        with pytest.raises(SandboxError, match="the VM has ended"):
            box.exec("sleep 600")


@pytest.mark.root
def test_an_ordinary_user_can_run_pause_and_fork():
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, _NOBODY, _NOBODY)
        environment = {"HOME": home, "PATH": os.environ["PATH"], "FUMEHOOD_VM": os.environ["FUMEHOOD_VM"]}
        user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": [], "env": environment, "cwd": home}
        result = subprocess.run(
            [sys.executable, "-c", _FORKER], capture_output=True, text=True, check=False, **user
        )
    assert result.stdout.split() == ["kept", "True", "True"], result.stderr


def test_a_layer_keeps_its_writes_and_direct_mode_hides_credentials(project, monkeypatch, tmp_path):
    (write(tmp_path, {"tools/bin/tool": "#!/bin/sh\necho mine"}) / "tools/bin/tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/tools/bin:{os.environ['PATH']}")  # below /tmp, as a rule
    files = {f"node_modules/p/{number}.js": "one" for number in range(3000)}
    write(project, files | {".gitignore": "node_modules\n", "package.json": "{}"})
    sh("git init -q", project)
    with Sandbox(workspace=project, isolation="vm") as box:
        assert any(each.kind == "layer" for each in box._core._session.machine.volumes)
        assert ok(box, "printf two > node_modules/p/1.js; cat node_modules/p/[12].js") == "twoone"
        assert ok(box, "tool") == "mine\n"
    assert (project / "node_modules/p/1.js").read_text() == "one"
    write(project, {".env": CANARY})
    with Sandbox(Policy(workspace={"mode": "direct"}), project, isolation="vm") as box:
        assert ok(box, "echo two > app.txt; cat .env app.txt") == "two\n"
        assert (project / "app.txt").read_text() == "two\n"


def test_a_template_with_a_system_of_its_own(tmp_path, state):
    sh(f"tar -chf {tmp_path}/base.tar /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*')")
    template = {"base": str(tmp_path / "base.tar"), "root_setup": ["echo made > /etc/made"]}
    with Sandbox(Policy(template=template), isolation="vm") as box:
        assert ok(box, "read word < /etc/made; echo $word; test ! -e /usr/bin/env") == "made\n"
