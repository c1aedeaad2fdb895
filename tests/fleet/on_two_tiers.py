"""A head that is also the owner's machine, a worker of the process tier, and two of gVisor's."""

import concurrent.futures
import os
import socket

import httpx2
import pytest
from support import servers
from support.cluster import HERE, OUTSIDE, Cluster, listens
from support.shell import cli, events, ok, tree, write

from fumehood import FinishedRun, Policy, QuotaError, UsageError, WorkspaceError
from fumehood.fleet import Fleet, stock, tunnel
from fumehood.record.store import Store

pytestmark = pytest.mark.timeout(400)
PLAIN, ROOMY, FAST = "10.77.0.3", "10.77.0.4", "10.77.0.5"
REVERSER = """
import socketserver
class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        data = self.rfile.read()
        self.wfile.write(data[::-1])
socketserver.ThreadingTCPServer(("127.0.0.1", 7000), Reverse).serve_forever()
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.node(HERE).wait_for("Ray runtime started")
        for worker in (
            (PLAIN, "--cpus=32", "--memory=100GiB"),
            (ROOMY, "--tier=gvisor", "--cpus=1", "--memory=100GiB"),
            (FAST, "--tier=gvisor", "--cpus=32", "--memory=8GiB", "--no-browser"),
        ):
            cluster.node(*worker).wait_for("Ray runtime started")
        yield cluster


@pytest.fixture(scope="module")
def fleet(cluster):
    with Fleet(cluster.address, lease=60) as fleet:
        yield fleet


def test_placement_follows_the_tier(cluster, fleet, project):
    with fleet.sandbox() as plain, fleet.sandbox(workspace=project, isolation="gvisor", browser=True) as box:
        assert (plain._core.node, box._core.node) == (PLAIN, ROOMY)
        assert ok(plain, "uname -r") == f"{os.uname().release}\n" != ok(box, "uname -r")
        ok(box, "echo '<h1>Inside</h1>' > index.html; python3 -m http.server 8000 &")
        box.wait_for_port(8000)
        assert "Inside" in box.browser.open("http://localhost:8000").observe().text
        with pytest.raises(UsageError, match="could not come home"):
            box.fork()
        box.apply()
    assert (project / "index.html").exists()
    with Fleet(cluster.address, wait=1) as hasty, pytest.raises(QuotaError, match="fumehood-gvisor"):
        hasty.sandbox(Policy(limits={"cpus": 2, "memory": "9GiB"}), isolation="gvisor")  # PLAIN has the room


def test_a_node_offers_no_tier_that_it_lacks(cluster):
    lacking = cluster.node("10.77.0.6", "--tier=gvisor", before=("env", "FUMEHOOD_RUNSC=/nowhere"))
    assert lacking.process.wait() == 2 and "not a program" in lacking.log.read_text()


@pytest.fixture
def shop(cluster, tmp_path):
    """A site, and a policy that allows it."""
    with servers.Network(tmp_path) as outside:
        site = outside.site("a.test", "https", address=OUTSIDE)
        network = {"resolve": {site.name: OUTSIDE}, "ca_files": [outside.ca_file], "allow": [site.place]}
        yield site, Policy(isolation="gvisor", network=network)


def test_memory_goes_from_node_to_node_and_into_a_fork(fleet, shop):
    site, policy = shop
    with fleet.sandbox(policy.widened({"limits": {"cpus": 2}})) as box:
        ok(box, f"curl -fsS {site.url}")
        box.python("x = 41")
        ok(box, "echo served > page; python3 -m http.server 8000 &")
        box.wait_for_port(8000)
        box.pause()
        box.resume()
        with box.fork() as fork:
            assert (fork.python("x += 1; x").text, box.python("x").text) == ("42", "41")
            assert not stock.snapshot_ids(fleet.shelf, "default")
        snapshot = box.snapshot(memory=True)
    with fleet.sandbox(policy, snapshot=snapshot, memory="9GiB") as moved:
        ok(moved, f"curl -fsS {site.url}")  # by this node's gateway, whose certificate is another
        assert (box._core.node, moved._core.node) == (FAST, ROOMY)
        assert (moved.python("x").text, ok(moved, "curl -s localhost:8000/page")) == ("41", "served\n")


def test_a_start_from_a_projects_snapshot_says_that_it_has_no_changes(fleet, project):
    with fleet.sandbox(workspace=project) as first, fleet.sandbox() as empty:
        snapshot, plain = first.snapshot(), empty.snapshot()
    for name in (snapshot, snapshot.id):
        with fleet.sandbox(snapshot=name) as box:
            with pytest.raises(UsageError, match=f"no changes to {project}"):
                box.apply()
            assert box.files.read_text("app.txt") == "one\n"
    with fleet.sandbox(snapshot=plain.id) as box:
        assert box.apply().files == []


def reversed_by(port, data):
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


def test_a_published_port_is_on_the_owners_loopback_until_the_sandbox_ends(fleet, monkeypatch):
    with fleet.sandbox(publish=7000) as box:
        port, sent = box.published[7000], [os.urandom(size) for size in (0, 1, 20 << 20, *[1000] * 20)]
        assert reversed_by(port, b"") == b"", "nothing listens inside yet"
        box.spawn(["python3", "-c", REVERSER])
        box.wait_for_port(7000)
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert all(threads.map(lambda data: reversed_by(port, data) == data[::-1], sent))
        assert not listens(HERE, port) and not listens(PLAIN, port)

        door = tunnel.Door
        for token, is_let_in in (("dummy-wrong.default", False), ("{}.other", False), ("{}.default", True)):
            named = token.format(box._core.connection.link.card.key)
            monkeypatch.setattr(tunnel, "Door", lambda _, *rest, named=named: door(named, *rest))
            assert (reversed_by(box.publish(7000), b"ab") == b"ba") == is_let_in
    assert not listens("127.0.0.1", port)
    assert events(box, "publish")[0]["host_port"] == port


def test_a_template_is_built_once_its_services_see_the_project_and_it_goes_with_its_tenant(
    cluster, fleet, project
):
    write(project, {"requirements.txt": "of-acme", ".venv/pyvenv.cfg": "", ".venv/bin/host": ""})
    web = {"command": "test -e app.txt && python3 -m http.server 8000", "port": 8000}
    setup = ["mkdir .venv; touch .venv/pyvenv.cfg; cp requirements.txt .venv/built"]
    for _ in range(2):
        policy = Policy(template={"setup": setup, "services": {"web": web}})
        with fleet.sandbox(policy, project, tenant="acme", publish=8000) as box:
            assert httpx2.get(f"http://127.0.0.1:{box.published[8000]}/app.txt").text == "one\n"
            assert ok(box, "ls .venv") == "built\npyvenv.cfg\n"
        assert box.changes().files == []
    assert sum(run.title.startswith("build the template") for run in Store().runs("acme")) == 1

    def copies():
        return fleet.shelf.keys("templates/built"), list(
            cluster.folder.glob("*/state/node/templates/built/*")
        )

    assert all(copies())
    assert "each node that is there" in cli("fleet", "erase", cluster.address, "acme").stderr
    assert not any(copies())


def test_a_login_is_saved_at_the_owners_and_lent_to_one_node(cluster, fleet):
    origin, session = "http://localhost:8000", "dummy-session-0123456789"
    with fleet.sandbox(browser=True) as box:
        box.files.write("index.html", f"<script>localStorage.sid = {session!r}</script>")
        box.spawn("python3 -m http.server 8000")
        box.wait_for_port(8000)
        box.browser.open(origin)
        box.browser.save_login("shop", [origin])
    assert session in (Store().home / "logins/default/shop.json").read_text()
    with fleet.sandbox(profile="shop") as box, pytest.raises(UsageError, match="shop is for port 8000"):
        box.browser.open(origin)
    assert not list(cluster.folder.glob("*/state/node/logins/*/*"))
    with pytest.raises(UsageError, match="has no saved login"):
        fleet.sandbox(profile="shop", tenant="other")


def test_recovery_keeps_the_evidence_revokes_and_replaces(fleet, project, tmp_path):
    key = {
        "command": ["sh", "-c", "echo dummy-$(date +%s%N)"],
        "revoke": ["sh", "-c", f"cat >> {tmp_path}/revoked; echo >> {tmp_path}/revoked"],
    }
    before, box = tree(project), fleet.sandbox(Policy(secrets={"KEY": key}), project, env={"MODE": "kept"})
    ok(box, "echo backdoor > app.txt")
    done = box.recover()
    with done.box as new:
        assert ok(new, "cat app.txt; echo $MODE") == "one\nkept\n"
    assert (done.revoked, done.reissued, done.to_do) == (["KEY"], ["KEY"], [])
    assert len((tmp_path / "revoked").read_text().split()) == 1
    assert "echo backdoor" in (done.evidence / "events.jsonl").read_text()
    assert "+backdoor" in (done.evidence / "project/changes.patch").read_text()
    with pytest.raises(WorkspaceError, match="discarded"):
        FinishedRun(box.id).apply()
    assert (tree(project), events(new, "recovery")[0]["replaces"]) == (before, box.id)
    assert cli("runs", "verify", box.id).returncode == 0


def test_a_replacement_keeps_the_private_data_marks_and_the_budgets(cluster, fleet, tmp_path):
    with servers.Network(tmp_path) as net:
        crm, other = (f"http://{OUTSIDE}:{net.site(OUTSIDE, 'http', address=OUTSIDE).port}" for _ in range(2))
        service = {"url": crm, "allow": ["GET /"], "private": True, "max_requests": 2}
        policy = Policy(services={"crm": service}, network={"allow": [other[7:]], "internal": [OUTSIDE]})
        status = "curl -so /dev/null -w '%{http_code}' "
        box = fleet.sandbox(policy)
        assert [ok(box, status + each) for each in (other, crm)] == ["200", "200"]
        with box.recover().box as new:
            assert [ok(new, status + each) for each in (other, crm, crm)] == ["403", "200", "403"]
            assert new.job.private == [crm]
