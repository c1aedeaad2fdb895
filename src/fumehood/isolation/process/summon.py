"""Starts this process's keeper. Quick to import, so that the keeper can start while the rest loads."""

import _socket
import _thread
import os
import sys

# Ubuntu lets a program create user namespaces only under an AppArmor profile. `fumehood setup` attaches
# one to this copy of `env`, so that Python as a whole does not get that right.
PROFILED_ENV = "/usr/local/libexec/fumehood/env"
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

_SOURCE = __file__.rsplit("/", 4)[0]
_START = "import sys; sys.path.append(sys.argv[1]); import fumehood.isolation.process.keeper as k; k.main(sys.argv[2])"
_FROM_TERMINALS = (1, 2)  # SIGHUP and SIGINT wait until it has a session of its own

_lock = _thread.allocate_lock()
_current: tuple[int, _socket.socket] | None = None


def _has_ended(requests: _socket.socket) -> bool:
    try:
        return not requests.recv(1, _socket.MSG_DONTWAIT)  # the keeper never writes here
    except BlockingIOError:
        return False
    except OSError:
        return True


def keeper() -> tuple[int, _socket.socket]:
    """The keeper's pid, and the socket for requests. It is started if there is none."""
    global _current
    with _lock:
        if _current is None or _has_ended(_current[1]):
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            argv = [PYTHON, "-I", "-S", "-c", _START, _SOURCE, str(os.getpid())]
            if os.path.exists(PROFILED_ENV):
                argv.insert(0, PROFILED_ENV)
            actions = [
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, "/dev/null", os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ]
            environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
            pid = os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsigmask=_FROM_TERMINALS)
            _current = pid, ours
            theirs.close()
        return _current


def _forget_inherited() -> None:
    global _current, _lock
    if _current:
        _current[1].close()
    _current, _lock = None, _thread.allocate_lock()


os.register_at_fork(after_in_child=_forget_inherited)
