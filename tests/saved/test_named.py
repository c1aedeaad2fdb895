"""Named workspaces outlive a run. Nothing else does."""

import json
import subprocess
import time

import pytest
from support.shell import CANARY, FUMEHOOD, cli, ok

from fumehood import Policy, Sandbox, UsageError, WorkspaceError, erase_tenant
from fumehood.saved import named

PAGE = """<body><script>(async () => {
const cache = await caches.open("c"), databases = await indexedDB.databases(), files = await navigator.storage.getDirectory();
const found = [document.cookie, localStorage.k, sessionStorage.k, await cache.match("/x"), databases.length,
  await files.getFileHandle("f").catch(() => 0), (await navigator.serviceWorker.getRegistrations()).length].filter(Boolean);
document.cookie = "k=v; max-age=9999"; localStorage.k = sessionStorage.k = "v"; await cache.put("/x", new Response("v"));
await new Promise(done => indexedDB.open("d").onsuccess = done); await files.getFileHandle("f", {create: true});
await navigator.serviceWorker.register("/worker.js");
document.body.append(`found ${found.length} things`)})()</script>"""


def test_of_one_run_only_the_named_workspace_reaches_the_next(state):
    def visit(box):
        page = box.browser.open("http://localhost:8000")
        page.wait(text="things")
        page.goto("http://localhost:8000/?again") if box.again else None
        page.wait(text="things")
        return page.observe().text

    look = (
        "ls -d kept ~/left /tmp/left /dev/shm/left 2>/dev/null; pgrep -c -x sleep; ipcs -m | grep -c 0x; true"
    )
    seen = []
    for again in (True, False):
        with Sandbox(named_workspace="w") as box:
            box.again = again
            before = ok(box, look)
            box.files.write("index.html", PAGE)
            ok(box, "touch kept worker.js ~/left /tmp/left /dev/shm/left; setsid sleep 999 & ipcmk -M 100")
            box.spawn("python3 -m http.server 8000")
            box.wait_for_port(8000)
            seen.append((before, ok(box, look), visit(box)))
    assert seen[0][1].split() == ["/dev/shm/left", "/home/agent/left", "/tmp/left", "kept", "1", "1"]
    assert "found 7 things" in seen[0][2]
    assert (seen[1][0].split(), "found 0 things" in seen[1][2]) == (["kept", "0", "0"], True)


def test_one_writer_at_a_time_and_each_tenant_its_own(state, project):
    with Sandbox(named_workspace="w", tenant="acme") as box:
        ok(box, "echo acme > f")
        with pytest.raises(WorkspaceError, match=f"in use by run {box.id}"):
            Sandbox(named_workspace="w", tenant="acme")
        assert cli("workspace", "rm", "w", "--tenant", "acme").returncode == 2
        assert cli("exec", "--named-workspace", "w", "ls").stdout == ""
    with Sandbox(workspace=project, named_workspace="w", tenant="acme") as box:
        assert ok(box, "cat app.txt /persist/f") == "one\nacme\n"
    assert cli("workspace", "rm", "w", "--tenant", "acme").returncode == 0
    assert [each["tenant"] for each in json.loads(cli("workspace", "list", "--json").stdout)] == ["default"]
    with pytest.raises(UsageError, match="cannot name"):
        Sandbox(named_workspace="../w")


def test_the_size_limit_holds_across_runs_and_can_be_tidied_or_raised(state):
    with Sandbox(Policy(workspace={"named_size": "8MiB"}), named_workspace="w") as box:
        ok(box, "head -c 6M /dev/zero > a; head -c 20M /dev/zero > /tmp/elsewhere")
    with Sandbox(named_workspace="w") as box:
        result = box.exec("head -c 6M /dev/zero > b")
        assert (result.limit, "size limit of 8MiB" in result.message) == ("disk", True)
    assert cli("exec", "--named-workspace", "w", "rm", "b").returncode == 0
    assert cli("workspace", "set", "w", "--size", "nonsense").returncode == 2
    assert cli("workspace", "set", "w", "--size", "1GiB").returncode == 0
    assert cli("exec", "--named-workspace", "w", "cp", "a", "b").returncode == 0


def test_it_goes_once_its_time_has_passed(state):
    for name, keep in (("short", "50ms"), ("reused", "50ms"), ("long", "none")):
        with Sandbox(Policy(workspace={"named_keep": keep}), named_workspace=name) as box:
            ok(box, "touch f; sleep 0.1")
    time.sleep(0.1)
    assert [cli("exec", "--named-workspace", name, "ls").stdout for name in ("reused", "long")] == ["", "f\n"]
    assert (
        "short" not in cli("workspace", "list").stdout and not (state / "workspaces/default/short").exists()
    )


def test_files_and_the_private_mark_survive_a_kill(state, net, tmp_path):
    (policy := tmp_path / "p.toml").write_text("[workspace]\nprivate = true")
    command = [
        *FUMEHOOD,
        "exec",
        "--policy",
        policy,
        "--named-workspace",
        "w",
        "sh",
        "-c",
        "touch f; echo; sleep 99",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        owner.kill()
    for name, code in (("w", 22), ("w", 22), ("clean", 0)):
        with Sandbox(net.policy(allow=[net.a.place]), named_workspace=name) as box:
            assert (box.files.exists("f"), box.exec(f"curl -fs {net.a.url}").exit_code) == (name == "w", code)


def test_erasing_a_tenant_leaves_no_byte_of_it_and_all_of_the_others(state, project):
    def holding(text):
        return [path for path in state.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]

    for tenant, text in (("acme", CANARY), ("other", "stays-1234")):
        (project / "app.txt").write_text(text)
        with Sandbox(workspace=project, named_workspace="w", tenant=tenant) as box:
            ok(box, f"echo {text} | tee new ~/h /persist/f")
            box.snapshot()
            assert cli("runs", "rm", "--tenant", tenant).returncode == 2
    assert len(holding(CANARY)) > 5
    assert "1 run, 1 snapshot, 1 workspace" in cli("runs", "rm", "--tenant", "acme").stderr
    assert holding(CANARY) == [] and len(holding("stays-1234")) > 5
    assert cli("runs", "rm", "--tenant", "default").returncode == 2
    assert erase_tenant("other")["run"] == 1


def test_a_rollback_to_another_sandboxs_snapshot_cannot_empty_it(state):
    with Sandbox() as box:
        foreign = box.snapshot()
    with Sandbox(snapshot=foreign, named_workspace="w") as box:
        ok(box, "touch work")
        with pytest.raises(UsageError, match="not taken of the workspace w"):
            box.rollback(foreign)
        own = box.snapshot()
        ok(box, "rm work; touch mistake")
        box.rollback(own)
        assert ok(box, "ls") == "work\n"


def test_erasure_takes_a_tenants_templates_and_damaged_snapshots(state, project):
    (project / "requirements.txt").write_text(CANARY)
    policy = Policy(template={"name": "shop", "setup": ["cat requirements.txt"]})
    with Sandbox(policy, project, tenant="acme") as box:
        damaged = [box.snapshot(), box.snapshot()]
    with pytest.raises(UsageError, match="there is no template shop"):
        Sandbox(template="shop", tenant="other")
    for each in damaged:
        (state / "snapshots/acme" / each.id / "about").write_bytes(b"")
    assert cli("snapshot", "rm", damaged[0].id).returncode == 0
    assert erase_tenant("acme")["snapshot"] == 1
    assert not [path for path in state.rglob("*") if path.is_file() and CANARY.encode() in path.read_bytes()]
    Sandbox(policy, project).close()
    with Sandbox(template="shop", tenant="other") as box:
        assert ok(box, "cat requirements.txt") == CANARY


def test_it_stays_unless_it_was_given_a_time(state):
    for name, terms in (("usual", {}), ("timed", {"named_keep": "30d"})):
        Sandbox(Policy(workspace=terms), named_workspace=name).close()
        named.Named(state, "default", name).update(used=1.0)
    assert [each["name"] for each in json.loads(cli("workspace", "list", "--json").stdout)] == ["usual"]


def test_one_that_is_damaged_is_named_and_hides_no_other(state):
    for name in ("bad", "good"):
        with Sandbox(
            Policy(template={"name": name, "setup": [f"touch ~/{name}"]}), named_workspace=name
        ) as box:
            box.snapshot()
    (state / "templates/names/bad").write_bytes(b"\xc1")
    for kind, files in (("snapshot", "*/*/about"), ("template", "built/*/about"), ("workspace", "*/*/terms")):
        damaged, _ = state.glob(f"{kind}s/{files}")
        assert cli(kind, "list").returncode == 0
        damaged.write_bytes(b"\xc1")
        said = cli(kind, "list", "--json")
        assert (said.returncode, len(json.loads(said.stdout))) == (1, 1)
        assert str(damaged.parent) in said.stderr
