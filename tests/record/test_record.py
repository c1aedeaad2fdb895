import sqlite3
import stat

import pytest
from support.shell import cli, events

from fumehood import Policy, RecordError, Sandbox
from fumehood.record.database import FORMAT
from fumehood.record.store import Store


def sql(state, statement):
    with sqlite3.connect(state / "record.db") as db:
        rows = db.execute(statement).fetchall()
    db.close()
    return rows


def test_the_record_has_the_policy_mounts_limits_commands_decisions_and_changes(state, project, net):
    with Sandbox(net.policy(allow=[net.a.place]), project, env={"TOKEN": "dummy-value"}) as box:
        box.exec(f"curl -s {net.a.url} {net.b.url}; echo two > app.txt")
    found = {event["type"]: event for event in events(box)}
    assert list(found) == [
        "run.start",
        "command.start",
        "nearby",
        "decision",
        "command.end",
        "spent",
        "changes",
        "run.end",
    ]
    assert [event["seq"] for event in events(box)] == list(range(1, 10))
    start = found["run.start"]
    assert start["policy"]["network"]["allow"] == [net.a.place]
    assert {"target": "/usr", "source": "/usr", "kind": "shared", "writable": False} in start["mounts"]
    assert start["limits"]["processes"] == 4096
    assert start["enforcement"]["disk"] == "watched"
    assert {"decision", "host", "rule", "reason", "time", "run"} <= set(found["decision"])
    assert found["changes"]["files"][0]["path"] == "app.txt"
    assert "dummy-value" not in str(found)
    assert stat.S_IMODE(state.stat().st_mode) == 0o700


@pytest.mark.parametrize("content", [True, False])
def test_content_can_be_left_out(net, content):
    with Sandbox(net.policy({"record": {"content": content}}, allow=[net.a.place])) as box:
        box.exec(f"echo $((6 * 7))x; curl -s {net.a.url}/p?q=$((7 * 7))x")
    assert ("42x" in str(events(box))) == ("49x" in str(events(box))) == content


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("UPDATE events SET line = replace(line, 'echo', 'true') WHERE seq = 2", "event 2 was edited"),
        ("UPDATE events SET line = 'rubbish' WHERE seq = 3", "event 3 was edited"),
        ("DELETE FROM events WHERE seq = 2", "event 2 was edited or moved"),
        ("DELETE FROM events WHERE seq > 3", "truncated"),
        ("DELETE FROM events", "truncated"),
        ("UPDATE events SET seq = 9 WHERE seq = 2", "event 2"),
    ],
)
def test_verify_finds_edits_and_truncation(state, project, statement, said):
    cli("exec", "sh", "-c", "echo two > app.txt")
    assert cli("runs", "verify", "last").returncode == 0
    sql(state, statement)
    result = cli("runs", "verify", "last")
    assert (result.returncode, said in result.stderr) == (1, True)


def test_verify_finds_truncation_with_a_mended_head(state, project):
    cli("exec", "true")
    sql(state, f"UPDATE runs SET events = 2, head = '{events('last')[1]['hash']}'")
    sql(state, "DELETE FROM events WHERE seq > 2")
    assert "closing event is missing" in cli("runs", "verify", "last").stderr


def test_edited_changes_are_neither_verified_nor_applied(state, project):
    cli("exec", "sh", "-c", "echo two > new.txt")
    (blob,) = state.glob("runs/*/files/*")
    blob.write_text("other\n")
    assert cli("runs", "verify", "last").returncode == 1
    assert "damaged" in cli("apply", "last").stderr
    blob.write_text("two\n")
    assert cli("apply", "last").returncode == 0


@pytest.mark.parametrize("keep", [{"runs": 3}, {"size": "1KiB"}, {"age": "1ms"}])
def test_old_runs_go_but_waiting_changes_stay(state, project, keep):
    policy, ids = Policy(record={"keep": keep}), []
    for command in ["echo two > app.txt", "echo three > app.txt", *["true"] * 5]:
        with Sandbox(policy, project) as box:
            box.exec(command)
        ids.append(box.id)
        if "three" in command:
            box.discard()
    kept = [run.id for run in Store().runs()]
    assert ids[0] in kept
    assert not set(ids[1:4]) & set(kept)
    assert [path.name for path in (state / "runs").iterdir()] == [ids[0]]


def test_a_long_run_does_not_prune_itself(state):
    policy = Policy(record={"keep": {"runs": 2}})
    with Sandbox(policy) as long:
        for _ in range(3):
            Sandbox(policy).close()
    assert long.id in [run.id for run in Store().runs()]


def test_by_default_the_newest_200_runs_stay(state):
    ids = []
    for _ in range(203):
        with Sandbox() as box:
            ids.append(box.id)
    assert [run.id for run in Store().runs()] == ids[:2:-1]


def test_a_store_from_a_later_version_is_left_alone(state, project):
    assert cli("exec", "true").returncode == 0
    assert sql(state, "PRAGMA user_version") == [(FORMAT,)]
    sql(state, f"PRAGMA user_version = {FORMAT + 1}")
    result = cli("exec", "echo", "ran")
    assert (result.returncode, result.stdout, "upgrade fumehood" in result.stderr) == (125, "", True)


def test_a_run_is_found_by_id_prefix_or_last(state):
    with Sandbox() as box:
        store = Store()
    assert store.find(box.id) == store.find(box.id[:4]) == store.find("last")
    for name in ("", "%", "zzz"):
        with pytest.raises(RecordError, match="no run"):
            store.find(name)
