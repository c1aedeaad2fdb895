"""What an owner's machine does once a node, or the whole fleet, has gone. None of it needs a cluster."""

import socket

import pytest
from support.shell import cli

import fumehood
from fumehood import Job, Policy, RecordError, Sandbox, ServerError, UsageError
from fumehood.cli.fleet import fleet_command
from fumehood.record.log import Log
from fumehood.record.store import Store, beside
from fumehood.sandbox import options
from fumehood.sandbox.erasure import Use
from fumehood.sandbox.remote.mirror import Mirror
from fumehood.sandbox.runs import LiveRun

pytestmark = pytest.mark.usefixtures("state")


def lost_run(project, *, is_stranded):
    """The two runs that an owner has for one sandbox of a lost node."""
    store, settings = Store(), options.settings(None, {})
    shadow = LiveRun.begin(store)
    log = Log(store, store.create(shadow.id, "", None))
    mirror = Mirror(settings.policy, settings.owner, str(project), "a node", shadow.id, None, "default")
    mirror.await_changes()
    if not is_stranded:
        mirror.have_changes()
    mirror.end("killed", None, "its node was lost", Job())
    shadow.end(log, "killed", None)
    return shadow.id


def left_after_pruning():
    with Sandbox(Policy(record={"keep": {"runs": 1}})) as newest:
        pass
    return {run.id for run in Store().runs()} - {newest.id}


def test_a_run_whose_changes_are_on_a_node_stays_until_it_is_discarded(project):
    waiting, _ = lost_run(project, is_stranded=True), lost_run(project, is_stranded=False)
    assert left_after_pruning() == {waiting, beside(waiting)}
    assert "changes waiting" in cli("runs", "rm", beside(waiting)).stderr
    assert cli("discard", waiting).returncode == 0
    assert left_after_pruning() == set()


@pytest.fixture
def head():
    """A port of the test's own, which refuses connections until it listens."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port, f"127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture
def fleet(capsys):
    def said(*arguments):
        fleet_command.main(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().err

    return said


@pytest.mark.big
def test_a_tenant_is_erased_from_the_store_of_a_fleet_that_has_gone(fleet, head, tmp_path):
    from fumehood.fleet import erasure, records
    from fumehood.fleet.shelf import Shelf

    (port, address), shelf, store = head, Shelf(tmp_path / "shelf"), Store()
    with Sandbox(tenant="acme") as box:
        Use("acme", address, shelf.place).note(store)
    records.put(shelf, store, box.id, 0)
    (tmp_path / "node").mkdir()
    records.take(None, node := Store(tmp_path / "node"), next(records.shelved(shelf, box.id)))
    with pytest.raises(UsageError, match=f"fleet erase {address} acme --store {shelf.place}`"):
        fumehood.erase_tenant("acme")

    command = ["erase", address, "acme", "--store"]
    with pytest.raises(ServerError, match=r"nothing was erased.*add --gone"):
        fleet(*command, shelf.place)
    with pytest.raises(UsageError, match=f"--store {shelf.place}`"):
        fleet(*command, Shelf(tmp_path / "other").place, "--gone")
    assert shelf.keys("records")
    assert "no node was erased" in fleet(*command, shelf.place, "--gone") and not shelf.keys("records")
    assert not any(fumehood.erase_tenant("acme").values())
    assert node.runs("acme")
    erasure.catch_up(shelf, node)
    assert not node.runs("acme")

    port.listen()
    with pytest.raises(UsageError, match="leave out --gone"):
        fleet(*command, shelf.place, "--gone")


@pytest.mark.big
def test_a_fleet_whose_store_has_gone_too_is_forgotten_and_never_called_erased(fleet, head, tmp_path):
    (_, address), place = head, tmp_path / "unmounted"
    for use in (Use("acme", address, str(place)), Use("other", "127.0.0.1:9", str(place))):
        use.note(Store())
    with pytest.raises(RecordError, match=f"fleet forget {address}"):
        fleet("erase", address, "acme", "--store", place, "--gone")
    assert not place.exists()
    with pytest.raises(UsageError, match="has also run on a fleet"):
        fumehood.erase_tenant("acme")

    assert "erased nothing: work of acme may be" in fleet("forget", address)
    assert not any(fumehood.erase_tenant("acme").values())
    with pytest.raises(UsageError, match="has also run on a fleet"):
        fumehood.erase_tenant("other")
    with pytest.raises(UsageError, match="has run nothing"):
        fleet("forget", address)
