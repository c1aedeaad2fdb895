"""Real clients and toolchains do ordinary work, with no flag but the hosts that they need."""

import contextlib
import getpass
import glob
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.servers import python_index
from support.shell import CANARY, cli, ok, sh, soon, tree, write

from fumehood import Sandbox

big = pytest.mark.big
VENV_BIN = os.path.dirname(sys.executable)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A HOME with caches and credentials, which must end up as they were."""
    folder = write(
        tmp_path / "home",
        dict.fromkeys((".cache/pip/a", ".cache/uv/a", ".npm/a", ".cargo/credentials"), CANARY),
    )
    monkeypatch.setenv("HOME", str(folder))
    yield folder
    assert [len(os.listdir(folder / name)) for name in (".cache/pip", ".cache/uv", ".npm")] == [1, 1, 1]
    assert not (folder / ".cargo/registry").exists()


def on_path(monkeypatch, *folders):
    monkeypatch.setenv("PATH", ":".join(map(str, [*folders, os.environ["PATH"]])))


def test_uv_run(net, project, home, tmp_path, monkeypatch):
    (home / ".local/bin").mkdir(parents=True)
    shutil.copy(f"{VENV_BIN}/uv", home / ".local/bin")
    on_path(monkeypatch, home / ".local/bin")
    net.a.folder = python_index(tmp_path / "index")
    write(
        project,
        {"pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndependencies = ["itsdangerous"]\n'},
    )
    with Sandbox(
        net.policy(allow=[net.a.place]), project, env={"UV_DEFAULT_INDEX": f"{net.a.url}/simple"}
    ) as box:
        assert ok(box, "uv run python -c 'import itsdangerous as i; print(i.__name__)'") == "itsdangerous\n"
        assert [each.path for each in box.changes().files] == ["uv.lock"]
    assert any("flit_core" in seen.target for seen in net.a.seen)


def test_pip_installs_a_source_package_with_a_build_dependency(net, project, home, tmp_path):
    net.a.folder = python_index(tmp_path / "index")
    with Sandbox(
        net.policy(allow=[net.a.place]), project, env={"PIP_INDEX_URL": f"{net.a.url}/simple"}
    ) as box:
        ok(
            box,
            "python3 -m venv env && env/bin/pip install itsdangerous && env/bin/python -c 'import itsdangerous'",
        )
        assert (box.changes().files, box.changes().left_out) == ([], {"env/": "ignored"})
    assert any("flit_core" in seen.target for seen in net.a.seen)


def test_the_projects_own_virtualenv_and_node_modules_run(project):
    packages = os.environ["FUMEHOOD_TEST_PACKAGES"]
    sh(
        f"{sys.executable} -m venv .venv; .venv/bin/pip install -q --no-index -f {packages} pytest; git init -q"
    )
    files = {"test_a.py": "def test_a(): pass", "node_modules/tool/cli": "#!/bin/sh\necho tool"}
    write(project, files | {".gitignore": ".venv\nnode_modules\n"})
    sh("chmod +x node_modules/tool/cli; mkdir node_modules/.bin; ln -s ../tool/cli node_modules/.bin/tool")
    before = tree(project)
    with Sandbox(workspace=project) as box:
        assert "1 passed" in ok(box, ".venv/bin/pytest")
        assert ok(box, "node_modules/.bin/tool") == "tool\n"
        ok(box, ".venv/bin/pip uninstall -qy pytest; rm -r node_modules; ! test -e .venv/bin/pytest")
        assert not box.changes()
    assert tree(project) == before


@big
def test_npm_install(net, project, home, tmp_path, monkeypatch):
    prefix = home / ".nvm/versions/node/v20"
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("node"), prefix / "bin")
    on_path(monkeypatch, prefix / "bin")
    manifest = {"name": "tiny", "version": "1.0.0", "scripts": {"postinstall": "touch built"}}
    write(tmp_path, {"package/package.json": json.dumps(manifest), "package/index.js": "exports.value = 42"})
    sh("mkdir registry; tar czf registry/tiny.tgz package", tmp_path)
    version = manifest | {"dist": {"tarball": f"{net.a.url}/tiny.tgz"}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    net.a.folder = write(tmp_path / "registry", {"tiny": json.dumps(listing)})
    write(project, {"package.json": "{}"})
    with Sandbox(net.policy(allow=[net.a.place]), project, env={"npm_config_registry": net.a.url}) as box:
        ok(box, "npm install tiny")
        assert ok(box, "node -p 'require(\"tiny\").value + process.execPath'") == f"42{prefix}/bin/node\n"
        assert box.refusals() == []


@big
def test_cargo_build(net, project, home, tmp_path, monkeypatch):
    (home / ".rustup/toolchains").mkdir(parents=True)
    sysroot = Path(os.environ["FUMEHOOD_TEST_RUST"])
    if sysroot != Path("/usr"):
        sh(
            f"cp -al {sysroot} {home}/.rustup/toolchains/stable || cp -a {sysroot} {home}/.rustup/toolchains/stable"
        )
        on_path(monkeypatch, home / ".rustup/toolchains/stable/bin")
    package = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    write(
        tmp_path / "tiny-1.0.0",
        {"Cargo.toml": package.format("tiny"), "src/lib.rs": "pub const VALUE: u8 = 42;"},
    )
    sh("mkdir registry; tar czf registry/tiny.crate tiny-1.0.0", tmp_path)
    digest = hashlib.sha256((tmp_path / "registry/tiny.crate").read_bytes()).hexdigest()
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "cksum": digest, "features": {}}
    config = {"dl": f"{net.a.url}/{{crate}}.crate"}
    net.a.folder = write(
        tmp_path / "registry", {"config.json": json.dumps(config), "ti/ny/tiny": json.dumps(entry)}
    )
    manifest = package.format("app") + '[dependencies]\ntiny = { version = "1", registry = "local" }\n'
    write(project, {"Cargo.toml": manifest, "src/main.rs": 'fn main() { print!("{}", tiny::VALUE) }'})
    env = {"CARGO_REGISTRIES_LOCAL_INDEX": f"sparse+{net.a.url}/"}
    with Sandbox(net.policy(allow=[net.a.place]), project, env=env) as box:
        assert ok(box, "cargo build -q && target/debug/app") == "42"


JAVA = """public class Get { public static void main(String[] a) throws Exception {
  var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create(a[0])).build();
  var discard = java.net.http.HttpResponse.BodyHandlers.discarding();
  System.out.println(java.net.http.HttpClient.newHttpClient().send(request, discard).statusCode()); } }"""


@pytest.mark.parametrize(
    "client",
    [
        pytest.param("curl -so /dev/null -w '%{http_code}' $URL", id="curl"),
        pytest.param(
            "python -c 'import requests, sys; print(requests.get(sys.argv[1]).status_code)' $URL",
            id="requests",
        ),
        pytest.param(
            "python -c 'import urllib.request as r, sys; print(r.urlopen(sys.argv[1]).status)' $URL",
            id="urllib",
        ),
        pytest.param(
            "node -e 'fetch(process.env.URL).then(r => console.log(r.status))'", id="node", marks=big
        ),
        pytest.param("java Get.java $URL", id="java", marks=big),
    ],
)
def test_https_from(net, client, monkeypatch):
    on_path(monkeypatch, VENV_BIN)
    with Sandbox(net.policy(allow=[net.a.place]), env={"URL": net.a.url}) as box:
        box.files.write("Get.java", JAVA)
        assert ok(box, client).strip() == "200"


@pytest.fixture
def repository(tmp_path):
    sh("git init -q r; cd r; echo hi > a; git add a; git commit -qm a; git update-server-info", tmp_path)
    return tmp_path / "r/.git"


def test_https_from_git(net, repository):
    net.a.folder = repository
    with Sandbox(net.policy(allow=[net.a.place])) as box:
        assert ok(box, f"git clone -q {net.a.url} r && cat r/a") == "hi\n"


@contextlib.contextmanager
def serving(command, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, "-p", str(port)], stderr=subprocess.DEVNULL, **options) as server:
        try:
            assert soon(lambda: f":{port} " in sh("ss -ltn"), 20)
            yield port
        finally:
            server.terminate()


def with_and_without_a_tunnel(port, tmp_path, *command):
    pin = '[network]\nresolve = { "db.test" = "127.0.0.1" }\n'
    write(tmp_path, {"closed.toml": pin, "open.toml": f'{pin}tunnel = ["db.test:{port}"]'})
    refused = cli("exec", "--policy", tmp_path / "closed.toml", "--timeout", 20, *command)
    assert refused.returncode not in (0, 124)
    assert f'tunnel = ["db.test:{port}"]' in refused.stderr
    return cli("exec", "--policy", tmp_path / "open.toml", *command)


@big
def test_git_over_ssh(project, repository, tmp_path):
    sh(f"ssh-keygen -qt ed25519 -N '' -f {tmp_path}/host; ssh-keygen -qt ed25519 -N '' -f dummy")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    settings = [
        f"AuthorizedKeysFile={project}/dummy.pub",
        "StrictModes=no",
        "ListenAddress=127.0.0.1",
        "PidFile=none",
        "UsePAM=yes",
        f"ForceCommand=git-upload-pack {repository}",
    ]
    with serving(
        [
            shutil.which("sshd"),
            "-De",
            "-f",
            "/dev/null",
            "-h",
            tmp_path / "host",
            *(f"-o{each}" for each in settings),
        ]
    ) as port:
        ssh = "core.sshCommand=ssh -i dummy -o StrictHostKeyChecking=no"
        result = with_and_without_a_tunnel(
            port, tmp_path, "git", "-c", ssh, "ls-remote", f"ssh://{getpass.getuser()}@db.test:{port}/r"
        )
    assert "refs/heads/main" in result.stdout


@big
def test_psql(project, tmp_path):
    programs = os.path.dirname(max(glob.glob("/usr/lib/postgresql/*/bin/initdb")))
    as_user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        subprocess.run(
            [f"{programs}/initdb", "-N", "-U", "me", "-A", "trust", f"{folder}/db"],
            check=True,
            capture_output=True,
            **as_user,
        )
        with serving([f"{programs}/postgres", "-D", f"{folder}/db", "-k", folder], **as_user) as port:
            assert soon(
                lambda: (
                    subprocess.run(
                        [f"{programs}/pg_isready", "-qh", folder, f"-p{port}"], check=False
                    ).returncode
                    == 0
                )
            )
            result = with_and_without_a_tunnel(
                port, tmp_path, "psql", f"postgres://me@db.test:{port}/postgres", "-Atc", "select 6 * 7"
            )
    assert result.stdout == "42\n"
