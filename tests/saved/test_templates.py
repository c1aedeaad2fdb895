"""Templates: built once, from the host's system or an archive."""

import concurrent.futures
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import tarfile

import pytest
from support.servers import python_index
from support.shell import CANARY, cli, ok, sh, write

from fumehood import Policy, PolicyError, Sandbox, SandboxError, WorkspaceError
from fumehood.record.store import Store
from fumehood.saved import archives
from fumehood.saved.trees import Writer


def builds():
    return sum(run.title.startswith("build the template") for run in Store().runs())


def test_set_up_has_its_own_network_runs_once_and_sees_only_its_inputs(project, state, net, tmp_path):
    net.a.folder = python_index(tmp_path / "index")
    write(
        project,
        {"requirements.txt": "freezegun\n", ".venv/pyvenv.cfg": "", ".venv/bin/host": "", "db/a.sql": "1"},
    )
    template = {
        "setup": [
            "ls . db > ~/saw",
            "python3 -m venv .venv",
            f"pip install -qi {net.a.url}/simple -r requirements.txt",
        ],
        "inputs": ["db"],
        "path": [".venv/bin"],
        "env": {"MODE": "dev"},
        "network": {"allow": [net.a.place]},
    }
    policy = net.policy({"template": template})
    for _ in range(2):
        with Sandbox(policy, project) as box:
            ok(
                box,
                f"python -c 'import freezegun' && pip -V && test ! -e .venv/bin/host && ! curl -fs {net.a.url}/simple/",
            )
            assert ok(box, "cat ~/saw; echo $MODE").split() == [
                ".:",
                "db",
                "requirements.txt",
                "db:",
                "a.sql",
                "dev",
            ]
            ok(box, "echo two > app.txt; rm -r .venv/lib/*/site-packages/freezegun")
        assert [each.path for each in box.changes().files] == ["app.txt"]
        write(project, {"app.txt": "edited"})
    with Sandbox(policy, resume=box.id) as box:
        ok(box, "pip -V && ! python -c 'import freezegun'")
    assert builds() == 1


def test_a_changed_input_builds_again_and_many_starts_build_once(project, state):
    policy = Policy(template={"setup": ["cat ./app.txt > made", "cp made ~/made"]})

    def start(_):
        with Sandbox(policy, project) as box:
            return ok(box, "cat made ~/made"), box.changes().files

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(start, range(4))) == [("one\none\n", [])] * 4
    write(project, {"app.txt": "two\n"})
    assert (start(0)[0], builds()) == ("two\ntwo\n", 2)
    write(project, {"made": "a source wins\n"})
    assert start(0)[0] == "a source wins\ntwo\n"


def test_a_failed_set_up_says_why_and_stores_nothing(project, state, net):
    with pytest.raises(SandboxError, match=r"(?s)exit code 22.*403.*\[template.network\]"):
        Sandbox(net.policy({"template": {"setup": [f"curl -fsS {net.a.url}"]}}, allow=[net.a.place]), project)
    assert not net.a.seen and "no templates" in cli("template", "list").stderr
    with pytest.raises(PolicyError, match="matches no file"):
        Sandbox(Policy(template={"inputs": ["nothing"]}), project)
    with pytest.raises(PolicyError, match="readiness"):
        Policy(template={"services": {"web": {"command": "true"}}})
    with pytest.raises(PolicyError, match="read-only"):
        Policy(template={"root_setup": ["true"]})


def test_services_are_ready_at_the_start_after_a_rollback_and_in_a_fork(state):
    services = {
        "first": {"command": "(sleep 0.2; touch /tmp/up) &", "ready": "test -e /tmp/up"},
        "web": {"command": "test -e /tmp/up && python3 -m http.server 8000", "port": 8000},
    }
    with Sandbox(Policy(template={"services": services})) as box:
        ok(box, "curl -f localhost:8000")
        box.rollback(snapshot := box.snapshot())
        ok(box, "curl -f localhost:8000")
    with Sandbox(snapshot=snapshot) as fork:
        ok(fork, "curl -f localhost:8000")
    for service, said in (
        ({"command": "echo oops; exit 3"}, r"exit code 3\n  \| oops"),
        ({"command": "sleep 9"}, "not ready"),
    ):
        with pytest.raises(SandboxError, match=said):
            Sandbox(Policy(template={"services": {"web": service | {"port": 1, "timeout": 1}}}))
    assert builds() == 1


def test_a_template_by_name_and_what_trust_shows(project, state):
    write(
        project,
        {"fumehood.toml": '[template]\nsetup = ["echo hi > ~/made"]\n[template.network]\nallow = ["a.test"]'},
    )
    assert "while it is set up, read from a.test" in cli("template", "build", "dev").stderr
    cli("trust")
    assert "set-up: echo hi" in cli("template", "build", "dev").stderr
    other = write(state.parent / "other", {"a": ""})
    assert cli("exec", "--template", "dev", "sh", "-c", "cat ~/made; touch b", cwd=other).stdout == "hi\n"
    assert cli("exec", "--resume", "last", "sh", "-c", "cat ~/made b", cwd=other).stdout == "hi\n"
    assert json.loads(cli("template", "list", "--json").stdout)[0]["names"] == ["dev"]
    assert cli("template", "rm", "dev").returncode == 0
    assert "no template dev" in cli("exec", "--template", "dev", "true", cwd=other).stderr


def tar(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                member.type, member.linkname = content
            member.size = len(content) if isinstance(content, bytes) else 0
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return data.getvalue()


def image(layers, layout):
    config = json.dumps(
        {"config": {"Env": ["PATH=/opt/bin:/usr/bin:/usr/sbin:/bin:/sbin", "FROM=image"]}}
    ).encode()
    blobs = {}

    def blob(content):
        blobs[f"blobs/sha256/{(digest := hashlib.sha256(content).hexdigest())}"] = content
        return {"digest": f"sha256:{digest}"}

    manifest = {"config": blob(config), "layers": [blob(gzip.compress(layer, 1)) for layer in layers]}
    names = list(blobs)
    index = {
        "manifests": [
            {"digest": "sha256:0", "platform": {"architecture": "other"}},
            blob(json.dumps(manifest).encode()),
        ]
    }
    if layout == "oci":
        return tar([*blobs.items(), ("oci-layout", b"{}"), ("index.json", json.dumps(index).encode())])
    return tar(
        [*blobs.items(), ("manifest.json", json.dumps([{"Config": names[0], "Layers": names[1:]}]).encode())]
    )


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """A few of the host's programs with their libraries, and no Python."""
    root = tmp_path_factory.mktemp("root")
    programs = [shutil.which(name) for name in ["sh", "cat", "ls", "id", "chown", "curl"]]
    for path in {*programs, *re.findall(r"(/\S+) \(0x", sh(f"ldd {' '.join(programs)}"))}:
        os.makedirs(root / os.path.dirname(path)[1:], exist_ok=True)
        shutil.copy(path, root / path[1:])
    write(
        root,
        {"etc/passwd": "root:x:0:0::/:/bin/sh\nother:x:7:7::/:/bin/sh\n", "opt/old/f": "", "opt/gone": ""},
    )
    sh(
        "ln -s usr/bin bin; ln -s /oldroot/tmp run; ln -s ../run/x etc/resolv.conf; tar cf ../root.tar .",
        root,
    )
    return (root.parent / "root.tar").read_bytes()


@pytest.mark.parametrize("layout", ["tar", "oci", "docker"])
def test_an_archive_is_the_whole_system(project, state, net, system, layout):
    top = tar(
        [("opt/.wh.gone", b""), ("opt/old/new", b""), ("opt/old/.wh..wh..opq", b""), ("bin/through", b"link")]
    )
    (project.parent / "base.tar").write_bytes(system if layout == "tar" else image([system, top], layout))
    template = {
        "base": "../base.tar",
        "root_setup": ["id -u > /opt/by; chown other /opt/by"],
        "setup": [f"id -un >> /opt/by; curl -fsS {net.a.url}/built"],
        "network": {"allow": [net.a.place]},
    }
    policy = net.policy({"template": template}, allow=[net.b.place])
    with Sandbox(policy, project) as box:
        assert (
            ok(box, f"cat /opt/by /workspace/app.txt; curl -fs {net.b.url} >/dev/null") == "0\nagent\none\n"
        )
        ok(box, "! command -v python3 && ! chown other /opt/by && echo kept > /usr/kept")
        assert box.python("import ssl; 6 * 7").text == "42"
        if layout != "tar":
            assert ok(box, "ls /opt /opt/old; cat /usr/bin/through; echo $FROM").split() == [
                "/opt:", "by", "old", "/opt/old:", "new", "linkimage",
            ]  # fmt: skip
        snapshot = box.snapshot()
        ok(box, "echo later > /usr/kept")
        box.rollback(snapshot)
    for options in ({"snapshot": snapshot}, {"resume": box.id}):
        with Sandbox(policy, **options) as later:
            assert ok(later, "cat /usr/kept") == "kept\n"
    with Sandbox(policy, project) as fresh:
        ok(fresh, "test ! -e /usr/kept")


def test_an_archive_writes_nothing_outside_its_tree(tmp_path):
    outside = write(tmp_path / "outside", {"key": CANARY})
    members = [("../escaped", b"x"), (f"{outside}/absolute", b"x"), ("a", (tarfile.SYMTYPE, str(outside)))]
    members += [
        ("a/through", b"x"),
        ("b", (tarfile.SYMTYPE, "../outside/key")),
        ("b", b"over"),
        ("c", (tarfile.LNKTYPE, "b")),
    ]
    (tmp_path / "a.tar").write_bytes(tar(members))
    archives.unpack(str(tmp_path / "a.tar"), Writer(tmp_path / "root", 1000))
    assert (os.listdir(outside), (outside / "key").read_text()) == (["key"], CANARY)
    assert (tmp_path / f"root{outside}/through").exists() and (tmp_path / "root/c").read_text() == "over"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"text", "not a whole tar"),
        (tar([("a", bytes(900))])[:800], "not a whole tar"),
        (tar([("oci-layout", b"{}"), ("index.json", b"[")]), "not a whole tar"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (tar([("a", bytes(2000))]), "disk limit"),
        (tar([("a", (tarfile.LNKTYPE, "../../etc/passwd"))]), "hard link"),
        (tar([("a", (tarfile.SYMTYPE, "a")), ("a/b", b"")]), "loop"),
    ],
    ids=range(7),
)
def test_a_bad_archive_names_its_fault(tmp_path, content, said):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(WorkspaceError, match=said):
        archives.unpack(str(tmp_path / "a.tar"), Writer(tmp_path / "root", 1000))


def test_an_input_that_is_saved_during_the_start_is_not_cached_under_the_old_hash(project, state):
    def save(message):
        if message.startswith("building"):
            write(project, {"requirements.txt": "new"})

    policy = Policy(template={"setup": ["cp requirements.txt ~/saw"]})
    write(project, {"requirements.txt": "old"})
    with pytest.raises(WorkspaceError, match="changed while they were read"):
        Sandbox(policy, project, progress=save)
    write(project, {"requirements.txt": "old"})
    with Sandbox(policy, project) as box:
        assert ok(box, "cat ~/saw") == "old"
