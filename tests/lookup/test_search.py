import asyncio
import os
import subprocess
import sys

import pytest
from support.shell import CANARY, events, ok, record_text, sh, write

from fumehood import (
    AsyncSandbox,
    FileError,
    LookupFailed,
    Policy,
    Sandbox,
    SandboxError,
    UsageError,
    WaitTimeout,
)
from fumehood.isolation.process.machine import ProcessBackend

FILES = {
    "src/http.py": "import re\n\n\ndef parseHTTPHeader(line):\n    return line.split(':')\n",
    "src/client.py": "from http import parseHTTPHeader\n\nretries = 3\nprint(parseHTTPHeader('a'), parseHTTPHeader('b'))\n",
    "srcs/notes.md": "# Notes\n\nWe use JavaScript, and a max_retry_count.\n\n数据库连接失败\n\nLe café\n",
}


def found(box, query, **options):
    return [(hit.path, hit.line) for hit in box.search(query, **options)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Sandbox(workspace=write(tmp_path_factory.mktemp("project"), FILES)) as box:
        yield box


@pytest.mark.parametrize(
    ("query", "first"),
    [
        (
            "parseHTTPHeader",
            ("src/http.py", 4),
        ),  # where it is defined, though the other file has it more often
        ("parse http header", ("src/client.py", 1)),
        ("javascript", ("srcs/notes.md", 3)),
        ("max_retry_count", ("srcs/notes.md", 3)),
        ("line.split(':')", ("src/http.py", 5)),
        ("how many retries does the client make", ("src/client.py", 3)),
        ("连接", ("srcs/notes.md", 5)),
        ("cafe", ("srcs/notes.md", 7)),
        ('"NEAR( AND text: * -JavaScript', ("srcs/notes.md", 3)),
    ],
)
def test_a_query_gives_the_file_and_the_line(shared, query, first):
    hit = shared.search(query)[0]
    assert (hit.path, hit.line) == first
    assert hit.text == FILES[hit.path].split("\n")[hit.line - 1].strip()
    assert hit.passage in FILES[hit.path]


def test_a_path_and_a_limit_narrow(shared):
    assert {path for path, _ in found(shared, "retry")} == {"src/client.py", "srcs/notes.md"}
    for path in ("src", "./src/", "/workspace/src", "src/client.py"):
        assert found(shared, "retry", path=path) == [("src/client.py", 3)]
    assert len(found(shared, "retry", limit=1)) == 1
    assert found(shared, "absent") == []
    with pytest.raises(FileError):
        shared.search("retry", path="scr")


@pytest.mark.parametrize(
    ("query", "options", "cause"),
    [
        (" ?! ", {}, "no letter"),
        ("\ud800a", {}, "valid text"),
        ("a" * 5000, {}, "4,096"),
        ("a", {"mode": "regex"}, "not a mode"),
        ("a", {"limit": 0}, "from 1 to"),
        ("a", {"timeout": "1m"}, "seconds"),
        ("a", {"path": "../.."}, "outside the workspace"),
        ("a", {"mode": "vector"}, r"model under \[search\]"),
    ],
)
def test_a_bad_query_is_explained(shared, query, options, cause):
    with pytest.raises(UsageError, match=cause):
        shared.search(query, **options)


@pytest.mark.parametrize("streams_only", [False, True])
def test_it_is_current_after_any_edit(streams_only):
    with Sandbox(backend=ProcessBackend(streams_only=streams_only)) as box:
        assert found(box, "walrus") == []
        for command, expected in [
            ("echo walrus > a.txt", [("a.txt", 1)]),
            ("sed -i '1i first' a.txt", [("a.txt", 2)]),
            ("mkdir -p x/y && mv a.txt x/y", [("x/y/a.txt", 2)]),
            ("mv x z", [("z/y/a.txt", 2)]),
            (
                "cp -p z/y/a.txt /tmp/t; printf 'walrus\\nfirst\\n' > z/y/a.txt; touch -r /tmp/t z/y/a.txt",
                [("z/y/a.txt", 1)],
            ),
            ("echo z > .gitignore", []),
            ("rm .gitignore", [("z/y/a.txt", 1)]),
            ("rm -r z; echo walrus > z", [("z", 1)]),
            ("rm z", []),
        ]:
            ok(box, command)
            assert found(box, "walrus") == expected, command
        box.files.write("b.txt", "walrus")
        box.python("log = open('c.log', 'w'); print('\\nwalrus', file=log, flush=True)")
        assert sorted(found(box, "walrus")) == [("b.txt", 1), ("c.log", 2)]


def test_the_owners_own_edit_counts_in_direct_mode(project):
    with Sandbox(Policy(workspace={"mode": "direct"}), project) as box:
        assert found(box, "walrus") == []
        write(project, {"app.txt": "one\nwalrus\n"})
        assert found(box, "walrus") == [("app.txt", 2)]


def test_only_the_projects_own_text_is_indexed(project, tmp_path):
    names = ["kept.log", "lost.log", "node_modules/a/i.js", "env/lib/a.py", "sub/own.txt", ".env"]
    write(project, dict.fromkeys(names, "walrus\n") | {".gitignore": "*.log\n", "env/pyvenv.cfg": ""})
    write(
        project, {"blob": b"\0walrus", "windows.txt": b"\xef\xbb\xbfa\r\nwalrus\r\n", "latin": b"\xe9 walrus"}
    )
    sh("git init -q && git add -f kept.log", project)
    write(tmp_path, {"outside/canary": f"walrus {CANARY}"})
    with Sandbox(workspace=project) as box:
        ok(
            box,
            f"ln -s {tmp_path}/outside out; ln -s {tmp_path}/outside/canary link; ln -s . loop; mkfifo pipe",
        )
        ok(box, "echo walrus | tee new.log $'odd\\xff'; yes walrus | head -c 5M > huge")
        assert sorted(found(box, "walrus")) == [
            ("kept.log", 1),
            ("latin", 1),
            ("odd?", 1),
            ("sub/own.txt", 1),
            ("windows.txt", 2),
        ]


def test_a_rare_word_and_a_definition_stand_out_among_thousands(box):
    ok(
        box,
        "for i in $(seq 2500); do echo 'common(words)' > f$i; done; echo 'words rare' > y; echo 'def common():' > z",
    )
    assert found(box, "common")[0] == ("z", 1)
    assert found(box, "common words rare")[0] == ("y", 1)
    assert found(box, "common", path="f999") == [("f999", 1)]
    assert len(found(box, "words common", limit=200)) == 200


def test_nothing_runs_or_loads_before_the_first_query(box):
    assert "guest.index" not in ok(box, "cat /proc/[0-9]*/cmdline | tr -d '\\0' | sed s/cat.*//")
    box.search("a")
    assert "guest.index" in ok(box, "cat /proc/[0-9]*/cmdline")
    code = "import sys, fumehood\nwith fumehood.Sandbox() as box: box.exec('true')\nprint(*sys.modules)"
    assert "fumehood.lookup" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_index_that_was_ended_is_built_again(box):
    ok(box, "echo walrus > a")
    assert found(box, "walrus") == [("a", 1)]
    ok(box, "kill -9 $(grep -l 'guest[.]index' /proc/[0-9]*/cmdline | cut -d/ -f3); mv a b")
    assert found(box, "walrus") == [("b", 1)]
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        box.search("walrus")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ("echo nonsense", LookupFailed),
        ("""echo '{"result": [[1]]}'""", LookupFailed),
        ("""echo '{"kind": "SystemExit", "message": "x"}'""", LookupFailed),
        ("head -c 40M /dev/zero", LookupFailed),
        ("exit 3", LookupFailed),
        ("sleep 60", WaitTimeout),
    ],
)
def test_an_index_that_misbehaves_is_an_error_and_no_more(box, reply, error):
    """A script takes the interpreter's place."""
    from fumehood.sandbox.helper import GuestHelper

    session = box._core._session
    box.files.write("/tmp/fake", f"#!/bin/sh\nread line <&3; {{ {reply}; }} >&4; sleep 60", mode=0o755)
    session.machine.python = ["/tmp/fake"]
    asking = GuestHelper(session, "index").ask("update", int, 0.2 if error is WaitTimeout else 60)
    with pytest.raises(error):
        box._core._submit(asking).result()
    assert ok(box, "echo fine") == "fine\n"


def test_a_secret_is_masked_in_hits_and_in_the_record(monkeypatch):
    monkeypatch.setenv("KEY", CANARY)
    with Sandbox(Policy(secrets={"KEY": {"env": "KEY"}})) as box:
        box.files.write("a.txt", f"token = {CANARY}\n")
        assert [(hit.text, hit.passage) for hit in box.search(f"token {CANARY}")] == [
            ("token = *****", "token = *****\n")
        ]
    assert [(each["mode"], each["hits"]) for each in events(box, "search")] == [("keyword", 1)]
    assert CANARY not in record_text(box)


def test_queries_may_overlap_and_be_cancelled(project):
    async def main():
        async with AsyncSandbox(workspace=project) as box:
            given_up = asyncio.create_task(box.search("one"))
            await asyncio.sleep(0.01)
            given_up.cancel()
            return await asyncio.gather(*(box.search(word) for word in ("one", "two", "one")))

    assert [[hit.path for hit in hits] for hits in asyncio.run(main())] == [["app.txt"], [], ["app.txt"]]


def test_the_benchmark_runs():
    script = os.path.join(os.path.dirname(__file__), "../../benchmarks/search.py")
    assert "after an edit" in subprocess.check_output([sys.executable, script, "--files", "200"], text=True)


def test_it_follows_a_rollback(project):
    with Sandbox(workspace=project) as box:
        assert found(box, "one") == [("app.txt", 1)]
        snapshot = box.snapshot()
        ok(box, "mv app.txt moved.txt")
        assert found(box, "one") == [("moved.txt", 1)]
        box.rollback(snapshot)
        assert found(box, "one") == [("app.txt", 1)]
