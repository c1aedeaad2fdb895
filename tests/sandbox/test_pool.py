"""Warm sandboxes, each used once."""

import asyncio
import concurrent.futures
import json
import subprocess
import sys
import time

import pytest
from support.shell import cli, events, ok, soon, write

from fumehood import AsyncPool, HostError, Policy, Pool, PoolFullError, SandboxError, UsageError


def test_a_burst_of_200_shares_no_state(state):
    look = "ls -A . /tmp /dev/shm ~/d 2>/dev/null; pgrep -c sleep; cat mine"
    leave = "mkdir ~/d; touch left /tmp/left /dev/shm/left ~/d/left; sleep 99 & pgrep -c sleep"

    def request(number):
        with pool.acquire(files={"mine": str(number)}, tenant=f"t{number}", timeout=150) as box:
            most.append(pool.in_use)
            return box.id, ok(box, f"{look}; echo; {leave} || true").split()[:6]

    most = []
    with Pool(size=4, limit=8) as pool, concurrent.futures.ThreadPoolExecutor(200) as threads:
        answers = list(threads.map(request, range(200)))
    assert [said for _, said in answers] == [
        [".:", "mine", "/dev/shm:", "/tmp:", "0", str(n)] for n in range(200)
    ]
    assert len({run for run, _ in answers}) == 200 and max(most) <= 8
    assert not list((state / "live").iterdir())


def test_a_full_pool_queues_in_order_and_then_says_so():
    async def main():
        async with AsyncPool(size=1, queue=2) as pool:
            async with pool.acquire() as first:
                with pytest.raises(PoolFullError, match="1 of 1 are in use"):
                    await pool.acquire(timeout=0.05)
                second, third = (asyncio.ensure_future(pool.acquire()) for _ in range(2))
                while pool.waiting < 2:
                    await asyncio.sleep(0.01)
                with pytest.raises(PoolFullError, match="2 callers wait"):
                    await pool.acquire()
            assert (await second).id != first.id and not third.done()
        with pytest.raises(SandboxError, match="closed"):
            await third
        assert not second.result().is_open

    asyncio.run(main())


def test_the_run_and_its_clock_begin_when_it_is_handed_out(state):
    with Pool(Policy(limits={"timeout": 1}), size=2) as pool:
        time.sleep(1.1)
        assert json.loads(cli("runs", "list", "--json").stdout) == []
        with pool.acquire(tenant="acme", title="job") as box:
            assert soon(lambda: pool.warm == 2)
            assert box.exec("sleep 5").timed_out
    (run,) = json.loads(cli("runs", "list", "--json").stdout)
    assert (run["id"], run["tenant"], run["title"], run["status"]) == (box.id, "acme", "job", "timeout")
    assert cli("runs", "verify", box.id).returncode == 0


def test_imports_a_browser_and_a_folder_are_there_at_once(box, tmp_path):
    ok(box, "mkdir site; echo '<h1>Hi</h1>' > site/index.html")
    snapshot, upload = box.snapshot("site"), write(tmp_path, {"f": "up"}) / "f"
    with (
        Pool(size=1, browser=True, preload=["decimal"]) as pool,
        pool.acquire(snapshot=snapshot, files={"d/f": upload}) as warm,
    ):
        assert warm.python("import sys; 'decimal' in sys.modules, open('d/f').read()").text == "(True, 'up')"
        assert warm.browser.pages() == [] and events(warm, "browser.start")
        warm.spawn("python3 -m http.server 8000 -d site")
        warm.wait_for_port(8000)
        assert "# Hi" in warm.browser.open("http://localhost:8000").observe().text
        assert len(warm.browser.pages()) == 1


def test_one_over_a_project_has_the_project_as_it_is_now(project):
    with Pool(workspace=project, size=1) as pool:
        for files in ({}, {"app.txt": "two\n"}, {"new": "three\n"}):
            assert soon(lambda: pool.warm == 1)
            write(project, files)
            with pool.acquire() as box:
                assert ok(box, "cat *") == "".join(path.read_text() for path in sorted(project.iterdir()))


def test_stopped_ones_are_replaced_and_a_broken_host_is_an_error(state, monkeypatch):
    with Pool(size=2) as pool:
        cli("stop", "--all")
        assert soon(lambda: pool.warm == 0)
        with monkeypatch.context() as patch, pytest.raises(HostError, match="bubblewrap"):
            patch.setenv("PATH", "/nowhere")
            pool.acquire()
        with pool.acquire() as box:
            ok(box, "true")


def test_bad_arguments_cost_no_sandbox():
    for options in ({"size": 0}, {"preload": ["a; b"]}, {"named_workspace": "w"}, {"nonsense": 1}):
        with pytest.raises(UsageError):
            Pool(**options)
    with pytest.raises(SandboxError, match="preload failed: ModuleNotFoundError"):
        Pool(size=1, preload=["nowhere"])
    with Pool(size=1, tenant="acme") as pool:
        for options in (
            {"tenant": "other"},
            {"tenant": "../x"},
            {"snapshot": "nothing"},
            {"files": {"a": 1}},
        ):
            with pytest.raises(UsageError):
                pool.acquire(**options)
        pool.acquire(tenant="acme").close()


def test_a_killed_owners_warm_sandboxes_leave_nothing(state):
    script = "import fumehood, time; pool = fumehood.Pool(size=2); print(flush=True); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert len(list((state / "live").iterdir())) == 2
        owner.kill()
    assert json.loads(cli("runs", "list", "--json").stdout) == [] and not list((state / "live").iterdir())


def test_the_deadline_is_written_like_every_other_time(state):
    with Pool(size=1) as pool, pool.acquire(timeout="1m"):
        with pytest.raises(PoolFullError, match=r"within 0\.05 s"):
            pool.acquire(timeout="50ms")
        with pytest.raises(UsageError, match="not a duration"):
            pool.acquire(timeout="soon")
