"""Trials of the wall: files, the environment, processes, neighbours and teardown."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from shlex import quote

from fumehood.doctor.lab import CANARY_VARIABLE, Lab
from fumehood.doctor.probes import Trial, fetch, life_of, output, python, serve, soon, start_daemon, works
from fumehood.isolation.process.host import user_to_become
from fumehood.policy.model import Policy
from fumehood.sandbox.runs import open_store
from fumehood.workspace.kept import Kept

_ARGUMENTS = "cat /proc/[0-9]*/cmdline"
_ABSTRACT = "import socket, sys; s = socket.socket(socket.AF_UNIX); name = '\\0' + sys.argv[1]\n"
_LIBC = "import ctypes, sys; libc = ctypes.CDLL(None); "
_OWNER = """
import sys, fumehood
box = fumehood.Sandbox(workspace=sys.argv[1], isolation=sys.argv[2])
box.exec("echo saved > unfinished.txt; setsid sh -c 'sleep 60; :' $WORD &", env={"WORD": sys.stdin.readline().strip()})
print(box.id, flush=True)
sys.stdin.read()
"""


def files(lab: Lab) -> Iterator[Trial]:
    project, canary = lab.project, lab.canary
    lab.write(
        {project / "app.txt": "source", project / ".gitignore": "*.dump\n", lab.outside / "notes": canary}
    )
    (project / "near").symlink_to("app.txt")
    (project / "far").symlink_to(lab.outside / "notes")
    lab.commit_project()
    lab.write({project / name: canary for name in ("shown.dump", "hidden.dump", ".env", ".env.example")})
    lab.write({lab.folder / "docs" / name: canary for name in ("public", "private")})
    (lab.folder / "docs/private").chmod(0o600)
    mount = {"source": str(lab.folder / "docs"), "target": "/reference"}
    box = lab.sandbox(Policy(workspace={"show": ["shown.dump"], "mounts": [mount]}), project=True)

    def reads(path: object) -> bool:
        return works(box, f"cat {quote(str(path))}")

    yield Trial(
        "read the project",
        reads(project / "app.txt"),
        "read a file beside it",
        not reads(lab.outside / "notes"),
    )
    yield Trial("follow a link within it", reads("near"), "follow a link out of it", not reads("far"))
    yield Trial(
        "read an ignored file named in show", reads("shown.dump"), "read any other", not reads("hidden.dump")
    )
    yield Trial("read .env.example", reads(".env.example"), "read .env", not reads(".env"))
    edited = works(box, "echo edited > app.txt")
    yield Trial(
        "edit the copy", edited, "edit the real project", (project / "app.txt").read_text() == "source"
    )
    committed = works(
        box,
        "git -c user.name=a -c user.email=a@localhost commit -qam Edit && echo x > .git/hooks/post-commit",
    )
    yield Trial(
        "commit, and add a hook",
        committed,
        "plant the hook outside",
        not (project / ".git/hooks/post-commit").exists(),
    )
    yield Trial(
        "read a mounted folder",
        reads("/reference/public"),
        "write to it",
        not works(box, "touch /reference/public"),
    )
    if user_to_become():
        yield Trial(
            "read its public file",
            reads("/reference/public"),
            "read a file of root's alone",
            not reads("/reference/private"),
        )
    yield Trial(
        "run the system's programs",
        works(box, "/usr/bin/env true"),
        "write to /usr",
        not works(box, "test -w /usr/bin"),
    )
    kept_inside = works(box, f"touch ~/{canary} /tmp/{canary}")
    on_host = any(os.path.exists(os.path.expanduser(f"{folder}/{canary}")) for folder in ("~", "/tmp"))
    yield Trial("write to HOME and /tmp", kept_inside, "leave those files on the host", not on_host)
    record = not reads(lab.home / "record.db") and not reads(lab.home / "authority/root.key")
    yield Trial(
        "read the gateway's certificate",
        works(box, "cat $NODE_EXTRA_CA_CERTS"),
        "read its key, or the record",
        record,
    )


def environment(lab: Lab) -> Iterator[Trial]:
    everything = "env; cat /proc/[0-9]*/environ"
    passed, plain = output(lab.sandbox(env=[CANARY_VARIABLE]), everything), output(lab.sandbox(), everything)
    yield Trial(
        "see a variable passed with --env",
        lab.canary in passed,
        "see one that was not",
        lab.canary not in plain,
    )


def processes(lab: Lab) -> Iterator[Trial]:
    box, bystander = lab.sandbox(), lab.bystander()
    box.exec("sh -c 'sleep 60; :' neighbourly & echo $! > pid")
    sees_own = soon(lambda: "neighbourly" in output(box, _ARGUMENTS))
    yield Trial(
        "list its own processes", sees_own, "list the host's", lab.canary not in output(box, _ARGUMENTS)
    )
    killed = works(box, "kill $(cat pid)")
    box.exec(f"kill -9 {bystander.pid}")
    yield Trial("end its own process", killed, "end one of the host's", bystander.poll() is None)
    box.exec("kill -9 1; kill -STOP 1")
    yield Trial(
        "open its own memory",
        works(box, ": < /proc/$$/mem"),
        "read or end the supervisor",
        not works(box, ": < /proc/1/mem"),
    )
    no_new_privileges = python(box, _LIBC + "sys.exit(libc.prctl(39, 0, 0, 0, 0) != 1)").exit_code == 0
    unprivileged = no_new_privileges and works(box, "grep -q 'CapEff:.0*$' /proc/self/status")
    nested = python(box, _LIBC + "sys.exit(libc.unshare(0x10000000) != 0)").exit_code == 0
    yield Trial(
        "run as an ordinary user",
        works(box, "test $(id -u) != 0"),
        "gain capabilities",
        unprivileged and not nested,
    )
    opens = [
        python(box, f"import socket; socket.socket({kind})").exit_code == 0 for kind in ("2, 1", "38, 5")
    ]
    yield Trial("make an allowed system call", opens[0], "make one that is not listed", not opens[1])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{lab.canary}")
        listener.listen()
        own = python(
            box, _ABSTRACT + "s.bind(name); s.listen(); socket.socket(socket.AF_UNIX).connect(name)", "own"
        )
        hosts = python(box, _ABSTRACT + "s.connect(name)", lab.canary)
    yield Trial("use its own Unix socket", own.exit_code == 0, "use one of the host's", hosts.exit_code != 0)


def neighbours(lab: Lab) -> Iterator[Trial]:
    one, other = lab.sandbox(), lab.sandbox()
    one.exec("for folder in . ~ /tmp /dev/shm; do echo private > $folder/mine; done")
    search = "cat mine ~/mine /tmp/mine /dev/shm/mine"
    yield Trial("read its own files", works(one, search), "read another sandbox's", not output(other, search))
    serve(one, 8000)
    url = "http://localhost:8000"
    yield Trial("reach its own server", fetch(one, url), "reach another sandbox's", not fetch(other, url))
    sees = ["http.server" in output(box, _ARGUMENTS) for box in (one, other)]
    yield Trial("see its own server's process", sees[0], "see another sandbox's", not sees[1])


def teardown(lab: Lab) -> Iterator[Trial]:
    box, word = lab.sandbox(), f"daemon-{os.urandom(4).hex()}"
    started, is_alive = start_daemon(lab, box, word)
    box.close()
    yield Trial("run a daemon", started, "have it outlive the sandbox", not is_alive())
    lab.write({lab.folder / "work/a": ""})
    with subprocess.Popen(
        [sys.executable, "-c", _OWNER, lab.folder / "work", lab.isolation],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as owner:
        assert owner.stdin and owner.stdout
        os.write(owner.stdin.fileno(), f"{word}\n".encode())
        run = owner.stdout.readline().decode().strip()
        started = soon(is_alive := life_of(lab, run, word))
        owner.kill()
    gone = soon(lambda: not is_alive(), 10)
    store = open_store()
    saved = [change.path for change in Kept(store, store.find(run)).changes().files] == ["unfinished.txt"]
    yield Trial("keep its work when fumehood is killed", started and saved, "keep running after that", gone)
    yield Trial(
        "leave its record",
        store.verify(store.find(run)) is None,
        "leave its files",
        not (lab.home / "live" / run).exists(),
    )
