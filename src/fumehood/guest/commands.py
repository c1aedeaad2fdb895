"""Starts commands, and finds everything that each of them started."""

import _socket
import errno
import fcntl
import os
import resource
import struct
import termios

from fumehood.guest import linux, usage
from fumehood.guest.link import Channel, Link, SocketChannel
from fumehood.wire import frames

# Linux ignores RLIMIT_LOCKS but hands it down through fork, exec and setsid, and nobody can raise it.
# Lowered before each spawn, it marks all of a command's descendants, daemons too, with no cgroup.
RLIMIT_LOCKS = 10
_FIRST_MARK = 1 << 40
_HIDING = 0  # the owner of a process whose mark was never given out; it ends with any command
_SIGKILL = 9


class Commands:
    def __init__(self, link: Link, mark: int) -> None:
        self._mark = mark
        self._link = link
        self._home = b"/"
        self._environment: dict[bytes, bytes] = {}
        self._running: dict[int, int] = {}  # pid -> command
        self._terminals: dict[int, int] = {}  # command -> the terminal's master side
        self._marks: list[int] = []  # the commands, in the order of their marks
        self._proc = os.open("/proc", os.O_RDONLY | os.O_DIRECTORY)

    def bind(self, ident: int, home: bytes, processes: bytes, file_size: bytes, *variables: bytes) -> None:
        self._home = home
        self._environment = _parse(variables)
        for kind, wanted in ((resource.RLIMIT_NPROC, processes), (resource.RLIMIT_FSIZE, file_size)):
            hard = resource.getrlimit(kind)[1]
            value = int(wanted) if hard == resource.RLIM_INFINITY else min(int(wanted), hard)
            resource.setrlimit(kind, (value, value))
        self._link.done(ident)

    def spawn(self, ident: int, folder: bytes, *fields: bytes) -> None:
        flags, rows, columns, count = map(int, fields[:4])
        argv = list(fields[4 : 4 + count])
        folder = os.path.normpath(os.path.join(self._home, folder))
        environment = {**self._environment, b"PWD": folder, **_parse(fields[4 + count :])}
        try:
            os.chdir(folder)
        except OSError:
            raise OSError(errno.ENOTDIR, "no such folder") from None
        program = _find(argv[0], environment.get(b"PATH", b""))
        resource.setrlimit(self._mark, (_FIRST_MARK - len(self._marks),) * 2)
        self._marks.append(ident)
        theirs: list[int] = []
        try:
            if flags & frames.TERMINAL:
                actions = self._terminal(ident, rows, columns, theirs)
            else:
                actions = self._pipes(ident, flags, theirs)
            pid = _start(program, argv, environment, actions)
        finally:
            for fd in theirs:
                os.close(fd)
        self._running[pid] = ident
        self._link.done(ident)

    def _pipes(self, ident: int, flags: int, theirs: list[int]) -> list[tuple[int | bytes, int]]:
        stdin, sink = os.pipe() if flags & frames.STDIN else (os.open("/dev/null", os.O_RDONLY), -1)
        out, stdout = os.pipe()
        err, stderr = os.pipe()
        theirs += stdin, stdout, stderr
        if flags & frames.MERGE:
            os.dup2(stdout, stderr, inheritable=False)
        Channel(self._link, ident, out, sink)
        Channel(self._link, ident + frames.STDERR_OFFSET, err)
        if flags & frames.SIDE:
            ours, side = (end.detach() for end in _socket.socketpair())
            theirs += side, os.dup(side)
            SocketChannel(self._link, ident + frames.SIDE_OFFSET, ours)
        return [(fd, target) for target, fd in enumerate(theirs)]

    def _terminal(
        self, ident: int, rows: int, columns: int, theirs: list[int]
    ) -> list[tuple[int | bytes, int]]:
        master, slave = os.openpty()
        theirs.append(slave)
        self._terminals[ident] = master
        _set_size(master, rows, columns)
        Channel(self._link, ident, os.dup(master), os.dup(master))
        # Opened by name after setsid, it becomes the controlling terminal.
        return [(os.fsencode(os.ttyname(slave)), 0), (0, 1), (0, 2)]

    def release(self, ident: int) -> None:
        if ident in self._terminals:
            os.close(self._terminals.pop(ident))

    def reap(self) -> None:
        """As the namespace's first process we also inherit every orphan."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if (ident := self._running.pop(pid, None)) is not None:
                for offset in (0, frames.STDERR_OFFSET):
                    if channel := self._link.channels.get(ident + offset):
                        channel.finish()
                code = os.waitstatus_to_exitcode(status)
                self._link.send(frames.EXIT, ident, frames.join(code if code >= 0 else 128 - code))

    def signal(self, ident: int, command: bytes, number: bytes) -> None:
        for pid, running in self._running.items():
            if running == int(command):
                os.killpg(pid, int(number))
        self._link.done(ident)

    def signal_all(self, ident: int, number: bytes) -> None:
        os.kill(-1, int(number))
        self._link.done(ident)

    def keep_only(self, commands: set[int]) -> None:
        """The others run on, and their end is not reported."""
        self._running = {pid: command for pid, command in self._running.items() if command in commands}
        for command in commands - set(self._running.values()):  # it ended just as the memory was stored
            for offset in range(frames.COMMAND_IDS):
                self._link.send(frames.EOF, command + offset)
            self._link.send(frames.EXIT, command, frames.join(128 + _SIGKILL))

    def resize(self, ident: int, command: bytes, rows: bytes, columns: bytes) -> None:
        if int(command) in self._terminals:
            _set_size(self._terminals[int(command)], int(rows), int(columns))
        self._link.done(ident)

    def kill(self, ident: int, command: bytes) -> None:
        # A process can fork between the listing and the signal, so go on until a listing has nothing new.
        signalled: set[int] = set()
        while fresh := self._descendants(int(command)) - signalled:
            for pid in fresh:
                try:
                    os.kill(pid, _SIGKILL)
                except ProcessLookupError:
                    pass
            signalled |= fresh
        self._link.done(ident)

    def _descendants(self, command: int) -> set[int]:
        marked = {pid for pid, owner in self._owners() if owner in (command, _HIDING)}
        return marked | {pid for pid, running in self._running.items() if running == command}

    def _owners(self) -> list[tuple[int, int]]:
        owners = []
        for pid in usage.pids(self._proc):
            try:
                if pid != os.getpid():
                    mark = _FIRST_MARK - resource.prlimit(pid, self._mark)[1]
                    owners.append((pid, self._marks[mark] if mark < len(self._marks) else _HIDING))
            except ProcessLookupError:
                pass
        return owners

    def usage(self, ident: int) -> None:
        totals: dict[int, list[int]] = {}
        for pid, command in self._owners():
            resident, threads, cpu = usage.basics(self._proc, pid)
            used = (usage.own_memory(self._proc, pid, resident), threads, cpu, usage.written(self._proc, pid))
            before = totals.get(command, [0] * len(used))
            totals[command] = [a + b for a, b in zip(before, used, strict=True)]
        self._link.done(ident, *[number for command, used in totals.items() for number in (command, *used)])


def _parse(variables: tuple[bytes, ...]) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (variable.partition(b"=") for variable in variables)}


def _find(name: bytes, path: bytes) -> bytes:
    if b"/" in name:
        return name
    for folder in path.split(b":"):
        candidate = os.path.join(folder, name)
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    raise OSError(errno.ENOENT, "not found")


def _start(
    program: bytes, argv: list[bytes], environment: dict[bytes, bytes], actions: list[tuple[int | bytes, int]]
) -> int:
    try:
        pid = linux.spawn_session(program, argv, [b"=".join(each) for each in environment.items()], actions)
    except OSError as error:
        if error.errno != errno.ENOEXEC or program == b"/bin/sh":
            raise
        # As in a shell: an executable file with no #! line is a shell script.
        return _start(b"/bin/sh", [b"sh", program, *argv[1:]], environment, actions)
    try:
        # When memory runs out, the kernel must pick a command: not us, and nothing on the host.
        fd = os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY)
        try:
            os.write(fd, b"500")
        finally:
            os.close(fd)
    except OSError:
        pass  # it has ended already
    return pid


def _set_size(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
