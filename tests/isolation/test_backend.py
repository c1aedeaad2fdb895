"""The suite that every backend passes. support/tiers.py says which run when."""

import os
import random
import signal
import socket
import urllib.request

import pytest
from support.shell import ok, soon

from fumehood import FileError, Sandbox


@pytest.fixture
def box(tier, net, project):
    policy = net.policy(write=[net.a.place], tunnel=[net.b.place], host_ports=[net.plain_a.port])
    with Sandbox(policy, project, **tier.options) as sandbox:
        yield sandbox


def reconnect(box):
    core = box._core
    core._submit(core._session.guest.reconnect()).result()


@pytest.mark.short
def test_commands(box):
    result = box.exec("cat; echo $A >&2; pwd; exit 3", stdin=b"\xff\0", env={"A": "é"}, cwd="/tmp")
    assert (result.exit_code, result.stdout_bytes, result.stderr) == (3, b"\xff\0/tmp\n", "é\n")


def test_large_streams_both_ways_at_once(box):
    data = random.Random(2).randbytes(20 << 20)
    result = box.exec("tee /dev/stderr", stdin=data)
    assert result.stdout_bytes == data == result.stderr_bytes


def test_a_terminal(box):
    shell = box.spawn(["bash", "--norc"], pty=(30, 100), timeout=20)
    shell.resize(40, 120)
    shell.write("stty size; echo go$((1 + 1)); sleep 100\n")
    seen = b""
    while b"go2" not in seen:
        seen += shell.stdout.read()
    assert soon(lambda: box.exec("grep -qx sleep /proc/*/comm").exit_code == 0)
    shell.write("\x03")
    assert soon(lambda: box.exec("grep -qx sleep /proc/*/comm").exit_code != 0)
    shell.write("exit 7\n")
    assert (shell.wait().exit_code, b"40 120" in seen) == (7, True)


def test_signals(box):
    process = box.spawn("trap 'exit 5' TERM; echo ready; while :; do sleep 0.01; done")
    process.stdout.readline()
    process.signal(signal.SIGTERM)
    assert process.wait().exit_code == 5
    assert box.exec("kill -SEGV $$").exit_code == 139


def test_kill_ends_one_command_with_all_that_it_started(box):
    def has_stray():
        return "stray" in box.exec("cat /proc/[0-9]*/cmdline").stdout

    bystander = box.spawn("sleep 100")
    process = box.spawn("setsid env -i sh -c 'sleep 100; :' str''ay & sleep 100")
    assert soon(has_stray, 60)
    assert process.kill().exit_code == 137
    assert (soon(lambda: not has_stray(), 60), bystander.exit_code) == (True, None)


def test_a_commands_own_disk_limit(box):
    write = 'python3 -c \'import time; open("f", "wb").write(bytes({} << 20)); time.sleep({})\''
    assert box.exec(write.format(1, 0.3), limits={"disk": "8MiB"}).exit_code == 0
    assert box.exec(write.format(16, 60), limits={"disk": "8MiB"}).limit == "disk"


def test_files(box):
    data = random.Random(3).randbytes(100 << 20)
    box.files.write("deep/er/blob", data)
    assert box.files.read("deep/er/blob") == data
    assert [(each.name, each.kind) for each in box.files.list("deep")] == [("er", "folder")]
    box.files.remove("deep")
    with pytest.raises(FileError):
        box.files.stat("deep")


@pytest.mark.short
def test_changes(box):
    ok(box, "echo two > app.txt; mkdir d; printf '\\0' > d/b; ln -s ../app.txt d/l; ln -s /etc e")
    live = box.changes()
    box.close()
    assert live == box.changes()
    assert [each.path for each in live.files] == ["app.txt", "d/b", "d/l"]


@pytest.mark.parametrize("way", ["", "--noproxy '*'"])
def test_egress(box, net, way):
    box.files.write("blob", os.urandom(8 << 20))
    box.files.write("company.pem", net.authority.cert_pem.bytes())
    assert (
        ok(box, f"curl -s {way} --data-binary @blob {net.a.url}").split()[-1]
        == ok(box, "sha256sum blob")[:64]
    )
    assert ok(box, f"curl -s {way} --cacert company.pem {net.b.url}").startswith("b.test")
    assert ok(box, f"curl -s localhost:{net.plain_a.port}").startswith("a.test")
    assert "refused" in ok(box, f"curl -s {way} https://c.test")


def test_a_server_is_reached_by_commands_the_browser_and_the_host_once_published(box):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ok(box, f"python3 -m http.server {port} &")
    box.wait_for_port(port)
    assert ok(box, f"curl -s localhost:{port}/app.txt") == "one\n"
    assert "app.txt" in box.browser.open(f"http://localhost:{port}").observe().text
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert box.publish(port, port) == port
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/app.txt") as reply:
        assert reply.read() == b"one\n"
    box.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_the_control_stream_can_be_replaced_with_nothing_lost(box, net):
    box.python("x = 41")
    counter = box.spawn("seq 2000000")
    for _ in range(5):
        reconnect(box)
    assert counter.wait().stdout.split() == [str(number) for number in range(1, 2000001)]
    assert box.python("x + 1").text == "42"
    assert ok(box, f"curl -s --noproxy '*' {net.a.url}").startswith("a.test")
