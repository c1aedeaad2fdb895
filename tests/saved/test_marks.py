"""Private-data marks stay with the files, whichever sandbox of the job read the data and however it ended."""

import subprocess
import sys

import pytest
from support.shell import cli

from fumehood import Sandbox

KILLED = """
import os, sys
from fumehood import Job, Policy, Sandbox
job, when = Job(), sys.argv[1]
read = lambda moment: when == moment and Sandbox(Policy(workspace={"private": True}), job=job).close()
read("before")
box = Sandbox(workspace=".", named_workspace="w", job=job)
read("after")
print(box.id, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("when", "refused"), [("before", True), ("after", True), ("never", False)])
def test_another_sandboxs_mark_survives_a_kill_and_the_records_removal(state, project, net, when, refused):
    def is_refused(**start):
        with Sandbox(net.policy(allow=[net.a.place]), **start) as box:
            return "private" in box.exec(f"curl -s {net.a.url}").stdout

    run = subprocess.run([sys.executable, "-c", KILLED, when], capture_output=True, text=True).stdout.strip()
    assert is_refused(resume=run) == refused
    assert cli("runs", "rm", run, "--force").returncode == 0
    assert is_refused(named_workspace="w") == refused
