"""Seconds for `diff`, `apply` and `apply --undo` from the command line, on small and large changes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fumehood import Sandbox

FILES = 5000
CASES = {
    "one edit": "echo more >> src/0",
    "one commit": "echo more >> src/0; git commit -qam work",
    "200 commits": "for n in $(seq 200); do echo more >> src/$n; git commit -qm work src/$n; done",
    "5,000 edits": "sed -i 1s/line/edit/ src/*",
    "5,000 edited renames": "mv src lib; sed -i 1s/line/edit/ lib/*",
    "a 20 MB binary": "head -c 20000000 /dev/urandom > blob",
}


def seconds(*arguments: str) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fumehood", *arguments], capture_output=True, check=True)
    return f"{time.perf_counter() - start:.2f}"


with tempfile.TemporaryDirectory() as top:
    os.environ["FUMEHOOD_HOME"] = f"{top}/state"
    project = Path(top, "project")
    (project / "src").mkdir(parents=True)
    for number in range(FILES):
        (project / f"src/{number}").write_text("".join(f"line {at} of {number}\n" for at in range(50)))
    setup = "git init -q; git config user.name a; git config user.email a@a.test; git add -A; git commit -qm start"
    subprocess.run(setup, shell=True, cwd=project, check=True)
    print("| Change | diff | apply | undo |\n|---|---|---|---|")
    for name, command in CASES.items():
        with Sandbox(workspace=project) as box:
            assert box.exec(command).exit_code == 0
        times = seconds("diff", box.id), seconds("apply", box.id), seconds("apply", "--undo", box.id)
        print(f"| {name} | {' | '.join(times)} |", flush=True)
