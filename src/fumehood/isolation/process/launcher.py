"""What a freshly cloned child does before it becomes bubblewrap. Runs in the keeper's interpreter.

It owns new user, mount, process and network namespaces, and is the first process of them: when it ends,
the kernel ends everything below it, whatever the sandbox has done. bubblewrap nests the sandbox within.
"""

import fcntl
import os

from fumehood.guest import loopback
from fumehood.isolation.process import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

STAGE = "/dev/pts"  # always there, and never itself the source of a mount
SECCOMP_FD = 5
ATTACHED = "attached"
WHOLE = ".whole"  # ends the name of a file beside a folder of writes that holds the whole tree


def launch(plan: dict[str, Any], door: int, errors: int, trees: dict[int, int]) -> NoReturn:
    """`trees` holds, by their place in the plan, the sources whose owners the keeper has mapped."""
    os.dup2(errors, 2)
    for path in plan["join"]:
        syscalls.write(path, "0")
    if plan["cpus"]:
        os.sched_setaffinity(0, plan["cpus"])
    syscalls.mount("none", "/", flags=syscalls.RECURSIVE | syscalls.PRIVATE)
    syscalls.mount("proc", "/proc", "proc", syscalls.NO_SUID | syscalls.NO_DEVICES | syscalls.NO_EXEC)
    resets = loopback.configure()
    syscalls.mount("tmpfs", STAGE, "tmpfs", options="mode=755,size=64k")
    for number, step in enumerate(plan["stage"]):
        _stage(step, f"{STAGE}/{number}", trees.get(number), plan["drop_to"])
    seccomp = os.open(plan["seccomp"], os.O_RDONLY)
    program = os.open(plan["argv"][0], os.O_RDONLY)
    if plan["drop_to"]:
        os.setgroups([])
        os.setresgid(*[plan["drop_to"]] * 3)
        os.setresuid(*[plan["drop_to"]] * 3)
    kept = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for fd in (door, resets, seccomp, program)]
    for target, fd in zip((3, 4, SECCOMP_FD, 6), kept, strict=True):
        os.dup2(fd, target)
    # By descriptor, because the user that we have become may not be able to follow its path.
    os.set_inheritable(6, os.pread(6, 2, 0) == b"#!")  # a wrapper script's interpreter must open it again
    os.execve(6, plan["argv"], {})


def attach(plan: dict[str, Any], launcher: int, errors: int, trees: dict[int, int]) -> NoReturn:
    """Stage one more layer beside a running launcher, and move it into its sandbox."""
    syscalls.join(launcher, syscalls.NEW_USERS | syscalls.NEW_MOUNTS | syscalls.NEW_PIDS)
    if child := syscalls.clone(0):  # only a child is in the process namespace, and so in its /proc
        os.waitpid(child, 0)
        os._exit(0)
    _stage(plan["stage"][0], place := f"{STAGE}/late-{os.urandom(4).hex()}", trees.get(0), plan["drop_to"])
    tree = syscalls.open_tree(place)
    with open("/proc/1/task/1/children") as children:
        sandbox = os.open(f"/proc/{children.read().split()[0]}/ns/mnt", os.O_RDONLY)
    syscalls.join(sandbox, syscalls.NEW_MOUNTS)  # from here on, every path is the sandbox's: import nothing
    syscalls.attach_tree(tree, plan["attach_at"])
    os.write(errors, ATTACHED.encode())
    os._exit(0)


def _stage(step: dict[str, Any], place: str, tree: int | None, drop_to: int) -> None:
    """Put a source where bubblewrap can reach it, even as a user who cannot enter the folders above it."""
    if os.path.isdir(step["source"]):
        os.mkdir(place)
    else:
        os.mknod(place)
    if tree is not None:
        syscalls.attach_tree(tree, place)
    elif not step.get("upper"):
        syscalls.mount(step["source"], place, flags=syscalls.BIND | syscalls.RECURSIVE)
    if not step.get("upper"):
        return None
    is_whole = os.path.exists(step["upper"] + WHOLE)  # from a resumed run: what it lacks was deleted
    # Without mapped owners, a layer of root's files could not be written to.
    if not is_whole and (tree is not None or not drop_to):
        try:
            return _overlay(step["source"] if tree is None else place, step["upper"], step["work"], place)
        except OSError:
            pass  # as in a container, whose own disk is an overlay already
    if not is_whole:
        _copy(step["source"], step["upper"], drop_to)
        os.mknod(step["upper"] + WHOLE)
    return syscalls.mount(step["upper"], place, flags=syscalls.BIND)


def _overlay(lower: str, upper: str, work: str, place: str) -> None:
    # By descriptor, since options cannot hold every path. Volatile spares a sync of the disk at the end.
    fds = [os.open(path, os.O_PATH) for path in (lower, upper, work)]
    folders = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*fds)
    try:
        syscalls.mount("overlay", place, "overlay", options=f"{folders},userxattr,volatile")
    finally:
        for fd in fds:
            os.close(fd)


def _copy(source: str, target: str, owner: int) -> None:
    commands = [["cp", "-RPTu", "--reflink=auto", "--preserve=mode,timestamps", "--", source, target]]
    if owner:
        commands.append(["chown", "-hRP", f"{owner}:{owner}", "--", target])
    for command in commands:
        if os.waitpid(os.posix_spawnp(command[0], command, {}), 0)[1]:
            raise OSError(0, f"copy {source}")
