"""`fumehood serve` and `fumehood token`, in processes of their own. The client has another state folder."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.serving import OWNERS_TOKEN, serving
from support.shell import CANARY, FUMEHOOD, cli, ok, soon, tree, write

from fumehood import AccessError, Policy, PolicyError, Sandbox, ServerError
from fumehood.record.store import Store
from fumehood.sandbox.remote import ordering
from fumehood.server.settings import Settings

EXAMPLE = Path(__file__).parents[2] / "examples/server"


@pytest.fixture
def there(tmp_path, state):
    return os.environ | {"FUMEHOOD_HOME": str(tmp_path / "server")}


@contextlib.contextmanager
def serve(env, *flags):
    command = [*FUMEHOOD, "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            server.url = re.search(r"serving on (\S+);", server.stderr.readline())[1]
            yield server
        finally:
            server.kill()


def test_the_example_over_tls_with_a_token_from_the_command_line(there, net, project, tmp_path, monkeypatch):
    net.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    token = cli("token", "create", "--tenant", "acme", "--expires", "1h", env=there).stdout.strip()
    write(project, {".env": f"KEY={CANARY}"})
    with serve(there, "--settings", EXAMPLE / "server.toml", "--tls-cert", tmp_path / "tls.pem") as server:
        assert server.url.startswith("https://127.0.0.1:")
        with pytest.raises(ServerError, match="SSL_CERT_FILE"):
            Sandbox(server=server.url, token=token)
        with pytest.raises(ServerError, match="did not answer"):
            Sandbox(server=server.url.replace("https", "http"), token=token)
        monkeypatch.setenv("SSL_CERT_FILE", net.ca_file)
        with Sandbox(Policy(workspace={"private": True}), project, server=server.url, token=token) as box:
            assert ok(box, "ls -A; echo two > app.txt") == "app.txt\n"
            assert (project / "app.txt").read_text() == "one\n"
        assert "may hold private data" in cli("apply", box.id).stderr
        assert (project / "app.txt").read_text() == "two\n"
        assert server.url in cli("runs", "list").stdout
        assert CANARY not in str(tree(tmp_path / "server"))

        (listed,) = json.loads(cli("token", "list", "--json", env=there).stdout)
        assert (listed["tenant"], listed["rights"]) == ("acme", ["run"])
        assert cli("token", "revoke", listed["id"], env=there).returncode == 0
        with pytest.raises(AccessError, match="revoked"):
            Sandbox(server=server.url, token=token)
        Sandbox(server=server.url, token=(tmp_path / "server/server-1/token").read_text()).close()


def test_a_shutdown_lets_requests_finish_and_loses_no_work(there, project, tmp_path, monkeypatch):
    settings = write(tmp_path, {"server.toml": 'grace = "2m"'}) / "server.toml"
    with (
        serve(there | {"FUMEHOOD_TOKEN": OWNERS_TOKEN}, "--settings", settings) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        monkeypatch.setenv("FUMEHOOD_TOKEN", OWNERS_TOKEN)
        box = Sandbox(workspace=project, server=server.url)
        box.spawn("sleep 600")
        last = pool.submit(ok, box, "mkfifo /tmp/go; cat /tmp/go | tee app.txt")
        assert soon(lambda: box.files.exists("/tmp/go"), 60)
        server.send_signal(signal.SIGTERM)
        assert "shutting down" in server.stderr.readline()

        def is_refused():
            try:
                Sandbox(server=server.url).close()
            except ServerError as error:
                return "shutting down" in str(error)

        assert soon(is_refused, 60)
        box.exec("echo two > /tmp/go")
        assert (last.result(60), server.wait(60), server.stderr.read()) == ("two\n", 0, "")
    box.apply()
    assert (project / "app.txt").read_text() == "two\n"
    store = Store(tmp_path / "server")
    assert [store.verify(run) for run in store.runs() if run.id == box.id and run.ended] == [None]
    assert list((tmp_path / "server/live").iterdir()) == []


def test_a_client_that_dies_takes_its_sandbox_along(state):
    code = f"""
import os, sys, fumehood, {ordering.__name__} as ordering
ordering._LEASE_SECONDS = 2
box = fumehood.Sandbox(server=sys.argv[1], token=sys.argv[2])
print(box.exec("sleep 3; echo alive").stdout, flush=True)
os._exit(0)"""
    with serving() as served:
        said = subprocess.check_output([sys.executable, "-c", code, served.url, served.token()], text=True)
        assert said.strip() == "alive"
        assert soon(lambda: not served.service.registry.places.total(), 60)


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--host", "0.0.0.0"], {}, "in the clear"),
        ([], {"FUMEHOOD_TOKEN": ""}, "16 to 512"),
        (["--tls-cert", "missing.pem"], {}, "cannot use the certificate"),
    ],
)
def test_a_server_that_would_be_unsafe_does_not_start(there, flags, env, words):
    result = cli("serve", "--port", "0", *flags, env=there | env, timeout=120)
    assert (result.returncode, words in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_sandboxes = 0", "max_sandboxes"),
        ("[tenants.a]\npolicy = 'no.toml'", "cannot read"),
        ("[", "TOML"),
    ],
)
def test_a_fault_in_the_settings_is_named(tmp_path, text, words):
    with pytest.raises(PolicyError, match=words):
        Settings.load(write(tmp_path, {"server.toml": text}) / "server.toml")
