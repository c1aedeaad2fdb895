"""A head, two workers and SeaweedFS, each in its own network namespace. The last test destroys the workers."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from support import servers
from support.cluster import HERE, OUTSIDE, Cluster, listens, read, until
from support.shell import write

import fumehood
from fumehood import Policy, QuotaError, Sandbox, SandboxError, UsageError
from fumehood.agents import plan
from fumehood.agents.outcome import RunResult, Step
from fumehood.browser import logins
from fumehood.browser.site_data import Cookie, SiteData
from fumehood.dashboard.owners import Owners
from fumehood.fleet import Fleet, NodeLostError, erasure, records, stock, suites
from fumehood.fleet.archive import Archive
from fumehood.fleet.fence import RAY_PORTS, Fence, port_range
from fumehood.fleet.link import Link
from fumehood.fleet.rescue import fetch
from fumehood.fleet.shelf import Shelf
from fumehood.record import recorder
from fumehood.record.store import UNFETCHED, Store

pytestmark = pytest.mark.timeout(400)
HEAD, A, B = "10.77.0.2", "10.77.0.3", "10.77.0.4"
ON = {A: {"cpus": 1.5, "memory": "256MiB"}, B: {"memory": "9GiB"}}  # each fits one worker alone
SECRET = "dummy-fleet-secret-4f1c9a"
TESTS = Path(__file__).parents[1]
SHARE = {
    "sandbox/test_commands.py": """streaming_and_stdin a_closed_sandbox_says_so files a_cancelled_command_is_ended
        async_commands_overlap_and_the_blocking_sdk_works_inside_a_loop""",
    "sandbox/test_limits.py": "memory_is_shared_by_all_commands",
    "sandbox/test_python.py": "values_output_and_state",
    "workspace/test_changes.py": "a_conflict_can_be_skipped_and_applied_later",
}
FUMEHOOD = [sys.executable, "-m", "fumehood"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_s3()
        cluster.trace = cluster.folder / "connections"
        watched = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", cluster.trace]
        cluster.head = cluster.wait_if_crowded(cluster.node(HEAD, before=watched))
        until(lambda: listens(HEAD, 6379))
        cluster.workers = {
            A: cluster.wait_if_crowded(cluster.node(A, "--cpus=32", "--memory=8GiB", "--no-browser")),
            B: cluster.wait_if_crowded(cluster.node(B, "--cpus=1", "--memory=100GiB")),
        }
        for each in (cluster.head, cluster.node(HERE, "--sandboxes=0"), *cluster.workers.values()):
            each.wait_for("Ray runtime started")
        until(lambda: listens("10.77.0.100", 8333))
        yield cluster


@pytest.fixture(scope="module")
def fleet(cluster):
    with Fleet(cluster.address, lease=60) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def outside(cluster, tmp_path_factory):
    with servers.Network(tmp_path_factory.mktemp("outside")) as network:
        yield network


@pytest.fixture
def shop(outside):
    return outside.site("shop.test", "http", address=OUTSIDE)


def on(node, site=None, **sections):
    if site:
        network = {"resolve": {site.name: OUTSIDE}, "write": [site.place]}
        sections["network"] = network | sections.get("network", {})
    return Policy(limits=ON[node], **sections)


def cli(*arguments, code=0):
    done = subprocess.run([*FUMEHOOD, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def events(run, kind):
    store = Store()
    assert store.verify(store.find(run)) is None
    return list(store.events(store.find(run), kind))


def test_the_fence_closes_the_fleets_machines_and_no_other():
    fence = Fence(port_range("3128-3129"), is_local=lambda address: address == "192.0.2.9")
    fence.enclose(["10.0.0.1"])
    closed = ["10.0.0.1", "::ffff:10.0.0.1", "192.0.2.9", "0.0.0.0", "127.0.0.1", "127.0.0.2", "::1"]
    assert all(fence(address, 6379) for address in closed)
    assert not fence("10.0.0.2", 6379) and not fence("127.0.0.1", 3128) and fence("10.0.0.1", 3128)
    for bad in ("x", "0", "9-1", "70000", "10000-20000"):
        with pytest.raises(UsageError):
            port_range(bad)


def test_placement_follows_memory_cpu_and_browser_and_nodes_need_no_worker_for_each(cluster, fleet):
    with fleet.sandbox(on(A)) as first, fleet.sandbox(on(B)) as second, fleet.sandbox(browser=True) as third:
        assert [each._core.node for each in (first, second, third)] == [A, B, B]
        third.spawn("python3 -m http.server 8000")
        third.wait_for_port(8000)
        assert httpx2.get(f"http://127.0.0.1:{third.publish(8000)}/").status_code == 200
        assert second.exec("echo hello").stdout == "hello\n"
        assert [len(cluster.workers[each].named("ray::Node")) for each in (A, B)] == [1, 1]
    assert events(first.id, "fleet.node")[0]["address"] == A
    assert events(second.id, "run.end")[0]["status"] == "finished"


def test_unmet_demand_is_shown_to_the_autoscaler_and_fails_clearly(cluster, fleet):
    from ray.autoscaler.v2.sdk import get_cluster_status

    def demand():
        return "fumehood-vm" in str(
            get_cluster_status(cluster.address).resource_demands.placement_group_demand
        )

    with Fleet(cluster.address) as patient, ThreadPoolExecutor() as threads:
        waiting = threads.submit(patient.sandbox, isolation="vm")
        until(demand)
        patient.close()
        assert waiting.exception()
    until(lambda: not demand())
    with Fleet(cluster.address, wait=0.2) as hasty, pytest.raises(QuotaError, match="no node had 1TiB"):
        hasty.sandbox(memory="1TiB")


def test_a_kind_that_is_asked_for_again_is_kept_warm(fleet):
    def was_warm():
        with fleet.sandbox(on(A), env={"KIND": "warm"}) as box:
            assert box.exec("ls; touch used; echo $KIND").stdout == "warm\n"
        return events(box.id, "run.acquire")

    assert not was_warm()
    until(was_warm)


def test_a_sandboxs_bytes_do_not_cross_the_head(cluster, fleet):
    def carried(machine):
        link = json.loads(subprocess.check_output(["ip", "-j", "-s", "link", "show", machine.wire]))[0]
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]

    data, machines = os.urandom(20 << 20), (cluster.head, cluster.workers[A])
    with fleet.sandbox(on(A)) as box:
        before = list(map(carried, machines))
        box.files.write("big", data)
        assert box.files.read("big") == data
        head, worker = (carried(each) - was for each, was in zip(machines, before, strict=True))
    assert worker > 2 * len(data) and head < len(data) / 10


def test_a_project_comes_home_and_snapshots_and_templates_cross_nodes(fleet, project):
    with fleet.sandbox(on(A), project) as box:
        box.exec("echo two >> app.txt")
        box.apply()
    assert (project / "app.txt").read_text() == "one\ntwo\n"
    assert not fleet.shelf.has(records.changes_key(box.id)) and not list(Store().home.glob("runs/*/stranded"))

    with fleet.sandbox(on(A), tenant="acme") as box:
        box.exec("echo kept > note; chmod 640 note; ln -s /nowhere link")
        snapshot = box.snapshot()
    with fleet.sandbox(on(B), snapshot=snapshot) as box:
        assert box.exec("cat note; stat -c %a note; readlink link").stdout == "kept\n640\n/nowhere\n"
    with pytest.raises(UsageError, match="no snapshot"):
        fleet.sandbox(on(B), snapshot=snapshot.id, tenant="other")
    snapshot.remove()
    with pytest.raises(UsageError, match="no snapshot"):
        fleet.sandbox(on(B), snapshot=snapshot)

    Sandbox(Policy(template={"name": "tools", "setup": ["echo built > ~/tool"]})).close()
    with fleet.sandbox(on(B), template="tools") as box:
        assert box.exec("cat ~/tool").stdout == "built\n"


def test_owners_that_give_one_name_to_different_templates_each_get_their_own(fleet, monkeypatch):
    mine, put = (
        Policy(limits=ON[B], template={"name": "same", "setup": ["echo mine > ~/who"]}),
        stock.put_template,
    )
    Sandbox(mine).close()

    def overtaken(shelf, home, name):
        own = put(shelf, home, name)
        shelf.put(f"templates/names/{name}", b'{"key": "0123456789abcdef", "services": {}}')
        return own

    monkeypatch.setattr(stock, "put_template", overtaken)
    with fleet.sandbox(mine, template="same") as box:
        assert box.exec("cat ~/who").stdout == "mine\n"


def test_a_failing_store_costs_no_event_and_a_failing_copy_ends_the_sandbox(fleet, monkeypatch):
    def fail(*_):
        raise fumehood.RecordError("it is full")

    with fleet.sandbox(on(A)) as box, monkeypatch.context() as patch:
        patch.setattr(Shelf, "has", fail)
        box.exec("true")
        box.close()
    assert events(box.id, "command.end") and events(box.id, "run.end")[0]["status"] == "finished"

    with fleet.sandbox(on(A)) as box:
        monkeypatch.setattr(records, "take", fail)
        with contextlib.suppress(fumehood.FumehoodError):
            box.exec("sleep 999")
        assert not box.is_open
    until(lambda: any(each.run.ended for each in records.shelved(fleet.shelf, box.id)))


def test_a_folder_that_is_open_to_all_keeps_its_content_to_the_owner(tmp_path):
    tmp_path.chmod(0o755)
    Shelf(tmp_path).put("records/run/0", b"output")
    assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o700}


def test_a_refused_connection_is_no_proof_that_a_node_has_died(monkeypatch, tmp_path):
    tries = []

    async def refused_once(link, late):
        tries.append(late)
        if len(tries) == 1:
            raise fumehood.ServerError("refused") from ConnectionRefusedError()
        return []

    monkeypatch.setattr(Link, "_ask", refused_once)
    link = Link.__new__(Link)
    link._lease = 60
    assert asyncio.run(link._round()) == ""
    assert tries[1] > tries[0], "a second try must not renew the whole lease"


def test_a_secrets_command_runs_once_and_a_value_that_has_run_out_is_withdrawn(
    fleet, outside, project, tmp_path
):
    log, key = tmp_path / "issued", write(tmp_path, {"key": "dummy-short-lived"}) / "key"
    secrets = {
        "ONCE": {"command": ["sh", "-c", f"echo dummy-issued-key | tee -a {log}"]},
        "KEY": {"file": str(key), "ttl": "0.2s"},
    }
    shop = outside.site("a.test", "https", address=OUTSIDE)
    network = {"resolve": {shop.name: OUTSIDE}, "ca_files": [outside.ca_file]}
    with fleet.sandbox(on(A, secrets=secrets, services=service(shop), network=network), project) as box:

        def works():
            return box.exec(f"curl -fsS {shop.url}/orders").exit_code == 0

        assert works() and log.read_text() == "dummy-issued-key\n"
        key.unlink()
        until(lambda: not works())
        write(tmp_path, {"key": "dummy-back-again"})
        until(works)


def test_a_finished_record_is_in_the_store_for_any_machine(fleet, tmp_path):
    with fleet.sandbox(on(B)) as box:
        box.exec("echo recorded")
    other = Store(tmp_path)
    run = fetch(fleet.shelf, other, box.id)
    assert run.status == "finished" and other.verify(run) is None
    assert list(other.lines(run)) == list(Store().lines(Store().find(box.id)))


def service(site, **more):
    headers = {"Authorization": "Bearer {{KEY}}"}
    return {"shop": {"url": site.url, "headers": headers, "allow": ["GET /orders"], **more}}


def holds(machine, text):
    for pid in machine.named("ray::Node") + machine.named("gcs_server\0"):
        with open(f"/proc/{pid}/mem", "rb", 0) as memory:
            for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw-p", read(f"/proc/{pid}/maps")):
                with contextlib.suppress(OSError):
                    size = min(int(end, 16) - int(start, 16), 256 << 20)
                    if text.encode() in os.pread(memory.fileno(), size, int(start, 16)):
                        return True
    return False


def test_secrets_approvals_stop_and_the_dashboard_work_across_nodes(cluster, fleet, outside, tmp_path):
    shop = outside.site("a.test", "https", address=OUTSIDE)
    key, revoked = write(tmp_path, {"key": SECRET}) / "key", tmp_path / "revoked"
    secrets = {"KEY": {"file": str(key), "ttl": "1s", "revoke": ["sh", "-c", f"cat >> {revoked}"]}}
    network = {"resolve": {shop.name: OUTSIDE}, "ca_files": [outside.ca_file]}
    policy = on(
        A,
        secrets=secrets,
        services=service(shop, ask=["POST /prices"]),
        network=network,
        approvals={"wait": "5m"},
    )
    with fleet.sandbox(policy) as box, fleet.sandbox(on(B)) as other:

        def key_sent():
            assert SECRET not in box.exec(f"env; curl -fsS {shop.url}/orders").stdout
            return shop.seen[-1].headers["Authorization"]

        assert key_sent() == f"Bearer {SECRET}"
        assert holds(cluster.workers[A], SECRET)
        assert not holds(cluster.workers[B], SECRET) and not holds(cluster.head, SECRET)
        key.write_text(f"renewed-{SECRET}")
        until(lambda: "renewed" in key_sent())

        posting = box.spawn(f"curl -fsS -d 9 {shop.url}/prices")
        waiting = until(lambda: (Owners(Store().home).round().get(box.id) or {}).get("approvals"))
        assert all(each.method == "GET" for each in shop.seen)
        cli("approve", waiting[0]["id"])
        assert posting.wait().exit_code == 0 and shop.seen[-1].body == b"9"

        assert "revoked KEY" in cli("stop", box.id)
        assert SECRET in revoked.read_text()
        with pytest.raises(SandboxError, match="stopped"):
            box.exec("true")
        assert other.exec("true").exit_code == 0
    assert events(box.id, "run.end")[0]["status"] == "stopped"
    assert [each["secret"] for each in events(box.id, "revoke")] == ["KEY"] and not events(other.id, "revoke")
    (tmp_path / "elsewhere").mkdir()
    run = fetch(fleet.shelf, elsewhere := Store(tmp_path / "elsewhere"), box.id)
    assert list(elsewhere.lines(run)) == list(Store().lines(Store().find(box.id)))
    assert not files_with(SECRET, cluster.folder)


def files_with(text, *folders):
    return subprocess.run(["grep", "-rlsF", "-D", "skip", text, *folders], capture_output=True).stdout


def test_erasing_a_tenant_reaches_the_nodes_the_store_and_the_owner(cluster, fleet, project):
    def places(tenant):
        mark = f"data-of-{tenant}"
        stored = (fleet.shelf.get(key) for part in ("records", "snapshots") for key in fleet.shelf.keys(part))
        return [
            *(bool(files_with(mark, each.folder)) for each in cluster.workers.values()),
            any(mark.encode() in each for each in stored),
            bool(files_with(mark, Store().home)),
        ]

    for tenant in ("gone", "stays"):
        with fleet.sandbox(on(A), tenant=tenant) as box:
            box.exec(f"echo data-of-{tenant} > note")
            snapshot = box.snapshot()
        with fleet.sandbox(on(B), project, tenant=tenant) as box:
            box.exec(f"echo data-of-{tenant} > note")
            with pytest.raises(UsageError, match="still going"):
                fleet.erase_tenant(tenant)
            with pytest.raises(UsageError, match=f"still going on {B}"):  # as another owner would be told
                fleet._submit(fleet._erase_on(node_id(B), tenant, "")).result()
    assert places("gone") == [True] * 4
    with pytest.raises(UsageError, match=f"fleet erase {cluster.address} gone"):
        fumehood.erase_tenant("gone")
    assert fleet.erase_tenant("gone") == {"run": 2, "snapshot": 1}
    assert places("gone") == [False] * 4 and places("stays") == [True] * 4
    assert not any(fumehood.erase_tenant("gone").values())
    assert stock.snapshot_ids(fleet.shelf, "stays") == [snapshot.id]


def node_id(address):
    import ray

    return next(each["NodeID"] for each in ray.nodes() if each["NodeManagerAddress"] == address)


def test_a_node_that_was_away_erases_a_tenant_once(tmp_path, state):
    shelf, store = Shelf(tmp_path / "shelf"), Store()

    def run_and_catch_up():
        with Sandbox(tenant="acme") as box:
            records.put(shelf, store, box.id, 0)
        erasure.catch_up(shelf, store)
        return len(store.runs("acme"))

    assert run_and_catch_up() == 1
    assert erasure.on_shelf(shelf, "acme", "first") == {"run": 1, "snapshot": 0}
    assert not [*(tmp_path / "shelf").glob("records/*"), *(tmp_path / "shelf").glob("tenants/*")]
    assert run_and_catch_up() == 0
    assert run_and_catch_up() == 1


def test_a_write_that_the_store_cannot_record_is_not_sent(net, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "copiers", [Archive(Shelf(tmp_path), Store()).copy])
    with Sandbox(net.policy(write=[net.a.place])) as box:
        assert box.exec(f"curl -fsS -d 1 {net.a.url}/").exit_code == 0
        (tmp_path / "records").rename(tmp_path / "moved")
        (tmp_path / "records").touch()
        with pytest.raises(fumehood.RecordError, match="the fleet's store"):
            box.exec(f"curl -fsS -d 2 {net.a.url}/")
    assert [each.body for each in net.a.seen] == [b"1"]


def test_a_run_that_ends_while_the_store_fails_gets_there_once_it_is_back(state, tmp_path):
    shelf, store = Shelf(tmp_path / "shelf"), Store()
    archive, folder = Archive(shelf, store), tmp_path / "shelf/records"
    with Sandbox() as box:
        archive.begin(box.id)
        records.put(shelf, store, box.id, 0)
    write(store.artifacts(box.id), {UNFETCHED: "its changes"})
    folder.rename(tmp_path / "away")
    folder.touch()
    asyncio.run(archive.finish(box.id))
    asyncio.run(archive.catch_up())
    assert archive.is_behind
    folder.unlink()
    (tmp_path / "away").rename(folder)
    asyncio.run((restarted := Archive(shelf, store)).catch_up())
    assert not restarted.is_behind and shelf.has(records.changes_key(box.id))
    assert [each.is_last for each in records.shelved(shelf, box.id)] == [False, True]


def test_a_freeze_reaches_the_nodes(fleet, shop):
    with fleet.sandbox(on(A, shop)) as box:

        def writes():
            return box.exec(f"curl -fsS -d 1 {shop.url}/").exit_code == 0

        assert writes()
        cli("freeze")
        try:
            until(lambda: not writes())
        finally:
            cli("freeze", "--lift")
        until(writes)


def test_no_sandbox_reaches_ray_and_ray_wants_its_token(cluster, fleet, shop):
    places = [f"{HEAD}:6379", f"{A}:10002", f"{B}:10002"]
    assert all(listens(host, int(port)) for host, port in (each.split(":") for each in places))
    allowed = [*places, f"{OUTSIDE}:{shop.port}"]
    with fleet.sandbox(
        on(A, network={"allow": allowed, "host_ports": [10002], "internal": [HEAD, A, B, OUTSIDE]})
    ) as box:
        assert box.exec(f"curl -fsS http://{allowed[-1]}/").exit_code == 0
        for place in (*places, "localhost:10002"):
            assert box.exec(f"curl -fsS http://{place}/").exit_code
        assert "RAY_" not in box.exec("env; cat /proc/*/environ").stdout
    denied = [each["rule"] for each in events(box.id, "decision") if each["decision"] == "deny"]
    assert denied == ["own-port"] * 4

    code = (
        f"import ray; ray._raylet.GcsClient(address='{cluster.address}').internal_kv_get(b'x'); print('in')"
    )
    for token, gets_in in ((os.environ["RAY_AUTH_TOKEN"], True), ("dummy-wrong", False)):
        env = os.environ | {"RAY_AUTH_TOKEN": token, "RAY_py_gcs_connect_timeout_s": "5"}
        done = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False
        )
        assert (done.stdout == "in\n") == gets_in, done.stderr
        assert gets_in or "authentica" in done.stderr.lower()


def test_a_node_imports_nothing_from_its_owners_folder_and_wants_rays_authentication(fleet, monkeypatch):
    from ray._private import ray_constants, state, worker
    from ray._private.runtime_env import uv_runtime_env_hook
    from ray._private.worker import global_worker

    from fumehood.fleet.node import Node

    assert not global_worker.core_worker.get_job_config().py_driver_sys_path
    assert {each["Entrypoint"] for each in state.jobs()} <= {"fumehood", ""}
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "agent.py"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: {"working_dir": "."})
    assert worker._maybe_modify_runtime_env({}, True) == {}
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    assert worker._maybe_modify_runtime_env({}, True) == {"working_dir": "."}
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.raises(UsageError, match="without token authentication"):
        Node()


def test_all_that_ray_listens_on_is_among_the_ports_that_cannot_be_opened(cluster):
    command = ["nsenter", f"--net=/proc/{cluster.head.process.pid}/ns/net", "ss", "-Hltn"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert {int(each.split()[3].rpartition(":")[2]) for each in lines} - {*RAY_PORTS} == {6379}


def test_no_mount_shows_the_state_folder_of_a_nodes_machine(cluster, fleet, tmp_path):
    def mounting(source):
        return on(A, workspace={"mounts": [{"source": str(source), "target": "/data"}]})

    with fleet.sandbox(mounting(write(tmp_path, {"open/note": "shown"}) / "open")) as box:
        assert box.exec("cat /data/note").stdout == "shown"
    with pytest.raises(UsageError, match="state folder"):
        fleet.sandbox(mounting(cluster.workers[A].folder))
    assert not (cluster.workers[A].folder / "state/live").exists(), "an owner there would clash with the node"


def test_the_head_dials_nothing_beyond_the_fleet(cluster):
    dialled = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', cluster.trace.read_text()))
    assert HEAD in dialled
    resolvers = re.findall(r"nameserver (\S+)", read("/etc/resolv.conf"))
    assert not [each for each in dialled - {*resolvers} if not each.startswith(("10.77.0.", "127.", "::1"))]


def test_a_share_of_the_sdks_suite_passes(cluster, tmp_path):
    chosen = [f"{TESTS / file}::test_{name}" for file, names in SHARE.items() for name in names.split()]
    flags = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path, "--sandboxes", "fleet"]
    env = os.environ | {"FUMEHOOD_TEST_FLEET": cluster.address}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags, *chosen], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "deselected" not in done.stdout, done.stdout + done.stderr


def test_serve_keeps_a_tenants_quota_across_nodes(cluster, project, tmp_path):
    write(
        tmp_path,
        {
            "server.toml": '[tenants.acme]\npolicy = "acme.toml"\nmax_sandboxes = 2\nmax_snapshots = 1\n',
            "acme.toml": 'isolation = "process"\n[limits]\nmemory = "16GiB"\n[limits.command]\ntimeout = "5m"\n',
        },
    )
    acme, rival = (cli("token", "create", "--tenant", each).split()[0] for each in ("acme", "rival"))
    command = [
        *FUMEHOOD,
        "serve",
        "--port=0",
        "--settings",
        tmp_path / "server.toml",
        "--fleet",
        cluster.address,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            at = {"server": url, "token": acme}
            with Sandbox(workspace=project, **at) as box, Sandbox(**at) as second:
                with pytest.raises(QuotaError, match="quota of 2 sandboxes"):
                    Sandbox(**at)
                snapshot = second.snapshot()
                with pytest.raises(QuotaError, match="quota of 1 snapshots"):
                    second.snapshot()
                snapshot.remove()
                with pytest.raises(fumehood.PolicyError, match="above your tenant's"):
                    box.exec("true", timeout="1h")
                for token, status, listed in ((acme, 200, 2), (rival, 404, 0)):
                    headers = {"Authorization": f"Bearer {token}"}
                    assert httpx2.get(f"{url}/v1/sandboxes/{box.id}", headers=headers).status_code == status
                    assert len(httpx2.get(f"{url}/v1/sandboxes", headers=headers).json()) == listed
                box.files.write("app.txt", "served\n")
                assert box.files.read_text("app.txt") == box.exec("cat app.txt").stdout == "served\n"
                box.apply()
                with Sandbox(**at) as third:
                    third.stop()
            assert (project / "app.txt").read_text() == "served\n"
            assert events(third.id, "run.end")[0]["status"] == "stopped"
        finally:
            server.terminate()
    assert server.returncode == 0


def test_markdown_tests_run_on_the_fleet(cluster, outside, project):
    shop = outside.site("a.test", "https", address=OUTSIDE)
    used, unused = "dummy-typed-7c1e55", "dummy-never-typed-90b2d4"
    shop.routes["/"] = "<h1>Welcome</h1><label>Password <input type=password></label>"
    steps = f"- Open {shop.url}/\n- Type {{{{used}}}} into 'Password'\n- Verify that 'Welcome' is visible\n"
    tests = {"good_test.md": f"# Good\n\n{steps}"}
    policy = f'[network]\nallow = ["{shop.place}"]\nresolve = {{ "a.test" = "{OUTSIDE}" }}\n'
    policy += f'ca_files = ["{outside.ca_file}"]\n'
    write(project, tests | {"policy.toml": policy})
    variables = {"used": {"value": used, "secret": True}, "unused": {"value": unused, "secret": True}}
    flags = ["--policy", "policy.toml", "--variables", json.dumps(variables), "--auth", "shop"]
    session = "dummy-session-31d7e0a94c"
    cookie = Cookie(name="sid", value=session, domain="a.test", path="/")
    logins.save(Store().home, "default", "shop", [shop.url], "1h", SiteData(cookies=[cookie]))
    said = cli("testmd", "run", ".", *flags, "--trust", "--fleet", cluster.address)
    assert not holds(cluster.head, used), "Ray has told the head the command line"
    assert holds(cluster.workers[B], used) and not holds(cluster.workers[B], unused)
    assert "PASSED good_test.md" in said and shop.seen[0].headers["Cookie"] == f"sid={session}"
    assert not files_with(session, cluster.folder)
    assert events(re.search(r"run ([0-9a-f]{12})", said)[1], "fleet.node")[0]["address"] == B


def test_a_secret_that_a_node_was_not_given_is_masked_in_its_result(project):
    variables = {"key": {"value": SECRET, "secret": True}}
    chosen = plan.of_objective(
        "Open http://shop.test/", plan.Given(Policy(), variables=variables, trust=True)
    )
    assert suites._needed(chosen)["key"].value is None
    step = Step(step=1, status="passed", action="done", remark=f"saw {SECRET}")
    result = RunResult(status="passed", summary=SECRET, steps=[step], values={"seen": SECRET})
    assert SECRET not in repr(suites.masked(result, chosen)) and step.remark.startswith("saw ")
    spelt = plan.of_objective(f"Look for {SECRET}", plan.Given(Policy(), variables=variables))
    assert suites._needed(spelt)["key"].value == SECRET


def sandbox_processes(machine):
    return machine.named("sleep\x00777")


def test_a_killed_node_a_cut_off_node_and_a_dead_owner(cluster, fleet, shop, project):
    killed, cut = cluster.workers[A], cluster.workers[B]
    writer = f"sleep 777 & while :; do curl -s -d 1 {shop.url}/again; sleep 0.2; done"
    code = f"""
from fumehood import Policy
from fumehood.fleet import Fleet
box = Fleet({cluster.address!r}, lease=8).sandbox({on(A)!r}, {str(project)!r})
print(box.id, flush=True)
box.exec("touch passing")
box.changes()
box.exec("rm passing; echo theirs >> list; exec sleep 777")
"""
    write(project, {"list": "1\n2\n3\n4\n"})
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as owner:
        orphan = owner.stdout.readline().strip()
        until(lambda: [pid for pid in sandbox_processes(killed) if read(f"/proc/{pid}/comm") == "sleep\n"])
        owner.send_signal(signal.SIGKILL)
    write(project, {"list": "mine\n1\n2\n3\n4\n"})
    Sandbox(Policy(record={"keep": {"runs": 1}}), project).close()  # drops the runs and originals that it may
    assert f"fleet fetch {orphan}" in cli("diff", orphan)
    until(lambda: not sandbox_processes(killed))
    until(lambda: any(each.is_last for each in records.shelved(fleet.shelf, orphan)))
    assert f"fumehood diff {orphan}" in cli("fleet", "fetch", orphan)
    assert "merged with your own edits" in cli("apply", orphan)
    assert (project / "list").read_text() == "mine\n1\n2\n3\n4\ntheirs\n" and not (
        project / "passing"
    ).exists()

    async def dies_before_answering(request):
        killed.kill()
        return await servers._redirect(request)

    shop.routes["/pay"] = dies_before_answering
    with Fleet(cluster.address, lease=8) as brisk, ThreadPoolExecutor() as threads:
        doomed, lonely = brisk.sandbox(on(A, shop)), brisk.sandbox(on(B, shop))
        paying = threads.submit(doomed.exec, f"curl -s -d 100 '{shop.url}/pay?to=/'")
        until(lambda: not killed.processes())
        writing = threads.submit(lonely.exec, writer)
        until(lambda: len(shop.seen) > 3)  # the other node works on
        cut.cut_off(HEAD, HERE)

        with pytest.raises(NodeLostError, match=f"lost with its node {A}"):
            paying.result()
        doomed.close()
        assert [each["url"] for each in events(doomed.id, "decision")] == [f"{shop.url}/pay?to=/"]
        assert b"/pay" in list(records.shelved(fleet.shelf, doomed.id))[-1].lines[-1]
        assert events(doomed.id, "run.end")[0]["status"] == "killed"

        with pytest.raises(NodeLostError, match=f"lost with its node {B}"):
            writing.result()
        sent = len(shop.seen)
        until(lambda: not sandbox_processes(cut))
        lonely.close()
    assert len(shop.seen) == sent, "it wrote after its owner was told that it was lost"
    assert [each.target for each in shop.seen].count("/pay?to=/") == 1
    assert len(events(lonely.id, "decision")) >= sent - 1
    assert cut.named("ray::Node"), "the lease has ended the sandbox, and not the node's own end"
