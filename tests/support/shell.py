import json
import subprocess
import sys
import time
from pathlib import Path

from fumehood.record.store import Store

FUMEHOOD = [sys.executable, "-m", "fumehood"]
CANARY = "canary-5f2c9e01d7"


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def tree(folder):
    """Each file's content and executable bit, and each link's target."""
    return {
        str(path.relative_to(folder)): str(path.readlink())
        if path.is_symlink()
        else (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def sh(command, cwd=None):
    result = subprocess.run(["bash", "-ec", command], cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def ok(box, command, **options):
    result = box.exec(command, **{"timeout": 120} | options)
    assert result.exit_code == 0, result.stdout + result.stderr + result.message
    return result.stdout


def cli(*arguments, stdin="", **options):
    command = [*FUMEHOOD, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def events(run, kind=""):
    store = Store()
    return list(store.events(store.find(getattr(run, "id", run)), kind))


def decisions(box, verdict):
    box.refusals()
    return [event for event in events(box, "decision") if event["decision"] == verdict]


def record_text(run):
    return json.dumps(events(run))


def soon(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met
