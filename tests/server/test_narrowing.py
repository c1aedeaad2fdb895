"""A client's policy can only narrow its tenant's. The SDK's own checks are no guard, so most of this is plain HTTP."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.serving import serving
from support.shell import CANARY, ok

from fumehood import Job, Policy, PolicyError, Sandbox, UsageError
from fumehood.record.store import Store
from fumehood.server.narrowing import narrowed
from fumehood.workspace.kept import Kept

KEY = "dummy-shop-key-0123456789"


@pytest.fixture(scope="module")
def served(_network, tmp_path_factory):
    (key := tmp_path_factory.mktemp("server") / "key").write_text(KEY)
    sections = {
        "limits": {"memory": "1GiB", "timeout": "10m", "command": {"timeout": "5m"}},
        "secrets": {"KEY": {"file": str(key)}},
        "services": {
            "shop": {
                "url": _network.a.url,
                "headers": {"X-Key": "{{KEY}}"},
                "allow": ["GET /"],
                "private": False,
            }
        },
    }
    policy = _network.policy(sections, allow=[_network.plain_a.place, _network.plain_b.place])
    with serving({"acme": policy}) as running:
        yield running


@pytest.fixture
def client(served):
    with served.client(served.token()) as client:
        yield client


def test_a_client_names_no_file_variable_or_command_of_the_server(client, tmp_path):
    (canary := tmp_path / "canary").write_text(CANARY)
    touch = ["touch", str(tmp_path / "ran")]
    for policy in (
        {"workspace": {"mounts": [{"source": str(tmp_path), "target": "/m"}]}},
        {"workspace": {"show": ["canary"]}},
        {"workspace": {"env_files": {str(canary): []}}},
        {"secrets": {"A": {"file": str(canary)}}},
        {"secrets": {"A": {"env": "HOME"}}},
        {"secrets": {"A": {"command": touch}}},
        {"services": {"mine": {"url": "https://b.test", "headers": {"X": "{{KEY}}"}, "allow": ["GET /"]}}},
        {"approvals": {"notify": touch}},
        {"network": {"ca_files": [str(canary)]}},
        {"network": {"resolve": {"c.test": "127.0.0.1"}}},
        {"network": {"internal": ["c.test"]}},
        {"record": {"content": False}},
        {"tools": {"a": {"command": touch}}},
        {"template": {"setup": ["true"]}},
        {"review": {"test": ["true"]}},
        {"workspace": "direct"},
    ):
        reply = client.post("/v1/sandboxes", json={"policy": policy})
        assert (reply.status_code, "cannot have" in reply.text) == (403, True), policy
    for order in (
        {"workspace": str(tmp_path)},
        {"env": ["HOME"]},
        {"tenant": "default"},
        {"publish": 8000},
        {"resume": "last"},
        {"cdp_endpoint": "http://localhost:1"},
        {"named_workspace": "../default/notes"},
    ):
        assert client.post("/v1/sandboxes", json=order).status_code == 400, order
    assert client.post("/v1/sandboxes", json={"template": "owners"}).status_code == 403
    assert (client.get("/v1/sandboxes").json(), list(tmp_path.iterdir())) == ([], [canary])


def test_the_servers_environment_and_files_stay_out(client, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVERS_OWN", CANARY)
    (canary := tmp_path / "canary").write_text(CANARY)
    order = {"env": {"PATH": f"{tmp_path}:/usr/bin:/bin"}, "policy": {"env": {"A": "$SERVERS_OWN"}}}
    box = f"/v1/sandboxes/{client.post('/v1/sandboxes', json=order).json()['id']}"
    said = client.post(f"{box}/exec", json={"command": f"env; cat {canary}"}).json()["result"]
    assert said["exit_code"] == 1
    client.post(f"{box}/exec", json={"command": "env > seen"})
    seen = client.get(f"{box}/files?path=seen").text
    assert "A=$SERVERS_OWN\n" in seen and CANARY not in seen and KEY not in seen
    assert client.post(f"{box}/exec", json={"command": "env", "env": ["SERVERS_OWN"]}).status_code == 400
    assert client.get(f"{box}/files", params={"path": str(canary)}).status_code == 404
    for call in ("files/upload", "files/download", "publish", "apply", "browser/endpoint"):
        assert client.post(f"{box}/{call}", json={}).status_code == 404
    record = client.get(f"{box.replace('sandboxes', 'runs')}/events").json()
    assert record[0]["type"] == "run.start" and "ca_files" not in str(record)
    client.post(f"{box}/close")


def test_hosts_are_those_that_both_allow(served, net):
    def reached(policy=None, **options):
        net.forget()
        with Sandbox(policy, **served.options(), **options) as box:
            box.exec(f"curl -s {' '.join(site.url for site in sites.values())}; curl -d x {net.plain_a.url}")
        assert all(each.method == "GET" for each in net.plain_a.seen)
        return [name for name, site in sites.items() if site.seen]

    sites = {"a": net.plain_a, "b": net.plain_b, "shop": net.a, "unlisted": net.b}
    assert reached() == ["a", "b", "shop"]
    assert net.a.seen[0].headers["X-Key"] == KEY
    assert reached(allow_write=[net.plain_a.place, net.b.place]) == ["a"]
    assert reached(Policy()) == []


def test_the_clients_run_is_marked_for_what_was_read_near_the_server(served, net, project):
    for command, marks in (("true", []), (f"curl -f {net.plain_a.url}", [net.plain_a.url])):
        with Sandbox(workspace=project, **served.options()) as box:
            ok(box, command)
        own = Kept(store := Store(), store.find(box.id)).run
        assert [event["source"] for event in store.events(own, "nearby")] == marks


def test_a_host_port_must_be_the_tenants_too(served, net):
    site = net.site("localhost", "http")
    served.service.settings.policies["near"] = Policy(network={"host_ports": [site.port, served.port]})
    with Sandbox(**served.options(), host_port=site.port) as box:
        box.exec(f"curl -s {site.url}")
        assert site.seen == []
    with Sandbox(**served.options("near"), host_port=site.port) as box:
        assert ok(box, f"curl -s {site.url}").startswith("localhost GET")


def test_limits_can_only_fall(served):
    for options in ({"memory": "2GiB"}, {"timeout": "11m"}, {"timeout": "none"}):
        with pytest.raises(PolicyError, match="above your tenant's"):
            Sandbox(**served.options(), **options)
    with Sandbox(**served.options(), memory="512MiB", timeout="9m") as box:
        for beyond in ({"timeout": "6m"}, {"timeout": "none"}, {"limits": {"output": "8GiB"}}):
            with pytest.raises(PolicyError, match="above your tenant's"):
                box.exec("true", **beyond)
        assert box.exec("sleep 100", timeout=0.1).timed_out


@pytest.mark.parametrize(
    ("weak", "strong"),
    [
        ({"isolation": "process"}, {"isolation": "gvisor"}),
        ({"workspace": {"mode": "direct"}}, {"workspace": {"mode": "copy"}}),
        ({"workspace": {"private": False}}, {"workspace": {"private": True}}),
    ],
)
def test_a_choice_can_only_get_stricter(weak, strong):
    with pytest.raises(PolicyError, match="weaker"):
        narrowed(Policy(**strong), weak)
    assert narrowed(Policy(**weak), strong)[0].sections == Policy(**strong).sections


_KEYS = st.sampled_from(["network", "limits", "command", "browser", "env", "allow", "memory", "timeout", "a"])
_LEAVES = st.sampled_from([None, True, -1, 0, 1, 1 << 70, 1e400, "", "none", "8GiB", "*", ["*"], [1]])


@given(
    st.dictionaries(_KEYS, st.recursive(_LEAVES, lambda inner: st.dictionaries(_KEYS, inner), max_leaves=4))
)
def test_any_document_is_refused_or_leaves_the_tenants_rules_in_force(document):
    tenants = Policy(network={"allow": ["a.test"]}, limits={"memory": "1GiB", "timeout": 60})
    try:
        policy, _ = narrowed(tenants, document)
    except PolicyError:
        return
    assert policy.network == tenants.network
    assert policy.limits.memory <= 1 << 30 and policy.limits.timeout <= 60


def test_what_a_server_cannot_do_is_refused_in_words(served):
    for options in ({"publish": 8000}, {"tenant": "acme"}, {"job": Job()}, {"resume": "last"}):
        with pytest.raises(UsageError, match="does not work with a server"):
            Sandbox(**served.options(), **options)
    with pytest.raises(UsageError, match="in the clear"):
        Sandbox(server="http://a.test", token="dummy")
    with Sandbox(**served.options()) as box:
        for call in (lambda: box.publish(8000), box.browser.endpoint, box.recover):
            with pytest.raises(UsageError, match="does not work on a server"):
                call()
        assert ok(box, "echo fine") == "fine\n"
