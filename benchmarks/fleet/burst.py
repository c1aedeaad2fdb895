"""Asks a fleet for many sandboxes at one moment, holds them all, and works out what 100,000 would need."""

import asyncio
import math
import os
import re
import sys
import time

from support.cluster import HERE, Cluster, listens, read, until

HEAD, WORKERS = "10.77.0.2", ("10.77.0.3", "10.77.0.4")
LIMIT_MIB, REST_SECONDS, MOST_SECONDS = 128, 10, 100
GOAL, FOR_A_NODE, LIFE_SECONDS = 100_000, 250, 600


def cpu_of(pids):
    """With that of their children that have ended."""
    stats = (read(f"/proc/{pid}/stat").rpartition(")")[2].split() for pid in pids)
    return sum(int(ticks) for each in stats for ticks in each[11:15]) / os.sysconf("SC_CLK_TCK")


def memory_of(pids):
    sizes = (re.search(r"Pss:\s+(\d+)", read(f"/proc/{pid}/smaps_rollup")) for pid in pids)
    return sum(int(each[1]) for each in sizes if each) / 1024


def spread(name, seconds):
    ranked = sorted(seconds)
    p50, p99 = (ranked[math.ceil(share * len(ranked)) - 1] * 1000 for share in (0.5, 0.99))
    print(f"{name}: p50 {p50:,.0f} ms, p99 {p99:,.0f} ms")


async def start(fleet, boxes):
    began = time.monotonic()
    boxes.append(box := fleet.async_sandbox(memory=f"{LIMIT_MIB}MiB"))
    await box.start()
    assert (await box.exec("echo up")).stdout == "up\n"
    return time.monotonic() - began


async def measure(fleet, count, parts):
    def used(how):
        return {name: how(pids()) for name, pids in parts.items()}

    async def cpu_during(work):
        before, began = used(cpu_of), time.monotonic()
        result = await work
        seconds = time.monotonic() - began
        return result, seconds, {name: value - before[name] for name, value in used(cpu_of).items()}

    first = []
    while len({box.node for box in first}) < len(WORKERS) and len(first) < 12:  # each node's process starts
        await start(fleet, first)
    await asyncio.gather(*(box.close() for box in first))
    lone, alone = [], []
    for _ in range(10):
        alone.append(await start(fleet, lone))
        await lone[-1].close()
    *_, empty = await cpu_during(asyncio.sleep(REST_SECONDS))
    memory_before, boxes = used(memory_of), []

    burst = asyncio.gather(*(start(fleet, boxes) for _ in range(count)))
    waits, seconds, starting = await cpu_during(asyncio.wait_for(burst, MOST_SECONDS))
    *_, holding = await cpu_during(asyncio.sleep(REST_SECONDS))
    memory = {name: (value - memory_before[name]) / count for name, value in used(memory_of).items()}
    answers = await asyncio.gather(*(box.exec("echo still") for box in boxes))
    assert all(each.stdout == "still\n" for each in answers)
    _, closing, ending = await cpu_during(asyncio.gather(*(box.close() for box in boxes)))

    on_each = [sum(box.node == each for box in boxes) for each in WORKERS]
    print(f"{count} sandboxes at once, {on_each} on the workers; all share {os.cpu_count()} cores")
    print(f"starts per second: {count / seconds:.1f}; ends per second: {count / closing:.1f}")
    spread("queueing for Ray's placement, in the burst", [box.queued for box in boxes])
    spread("from asking to the first command's answer, in the burst", waits)
    spread("queueing for Ray's placement, one at a time", [box.queued for box in lone])
    spread("from asking to the first command's answer, one at a time", alone)
    print("\n| For each sandbox | Memory, MiB | CPU to start and end, ms | CPU while idle, ms a second |")
    print("|---|---|---|---|")
    anyway = {name: empty[name] / REST_SECONDS * (seconds + closing) for name in parts}
    turn = {name: max(starting[name] + ending[name] - anyway[name], 0) / count for name in parts}
    idle = {name: max(holding[name] - empty[name], 0) / REST_SECONDS / count for name in parts}
    for name in parts:
        print(f"| {name} | {memory[name]:.3f} | {turn[name] * 1000:.1f} | {idle[name] * 1000:.3f} |")

    rate = GOAL / LIFE_SECONDS
    print(f"\nEstimate for {GOAL:,} that live {LIFE_SECONDS} s each: {rate:.0f} starts a second,", end=" ")
    print(f"{GOAL // FOR_A_NODE} workers of {FOR_A_NODE}\n\n| In all | Memory, GiB | Cores |\n|---|---|---|")
    for name in parts:
        print(
            f"| {name} | {memory[name] * GOAL / 1024:,.1f} | {turn[name] * rate + idle[name] * GOAL:,.1f} |"
        )


def main(count):
    with Cluster() as cluster:
        head = cluster.node(HEAD)
        until(lambda: listens(HEAD, 6379))
        each = count // len(WORKERS) + 1
        room = (f"--sandboxes={each}", f"--memory={each * LIMIT_MIB}MiB", f"--cpus={each // 100 + 1}")
        workers = [cluster.node(address, *room) for address in WORKERS]
        for machine in (cluster.node(HERE, "--sandboxes=0"), head, *workers):
            machine.wait_for("Ray runtime started")
        from fumehood.fleet import Fleet

        parts = {
            "Head": head.processes,
            "Workers": lambda: [pid for worker in workers for pid in worker.processes()],
            "Owners": lambda: [os.getpid()],
        }
        with Fleet(cluster.address, warm=0) as fleet:
            asyncio.run(measure(fleet, count, parts))


if __name__ == "__main__":
    main(min(int(sys.argv[1]), 2000) if sys.argv[1:] else 500)
