"""Many sandboxes, many browsers and many bytes."""

import gc
import os
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ground import MIB, PATIENCE, Handler, Site, descriptors, faults_of_store, forget_peak, memory, processes

from fumehood import Sandbox
from fumehood.isolation.process import summon

CHECKSUM = """
import sys, zlib
crc = 0
with open(sys.argv[1], "rb") as file:
    while data := file.read(1 << 20):
        crc = zlib.crc32(data, crc)
print(crc)
"""


def each(work, items, at_once=8):
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


def fetches(box, site, path):
    return box.exec(["curl", "-s", site.url + path], timeout=PATIENCE).stdout == path


def alive(case):
    site, count = Site(), case.scaled(1000)
    with Sandbox(site.policy()) as box:
        fetches(box, site, "/")
    before, used, own = case.held(), case.memory_in_all(), memory()

    def start(number):
        box = Sandbox(site.policy())
        box.files.write("own", str(number))
        return box

    def answers(number):
        return boxes[number].exec(f"curl -s {site.url}/$(cat own)", timeout=PATIENCE).stdout == f"/{number}"

    boxes = each(start, range(count))
    case.all_of(sum(each(answers, range(count))), count, "read their own file and fetched a page")
    case.all_of(sum(box.is_open for box in boxes), count, "were alive at once")
    case.say(
        f"{len(processes()):,} processes and {descriptors():,} descriptors in the owner; for each sandbox, "
        f"{(case.memory_in_all() - used) / count:.1f} MiB, of which {(memory() - own) / count:.2f} in the owner"
    )
    each(Sandbox.close, boxes)
    case.leaks_nothing(before)
    case.none(faults_of_store(), "faults in the store")


def churn(case):
    """Every tenth has a project, uses the gateway, and leaves a process running."""
    site, count, project = Site(), case.scaled(10_000), Path("project")
    project.mkdir()
    (project / "file").write_text("old")
    policy = site.policy(record={"keep": {"runs": 20}})  # so that the record is full before the first count

    def cycle(number):
        if number % 10:
            with Sandbox(policy) as box:
                return box.exec(["echo", str(number)], timeout=PATIENCE).stdout == f"{number}\n"
        with Sandbox(policy, project) as box:
            box.spawn("setsid sleep 1000")
            worked = box.exec("echo new > file").exit_code == 0 and fetches(box, site, f"/{number}")
            box.discard()
        return worked

    def measure(numbers):
        """Ends on runs that keep no file, so that the two counts are of the same thing."""
        worked = sum(sum(each(cycle, numbers[at : at + 100])) for at in range(0, len(numbers), 100))
        each(cycle, [1] * 25)
        gc.collect()
        return worked, memory(), memory(pid=summon.keeper()[0]), len(gc.get_objects())

    _, owner, keeper, objects = measure(range(max(count // 30, 20)))
    before = case.held()
    worked, owner_after, keeper_after, objects_after = measure(range(count))
    case.all_of(worked, count, "started, ran a command and ended")
    case.leaks_nothing(before)
    case.check(
        owner_after < owner + 8, f"the owner's memory: {owner:.1f} MiB before, {owner_after:.1f} after"
    )
    case.check(keeper_after < keeper + 1, f"the keeper's: {keeper:.1f} MiB before, {keeper_after:.1f} after")
    case.check(objects_after < objects + 1000, f"Python objects: {objects:,} before, {objects_after:,} after")
    case.none(faults_of_store(), "faults in the store")


class Counter(Handler):
    def page(self):
        click = "this.textContent = 'clicked by ' + localStorage.who"
        return f'<script>localStorage.who ??= "{self.path}."</script><button onclick="{click}">Press</button>'


def browsers(case):
    site, count = Site(Counter), case.scaled(20)

    def start(number):
        box = Sandbox(site.policy())
        return box, box.browser.open(f"{site.url}/{number}")

    def clicks(number):
        page = opened[number][1]
        page.click(page.controls()[0].ref)
        return f"clicked by /{number}." in page.observe().text

    start(0)[0].close()
    before, used = case.held(), case.memory_in_all()
    opened = each(start, range(count), count)
    case.all_of(
        sum(each(clicks, range(count), count)), count, "started together, clicked, and kept their own storage"
    )
    case.say(
        f"{len(processes())} processes; {(case.memory_in_all() - used) / count:.0f} MiB for each sandbox"
    )
    each(Sandbox.close, [box for box, _ in opened])
    case.leaks_nothing(before)


class Blocks(Handler):
    """/N is N MiB, no two of them alike."""

    def do_GET(self):
        count, block, self.server.crc = int(self.path[1:]), bytearray(os.urandom(MIB)), 0
        self.begin(count * MIB)
        for number in range(count):
            block[:8] = number.to_bytes(8)
            self.server.crc = zlib.crc32(block, self.server.crc)
            self.wfile.write(block)


def download(case):
    site, peaks = Site(Blocks, tls=True), []
    with Sandbox(site.policy(), memory="256MiB") as box:
        for size in (64, case.scaled(5 << 10)):
            forget_peak()
            inside = box.exec(f"curl -sSf -o big {site.url}/{size} && python3 -c '{CHECKSUM}' big")
            case.check(
                inside.stdout == f"{site.crc}\n",
                f"{size:,} MiB came whole through inspected TLS{inside.stderr}",
            )
            box.files.download("big", "big")
            outside = subprocess.check_output(["python3", "-c", CHECKSUM, "big"], text=True)
            case.check(outside == f"{site.crc}\n", f"{size:,} MiB came whole out of a sandbox with 256 MiB")
            peaks.append(memory("VmHWM"))
    case.check(peaks[1] < peaks[0] + 16, f"the owner's peak: {peaks[0]:.0f} MiB, then {peaks[1]:.0f}")
