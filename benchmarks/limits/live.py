"""The limits of real sandboxes and a real server. The memory cap is on their owner, and its client too."""

import asyncio
import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import httpx2
from table import KIB, MIB, Limit, Refusal, filled, saved

from fumehood import AsyncSandbox, Policy, Sandbox, SavedTools
from fumehood.policy.model import convert
from fumehood.server.running import Running
from fumehood.server.service import Service
from fumehood.server.settings import File, Settings
from fumehood.workflows.saved_tools.sdk import _plain
from fumehood.workflows.tools import FILES, Toolbox

_TOKEN = "dummy-owners-token-0123456789"
_SEND_HEAD = """
import os, socket, sys
proxy = socket.create_connection(os.environ["http_proxy"].removeprefix("http://").strip("/").split(":"))
try:
    proxy.sendall(b"GET http://a.test/ HTTP/1.1\\r\\nHost: a.test\\r\\n" + b"a:b\\r\\n" * int(sys.argv[1]) + b"\\r\\n")
except OSError:
    pass
print(proxy.recv(1000))
"""
_RUN = {
    "format": 1,
    "id": "0" * 12,
    "title": "",
    "status": "finished",
    "started": 1,
    "ended": 2,
    "exit_code": 0,
}


def _read(size):
    with Sandbox() as box:
        box.exec(f"truncate -s {size} big")
        assert len(box.files.read("big")) == size


def _read_by_tool(size):
    async def read():
        async with AsyncSandbox() as box:
            await box.exec(f"yes | head -c {min(size, 32 * MIB)} >big; truncate -s {size} big")
            return await Toolbox(box, FILES).call("read_file", {"path": "big"})

    if (reply := asyncio.run(read())).failed:
        raise Refusal(reply.text)


def _output(size):
    with Sandbox() as box:
        if (result := box.exec(f"head -c {size} /dev/zero")).exit_code:
            raise Refusal(result.message)


def _arguments(count):
    with Sandbox() as box:
        assert box.exec(["true", *["a" * KIB] * count]).exit_code == 0


def _headers(count):
    with Sandbox() as box:
        if "no rule allows" not in (said := box.exec(["python3", "-c", _SEND_HEAD, str(count)]).stdout):
            raise Refusal(said)


def _secret(size):
    with Sandbox(Policy(secrets={"KEY": {"given": True}}), secrets={"KEY": filled(size, "dummy/")}) as box:
        assert box.exec("echo a").stdout == "a\n"


def _project(depth):
    folder = Path("project")
    for _ in range(depth + 1):
        folder.mkdir()
        folder /= "a"
    saved(folder, "a")
    with Sandbox(workspace="project") as box:
        assert not box.changes().files


def _tool(size):
    with Sandbox() as box:
        SavedTools(box).save("a", filled(size, ";"))


def _levels(depth):
    nested = []
    for _ in range(depth - 1):
        nested = [nested]
    return nested


@contextlib.contextmanager
def client_of(**more) -> Iterator[httpx2.Client]:
    settings = Settings(convert({"grace": 0, "min_isolation": "process"} | more, File, "settings"))
    headers = {"Authorization": f"Bearer {_TOKEN}", "X-API-Key": _TOKEN}
    with (
        Running(Service(settings, _TOKEN)) as running,
        httpx2.Client(base_url=running.url, headers=headers, timeout=300, trust_env=False) as client,
    ):
        yield client


def judge(reply):
    assert reply.status_code != 500, reply.text
    if not reply.is_success:
        raise Refusal(reply.text)


def _posting(path):
    def post(body):
        with client_of() as client:
            judge(client.post(path, content=body))

    return post


def _flood():
    return (b" " * MIB for _ in range(512))


def _e2b_file(mebibytes):
    packer = zlib.compressobj(1, wbits=31)
    zipped = b"".join(packer.compress(bytes(MIB)) for _ in range(mebibytes)) + packer.flush()
    with client_of() as client:
        made = client.post("/sandboxes", json={}).json()
        inside = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
        judge(client.post("/files?path=a", content=zipped, headers=inside | {"Content-Encoding": "gzip"}))


def _uploaded(size):
    event = json.dumps({"event": {"type": "note", "text": "a" * MIB}})
    return filled(size, f"{event}\n", f"{json.dumps(_RUN)}\n")


LIMITS = [
    Limit("files.read, 1 GiB", _read, "1GiB", lambda: 1024 * MIB, lambda: 16 << 30, memory=2560 * MIB),
    Limit("a tool's file, 32 MiB", _read_by_tool, "32MiB", lambda: 32 * MIB, lambda: 16 << 30),
    Limit("a command's output, 256 MiB", _output, "256MiB", lambda: 255 * MIB, lambda: 64 << 30),
    Limit("a command's arguments", _arguments, "4MiB", lambda: 1900, lambda: 100_000),
    Limit("headers, 128 KiB", _headers, "128 KiB", lambda: 26_000, lambda: 10_000_000),
    Limit("secret, 16 KiB", _secret, "16", lambda: 16 * KIB, lambda: 64 * MIB),
    Limit("project, 200 levels", _project, "200 deep", lambda: 199, lambda: 900),
    Limit("saved tool, 64 KiB", _tool, "64", lambda: 64 * KIB, lambda: 64 * MIB),
    Limit("saved tool's arguments, 1 MiB", _plain, "1MiB", lambda: [0] * 524_000, lambda: "a" * 64 * MIB),
    Limit("saved tool's JSON, 100 levels", _plain, "JSON", lambda: _levels(100), lambda: _levels(1_000_000)),
    Limit(
        "server's JSON, 64 MiB",
        _posting("/v1/sandboxes"),
        "64MiB",
        lambda: filled(64 * MIB, " ", "{}"),
        _flood,
        {
            "empty lists": lambda: filled(64 * MIB, "[],", "[", "[]]"),
            "nested lists": lambda: filled(MIB, "["),
        },
    ),
    Limit(
        "upload, 128 MiB",
        _posting("/v1/uploads"),
        "128MiB",
        lambda: _uploaded(128 * MIB),
        _flood,
        {"line feeds": lambda: b"\n" * 128 * MIB, "carriage returns": lambda: b"\r" * 128 * MIB},
    ),
    Limit(
        "E2B's JSON, 32 MiB",
        _posting("/sandboxes"),
        "32MiB",
        lambda: filled(32 * MIB, " ", "{}"),
        _flood,
        {"empty lists": lambda: filled(32 * MIB, "[[]],", '{"mcp": [', "[]]}")},
    ),
    Limit("E2B's file, 256 MiB", _e2b_file, "256MiB", lambda: 256, lambda: 1024),
]
