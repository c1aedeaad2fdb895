"""The first process inside gVisor. It does there what the launcher and bubblewrap do on the process tier."""

import ctypes
import os
import resource
import struct

from fumehood.guest import linux, loopback, supervisor

_MARK = resource.RLIMIT_RSS  # gVisor lets nobody set RLIMIT_LOCKS, and ignores this one too
_NEW_USERS = 0x10000000
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
_SECCOMP_FILTER = 2
_CAPABILITIES_V3 = 0x20080522


def _become(user: str) -> None:
    """runsc without root can run only as user 0, which many programs refuse. In a namespace it is another."""
    linux.checked(linux.libc.unshare(_NEW_USERS))
    for kind in ("uid", "gid"):
        with open(f"/proc/self/{kind}_map", "w") as file:
            file.write(f"{user} 0 1\n")
    for capability in range(64):
        linux.libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    linux.checked(linux.libc.capset(struct.pack("Ii", _CAPABILITIES_V3, 0), bytes(24)))
    linux.checked(linux.libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def _filter_calls(path: str) -> None:
    with open(path, "rb") as file:
        rules = ctypes.create_string_buffer(program := file.read())
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(rules))
    linux.checked(linux.libc.prctl(_PR_SET_SECCOMP, _SECCOMP_FILTER, header, 0, 0))


def main(user: str, *filters: str) -> None:
    os.dup2(0, supervisor.DOOR_FD)
    os.dup2(null := os.open("/dev/null", os.O_RDWR), 0)
    os.close(null)
    loopback.claim_every_address()
    os.dup2(resets := loopback.hear_resets(), supervisor.RESETS_FD)
    if resets != supervisor.RESETS_FD:
        os.close(resets)
    _become(user)
    for path in filters:
        _filter_calls(path)
    supervisor.main("one stream", _MARK)
