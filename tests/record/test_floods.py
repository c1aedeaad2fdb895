"""A flooded record or desk of approvals does not hold up its neighbours or its owner."""

import asyncio

import pytest

from fumehood.gateway.approvals import Desk
from fumehood.gateway.clock import Clock
from fumehood.gateway.job import Job
from fumehood.policy.actions import Action, Decision
from fumehood.record import store as storing
from fumehood.record.log import Log
from fumehood.record.recorder import Recorder
from fumehood.record.store import Store


@pytest.fixture
def store(state, monkeypatch):
    monkeypatch.setattr(storing, "_PAGE_BYTES", 10_000)
    store = Store()
    for name in ("flood", "neighbour"):
        log = Log(store, store.create(name, name, None))
        for number in range(20):
            log.add("filler", text="x" * (20_000 if number == 7 else 3000))
        log.add("last")
        log.commit()
    return store


def rows(store):
    with store.database.reading() as db:
        return db.execute("SELECT count(*) FROM events").fetchone()[0]


def test_a_search_of_a_long_record_lets_go_of_the_database_between_pages(store, monkeypatch):
    run, turns, reading = store.find("flood"), [], store.database.reading
    monkeypatch.setattr(store.database, "reading", lambda: turns.append(1) or reading())
    assert [event["seq"] for event in store.events(run, "last")] == [21]
    assert len(turns) >= 7
    assert store.verify(run) is None


def test_a_long_record_goes_by_pages_and_the_next_start_finishes_after_a_kill(store, monkeypatch):
    def killed(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storing.time, "sleep", killed)
        store.remove(store.find("flood"))
    assert store.get("flood") is None
    assert 21 < rows(store) < 42
    store.expire()
    assert rows(store) == 21
    assert store.verify(store.find("neighbour")) is None
    store.remove(store.find("neighbour"))
    assert rows(store) == 0


def test_asks_that_are_queued_count_against_the_most_shown_in_a_minute(store):
    async def flood():
        recorder = Recorder(Log(store, store.find("flood")), content=False, on_failure=pytest.fail)
        desk, shown = Desk(Job(), recorder, Clock(), 60), []
        senders = [asyncio.get_running_loop().create_future() for _ in range(100)]
        desk.listeners.append(shown.append)
        action = Action(kind="tunnel", host="a.test", port=22)
        held = [
            asyncio.create_task(desk.hold(action, Decision("ask", "rule", "why"), gone)) for gone in senders
        ]
        await asyncio.sleep(0)
        for gone, holding in zip(senders, held, strict=True):
            gone.set_result(None)
            await holding
        return len(shown)

    assert 30 <= asyncio.run(flood()) <= 33
