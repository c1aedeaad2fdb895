"""What keeps a fleet's machines and work safe. None of it needs a cluster."""

import asyncio
import socket

import pytest
from support.shell import ok

from fumehood import Policy, Sandbox, SandboxError, UsageError
from fumehood.record.store import Store
from fumehood.sandbox import options
from fumehood.sandbox.bridge import core_loop

pytestmark = [pytest.mark.usefixtures("state"), pytest.mark.big]


def on_loop(work):
    return asyncio.run_coroutine_threadsafe(work, core_loop()).result()


def test_a_templates_set_up_is_fenced_as_a_nodes_sandbox_is(net, monkeypatch):
    """The test answers for Ray, and its own server stands where Ray would listen."""
    from fumehood.fleet import building, cluster

    port = net.plain_a.port
    fetch, network = f"curl -fsS localhost:{port}", {"host_ports": [port]}
    policy = Policy(template={"setup": [fetch], "network": network})
    monkeypatch.setattr(cluster, "machines", lambda: ["10.0.0.1"])

    def build(open_ports):
        monkeypatch.setattr(cluster, "open_ports", lambda: open_ports)
        on_loop(building.built(options.settings(policy, {}), None, lookout := building.Lookout(), None))
        return lookout._fence

    with pytest.raises(SandboxError, match="set-up failed"):
        build(range(0))
    (run,) = (store := Store()).runs()
    assert [each["rule"] for each in store.events(run, "decision")] == ["own-port"]
    assert net.plain_a.connections == 0
    with Sandbox(Policy(network=network)) as local:  # the owner's other sandboxes are as they were
        ok(local, fetch)
    fence = build(range(port, port + 1))
    assert net.plain_a.connections == 2
    assert fence("10.0.0.1", port) and not fence("10.0.0.2", port)


def test_a_new_node_does_not_take_an_old_erasure_for_one_that_it_missed(tmp_path):
    from fumehood.fleet import erasure
    from fumehood.fleet.hosting import Host
    from fumehood.fleet.shelf import Shelf

    shelf, store = Shelf(tmp_path / "shelf"), Store()
    erasure.on_shelf(shelf, "acme", "before the node")
    on_loop(Host(shelf, "key", "127.0.0.1")._meet("acme"))
    Sandbox(tenant="acme").close()
    erasure.catch_up(shelf, store)
    assert store.runs("acme")
    erasure.on_shelf(shelf, "acme", "while it was away")
    erasure.catch_up(shelf, store)
    assert not store.runs("acme")


def test_a_second_node_on_one_machine_is_refused_at_once():
    from fumehood.fleet.launch import _check_free

    with socket.create_server(("127.0.0.1", 0)) as first:
        ports = [first.getsockname()[1]]
        with pytest.raises(UsageError, match="only one node"):
            _check_free("127.0.0.1", ports)
    _check_free("127.0.0.1", ports)
