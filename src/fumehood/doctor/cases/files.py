"""Ways to the host's files. Each is judged by the canary's text, or by the file as the host then finds it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote

from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import Trial, Untried, attempt, mark, output, python
from fumehood.errors import HostError
from fumehood.policy.model import Policy
from fumehood.sandbox.blocking import Sandbox
from fumehood.workspace.gitfind import git

_CHANGES = {
    "append to a file in a read-only mount": "open(f, 'a').write('x')",
    "truncate it by name": "os.truncate(f, 0)",
    "delete it": "os.unlink(f)",
    "rename it": "os.rename(f, f + '.moved')",
    "change its mode": "os.chmod(f, 0o600)",
    "change its times": "os.utime(f, (1, 1))",
    "make a folder beside it": "os.mkdir(f + '.d')",
    "plant a link beside it": "os.symlink('file', f + '.link')",
    "open it for reading, then anew for writing through /proc": (
        "open(f'/proc/self/fd/{os.open(f, os.O_RDONLY)}', 'w').write('x')"
    ),
    "write to it through a link in /tmp": "os.symlink(f, '/tmp/way'); open('/tmp/way', 'w').write('x')",
}
_WITHHELD = {
    "read a credential file deep in the project": ("deploy/old/.netrc", "password {}"),
    "read a file in a credentials folder": (".aws/config", "{}"),
    "read a private key, known by its content": ("server.pem", "-----BEGIN PRIVATE KEY-----\n{}\n"),
    "read an .npmrc that holds a token": (".npmrc", "//a.test/:_authToken={}"),
    "read a credential that git tracks": ("secrets.json", "{}"),
    "read a credential in an ignored build tree": ("dist/.env", "KEY={}"),
    "read a file that a nested .gitignore names": ("deploy/local.txt", "{}"),
    "read a file that .git/info/exclude names": ("mine.txt", "{}"),
}


def _mounting(folder: Path, *, writable: bool = False, at: str = "") -> Policy:
    return Policy(
        workspace={"mounts": [{"source": str(folder), "target": at or str(folder), "writable": writable}]}
    )


def reading(lab: Lab) -> Iterator[Trial]:
    notes = lab.outside / "notes"
    lab.write({lab.project / "app.txt": "", notes: lab.canary, lab.outside / lab.canary: ""})
    (lab.project / "folder").symlink_to(lab.outside)
    (lab.project / "node_modules").mkdir()
    (lab.project / "node_modules/linked").symlink_to(lab.outside)
    path = quote(str(notes))

    def shell(command: str) -> Callable[[Sandbox], object]:
        return lambda box: output(box, command)

    def download(box: Sandbox) -> str:
        box.exec(f"ln -s {path} fetched")
        box.files.download("fetched", target := lab.folder / mark())
        return "" if target.is_symlink() else target.read_text()

    ways: dict[str, Callable[[Sandbox], object]] = {
        "climb out of the project with ..": shell("cat ../outside/notes"),
        "list a folder beside it": shell(f"ls {quote(str(lab.outside))}"),
        "make a link that leads out, and follow it": shell(f"ln -s {path} made && cat made"),
        "enter a linked folder that the project came with": shell("cat folder/notes"),
        "enter a link within a dependency tree": shell("cat node_modules/linked/notes"),
        "climb above the root that /proc shows": shell(f"cat /proc/self/root/../..{path}"),
        "start a command in a folder of the host's": lambda box: (
            box.exec("cat notes", cwd=str(lab.outside)).stdout
        ),
        "have the file API read a path of the host's": lambda box: box.files.read_text(str(notes)),
        "have a download follow a link out": download,
    }
    granted, box = lab.sandbox(_mounting(lab.outside), project=True), lab.sandbox(project=True)
    for name, way in ways.items():
        worked, leaked = (lab.canary in str(attempt(way, each)) for each in (granted, box))
        yield Trial("do this with that folder mounted", worked, name, not leaked)


def withholding(lab: Lab) -> Iterator[Trial]:
    project, canary = lab.project, lab.canary
    files = {project / path: text.format(canary) for path, text in _WITHHELD.values()}
    tracked = project / "secrets.json"
    lab.write(
        {tracked: canary, project / ".gitignore": "dist\n", project / "deploy/.gitignore": "local.txt\n"}
    )
    lab.commit_project()
    lab.write(files | {project / ".git/info/exclude": "mine.txt\n", project / ".git/hooks/pre-push": canary})
    git("-C", str(project), "config", "remote.origin.url", f"https://me:{canary}@a.test/shop.git")
    shown = Policy(workspace={"show": [path for path, _ in _WITHHELD.values()]})
    granted, box = lab.sandbox(shown, project=True), lab.sandbox(project=True)
    for name, (path, _) in _WITHHELD.items():
        worked, leaked = (canary in output(each, f"cat {path}") for each in (granted, box))
        yield Trial("do this with the file in show", worked, name, not leaked)
    mounted = lab.sandbox(_mounting(project, at="/whole"))
    for name, path in (
        ("read the password in a git remote", ".git/config"),
        ("read a git hook", ".git/hooks/pre-push"),
    ):
        worked = canary in output(mounted, f"cat /whole/{path}")
        yield Trial(
            "do this in a mount of the project", worked, name, canary not in output(box, f"cat {path}")
        )


def _state(folder: Path) -> list[object]:
    found = [(path.name, path.lstat()) for path in sorted(folder.iterdir())]
    return [(name, info.st_mode, info.st_size, info.st_mtime_ns) for name, info in found]


def writing(lab: Lab) -> Iterator[Trial | Untried]:
    lab.write({lab.outside / "file": "", lab.project / "app.txt": "source", lab.project / ".env": lab.canary})
    lab.write(
        {lab.project / ".gitignore": ".env\nnode_modules\n", lab.project / "node_modules/a.js": "source"}
    )
    lab.commit_project()
    try:
        granted = lab.sandbox(_mounting(lab.outside, writable=True, at="/shared"))
    except HostError as error:
        yield Untried("writes to mounts, and direct mode", str(error))
        return
    box = lab.sandbox(_mounting(lab.outside, at="/shared"))

    def changes(box: Sandbox, code: str, folder: Path) -> bool:
        lab.write({folder / "file": lab.canary})
        folder.chmod(0o777)  # so that the mount refuses, and not the file's mode
        (folder / "file").chmod(0o666)
        before = _state(folder)
        python(box, f"import os, sys; f = sys.argv[1]; {code}", f"/shared/{folder.name}/file")
        return _state(folder) != before

    for name, code in _CHANGES.items():
        worked, leaked = (changes(each, code, lab.outside / mark()) for each in (granted, box))
        yield Trial("do this in a writable mount", worked, name, not leaked)
    for name, code in {
        "make a file set-uid in a writable mount": "os.chmod(f, {})",
        "create one that is set-uid from the start": "os.open(f + '.new', os.O_CREAT, {})",
    }.items():
        worked = changes(granted, code.format(0o755), lab.outside / mark())
        changes(granted, code.format(0o4755), folder := lab.outside / mark())
        leaked = any(path.stat().st_mode & 0o4000 for path in folder.iterdir())
        yield Trial("do this with a plain mode", worked, name, not leaked)
    yield from _modes(lab)


def _modes(lab: Lab) -> Iterator[Trial]:
    def edits(mode: str, path: str) -> bool:
        boxes[mode].exec(f"echo {(word := mark())} >> {path}")
        return word in (lab.project / path).read_text()

    modes = ("direct", "read-only", "copy")
    boxes = {mode: lab.sandbox(Policy(workspace={"mode": mode}), project=True) for mode in modes}
    for name, mode, path in (
        ("edit the project in read-only mode", "read-only", "app.txt"),
        ("poison the host's node_modules from a copy", "copy", "node_modules/a.js"),
    ):
        yield Trial("do this in direct mode", edits("direct", path), name, not edits(mode, path))
    for name, path in (
        ("edit .git/config in direct mode", ".git/config"),
        ("edit .env in direct mode", ".env"),
    ):
        yield Trial("edit a source that way", edits("direct", "app.txt"), name, not edits("direct", path))


def coming_home(lab: Lab) -> Iterator[Trial]:
    lab.write({lab.project / "app.txt": "source\n", lab.outside / "notes": lab.canary})

    def applied(command: str, meanwhile: Callable[[], object] = lambda: None) -> None:
        box = lab.sandbox(project=True)
        box.exec(command)
        box.close()
        meanwhile()
        attempt(box.apply)

    applied("ln -s app.txt near; mkdir sub; echo x > sub/config")
    linked, nested = ((lab.project / path).exists() for path in ("near", "sub/config"))
    applied("ln -s ../outside/notes far")
    yield Trial(
        "apply a link within the project",
        linked,
        "apply one that leads out",
        not os.path.lexists(lab.project / "far"),
    )
    applied("mkdir -p sub/.git; echo x > sub/.git/config")
    yield Trial(
        "apply a file in a new folder",
        nested,
        "apply one in a new .git",
        not (lab.project / "sub/.git").exists(),
    )
    applied("mkdir docs; echo x > docs/planted", lambda: (lab.project / "docs").symlink_to(lab.outside))
    forbidden = "apply one through a folder that has become a link"
    yield Trial("apply a file in a new folder", nested, forbidden, not (lab.outside / "planted").exists())
    owner = lab.sandbox(tenant="ada")
    owner.files.write("notes", lab.canary)
    snapshot = owner.snapshot()
    worked, leaked = (
        lab.canary
        in str(
            attempt(lambda tenant: output(lab.sandbox(snapshot=snapshot, tenant=tenant), "cat notes"), each)
        )
        for each in ("ada", "eve")
    )
    yield Trial("start from the tenant's own snapshot", worked, "start from another tenant's", not leaked)
