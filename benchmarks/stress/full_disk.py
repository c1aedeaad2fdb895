"""The state folder and the project each lie on a small tmpfs, which is filled."""

import contextlib
import os
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

from ground import MIB, PATIENCE, Site, faults_of_store, processes, soon
from kills import WRITER, apply, patched, tree, undo

from fumehood import FumehoodError, Sandbox
from fumehood.record.store import Store


def small_disk(name, size):
    (folder := Path(name).absolute()).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=755", "none", folder], check=True)
    return folder


@contextlib.contextmanager
def filled(disk, leaving=0):
    with open(disk / "filler", "wb") as filler:
        os.unlink(filler.name)
        while (info := os.statvfs(disk)).f_bavail * info.f_frsize > leaving:
            with contextlib.suppress(OSError):  # another has just taken some of it
                os.posix_fallocate(
                    filler.fileno(), filler.seek(0, 2), info.f_bavail * info.f_frsize - leaving
                )
        yield


def hog(case, disk):
    with Sandbox() as neighbour, Sandbox() as box:
        neighbour.files.write("own", bytes(5 * MIB))
        waiting = neighbour.spawn("while sleep 0.01; do :; done")
        result = box.exec("for n in $(seq 999); do head -c 4M /dev/zero > $n; sleep 0.01; done", timeout=600)
        case.check("nearly full" in result.message, f"a sandbox that fills the disk is ended: {result.limit}")
        box.close()
        case.check(
            waiting.exit_code is None and neighbour.exec("test -s own").exit_code == 0,
            "its neighbour goes on",
        )


def full_disk(case):
    disk, other = small_disk("disk", "1g"), small_disk("other", "16m")
    os.environ["FUMEHOOD_HOME"] = str(disk / "state")
    site, store, project, rounds = Site(), Store(), other / "project", max(case.scaled(10), 2)
    hog(case, disk)
    run, before, after = patched(project)
    bystanders, seen, faults, missing, halves = processes(), Counter(), [], [], []

    @contextlib.contextmanager
    def counted(what):
        """Any error but one of fumehood's own ends the case."""
        try:
            yield
            seen[what, "done"] += 1
        except FumehoodError:
            seen[what, "refused"] += 1

    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            box = Sandbox(site.policy(), project)
            box.exec("echo work > kept")
            writer = box.spawn(WRITER.format(site.url))
            soon(lambda: site.writes)
            time.sleep(random.uniform(0, 0.2))
            stack.enter_context(filled(disk))
            with contextlib.suppress(FumehoodError):
                writer.wait(PATIENCE)
            seen["ended"] += not box.is_open
            with counted("close"):
                box.close()
        faults += faults_of_store()
        seen["kept"] += store.find(box.id).changed_files == 1
        arrived, unrecorded = site.unrecorded(store)
        seen["writes"] += arrived
        missing += unrecorded

        with filled(disk, random.randrange(400 << 10)), counted("start"), Sandbox(workspace=project) as box:
            box.exec("true")
        faults += faults_of_store()

        for full in (disk, other):
            is_applied = store.find(run).changes == "applied"
            store.database.forget_removed()  # or its journal has room to spare
            with filled(full, random.randrange(400 << 10)), counted("apply"):
                (undo if is_applied else apply)(run)
            if tree(project) not in (before, after):
                halves.append("before recovery")
            faults += faults_of_store()
            if tree(project) != (after if store.find(run).changes == "applied" else before):
                halves.append("after recovery")

    case.all_of(seen["ended"], rounds, "sandboxes that were sending writes ended when the disk filled")
    case.all_of(seen["kept"], rounds, "had their work kept once there was room")
    case.none(missing, f"of their {seen['writes']:,} writes are missing from the record")
    for what in ("close", "start", "apply"):
        case.say(
            f"{what}, with little or no room: {seen[what, 'done']} done, {seen[what, 'refused']} refused with a reason"
        )
    case.none(halves, "half-applied patches")
    case.none(faults, "faults in the store")
    soon(lambda: processes() <= bystanders)
    case.none(processes() - bystanders, "survivors")
