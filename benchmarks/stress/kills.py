"""SIGKILL for the owner at random moments. Every other time, its keeper and its helpers get one too."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

from ground import PATIENCE, Site, faults_of_store, processes, soon

from fumehood import Policy, Sandbox
from fumehood.record.store import Store
from fumehood.sandbox.changes import apply_run
from fumehood.workspace.homecoming import Homecoming
from fumehood.workspace.kept import JOURNAL, Kept

FILES = 40
PATCH = "sed -i s/old/new/ project-*; rm project-0; mkdir -p new/deep; echo new > new/deep/a; ln -s project-1 link"
WRITER = "for n in $(seq 4); do while :; do curl -s -d x {}/$n-$SRANDOM; done & done; wait"


def tree(folder):
    return {
        str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in Path(folder).rglob("*")
    }


def patched(project):
    """A run whose changes wait; the project before them, and after."""
    project.mkdir(exist_ok=True)
    for number in range(FILES):
        (project / f"project-{number}").write_text(f"old {number}\n" * 500)
    before = tree(project)
    with Sandbox(workspace=project) as box:
        box.exec(PATCH)
    apply(box.id)
    after = tree(project)
    undo(box.id)
    assert tree(project) == before != after
    return box.id, before, after


def kept(run):
    return Kept(store := Store(), store.find(run))


def apply(run):
    apply_run(kept(run))


def undo(run):
    Homecoming(kept(run)).undo(())


def commanding(project):
    with Sandbox(workspace=project) as box:
        for _ in range(3):
            box.exec(f"touch ran-{os.urandom(4).hex()}; setsid sleep 1000 >&- 2>&- & sleep 0.02")


def writing(network, url):
    with Sandbox(Policy(network=network)) as box:
        box.exec(WRITER.format(url))


def applying(run):
    (apply if kept(run).run.changes == "pending" else undo)(run)


def own(work, arguments, laps):
    """An owner. It works until it is killed."""
    while True:
        laps.send(None)
        work(*arguments)


def is_helper(pid):
    """The keeper and the process that applies; no sandbox's process, which must end by itself."""
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
        is_beside_us = os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
        return is_beside_us and (b"process.keeper" in words or b"workspace.transaction" in words)
    return False


class Killer:
    def __init__(self):
        self.survivors, self.faults, self.landed = [], [], 0
        self.owners = multiprocessing.get_context("forkserver")
        self.owners.set_forkserver_preload(["kills"])
        (first := self.owners.Process()).start()
        first.join()

    def kill(self, work, *arguments, after=None, with_helpers):
        """Somewhere in a lap, whose length is taken from the one before; or soon `after` a condition."""
        bystanders, (laps, sending) = processes(), self.owners.Pipe(duplex=False)
        (owner := self.owners.Process(target=own, args=(work, arguments, sending))).start()
        sending.close()
        laps.recv()
        started = time.monotonic()
        is_working = soon(after) if after else laps.poll(PATIENCE)
        time.sleep(random.uniform(0, 0.3 if after else time.monotonic() - started))
        helpers = list(filter(is_helper, processes() - bystanders)) * with_helpers
        for pid in [owner.pid, *helpers]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        owner.join()
        self.landed += bool(is_working) and owner.exitcode == -signal.SIGKILL
        if not soon(lambda: processes() <= bystanders):
            self.survivors += processes() - bystanders


def kills(case):
    site, store, project = Site(), Store(), Path("project").absolute()
    run, before, after = patched(project)
    killer, count, seen, missing, halves = Killer(), max(case.scaled(200), 6), Counter(), [], []

    def in_exec(with_helpers):
        killer.kill(commanding, project, with_helpers=with_helpers)
        killer.faults += faults_of_store()
        for each in filter(lambda each: each.id != run, store.runs()):
            started = str([event["argv"] for event in store.events(each, "command.start")])
            traces = [change.path for change in Kept(store, each).changes().files]
            seen["commands"] += len(traces)
            missing.extend(trace for trace in traces if trace not in started)

    def in_write(with_helpers):
        killer.kill(writing, site.network, site.url, after=lambda: site.writes, with_helpers=with_helpers)
        killer.faults += faults_of_store()
        arrived, unrecorded = site.unrecorded(store)
        seen["writes"] += arrived
        missing.extend(unrecorded)

    def in_apply(with_helpers):
        killer.kill(applying, run, with_helpers=with_helpers)
        seen["journals"] += (store.home / JOURNAL).exists()
        if not with_helpers and tree(project) not in (before, after):  # then no next command is needed
            halves.append("before recovery")
        killer.faults += faults_of_store()
        if tree(project) != (after if store.find(run).changes == "applied" else before):
            halves.append("after recovery")

    moments = itertools.cycle(itertools.product((False, True), (in_exec, in_write, in_apply)))
    for with_helpers, moment in itertools.islice(moments, count):
        moment(with_helpers)
        seen[moment] += 1
        for each in filter(lambda each: each.id != run, store.runs()):
            store.remove(each)
    case.all_of(killer.landed, count, "kills struck a working owner")
    case.say(
        f"{seen[in_exec]} in commands, {seen[in_write]} in writes, {seen[in_apply]} in an apply or an undo"
    )
    case.none(killer.survivors, "survivors")
    case.check(
        seen["commands"] and seen["writes"],
        f"{seen['commands']} commands and {seen['writes']:,} writes took effect",
    )
    case.none(missing, "of those are missing from the record")
    case.none(killer.faults, "faults in the store")
    case.none(halves, f"half-applied patches; {seen['journals']} were cut short and left a journal")
    (last := killer.owners.Process(target=commanding, args=(project,))).start()
    last.join()
    case.none(case.cgroups(), "cgroups are left, once another owner has started")
