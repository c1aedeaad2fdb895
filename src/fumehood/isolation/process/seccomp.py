"""The system calls that a sandbox may make. Any other gets ENOSYS, as on an older kernel.

Left out on purpose, for the kernel code that they expose: mounts, modules, bpf, perf, io_uring,
userfaultfd, keyrings, file handles, and every socket family but the four below.
"""

import contextlib
import errno
import os
import socket
from pathlib import Path
from typing import Any

from fumehood.errors import HostError

_ALLOWED = {
    "files": """access chdir chown close close_range copy_file_range dup dup2 dup3 faccessat faccessat2
        fadvise64 fallocate fchdir fchown fchownat fcntl fdatasync flock fstat fstatfs fsync ftruncate
        futimesat getcwd getdents getdents64 ioctl lchown link linkat lseek lstat mkdir mkdirat newfstatat
        pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv
        rename renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat sync
        sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes write writev""",
    "attributes": """fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr lremovexattr
        lsetxattr removexattr setxattr""",
    "memory": """brk get_mempolicy madvise mbind membarrier memfd_create mincore mlock mlock2 mlockall mmap
        mprotect mremap msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect set_mempolicy""",
    "processes": """arch_prctl capget capset clone clone3 execve execveat exit exit_group fork getcpu getpgid
        getpgrp getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set
        pidfd_open prctl prlimit64 rseq sched_get_priority_max sched_get_priority_min sched_getaffinity
        sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity
        sched_setattr sched_setparam sched_setscheduler sched_yield set_tid_address setpgid setpriority
        setrlimit setsid sysinfo times uname vfork wait4 waitid getrandom riscv_flush_icache""",
    "users": """getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid
        setgroups setregid setresgid setresuid setreuid setuid""",
    "signals": """alarm kill pause pidfd_send_signal restart_syscall rt_sigaction rt_sigpending
        rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo
        sigaltstack signalfd signalfd4 tgkill tkill""",
    "time": """clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep setitimer time
        timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
        timerfd_gettime timerfd_settime""",
    "waiting": """epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
        futex futex_waitv get_robust_list inotify_add_watch inotify_init inotify_init1 inotify_rm_watch
        io_cancel io_destroy io_getevents io_setup io_submit poll ppoll pselect6 select set_robust_list""",
    "sockets": """accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown""",
    "ipc, which is private": """mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl
        msgget msgrcv msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget""",
    "debuggers, which see only the sandbox": "personality process_vm_readv process_vm_writev ptrace",
    "further confinement": "landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp",
}
_NESTED_SANDBOX = "chroot unshare"  # Chromium's own
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
_NETLINK_PROTOCOLS = (0, 4)  # routes and socket listings, for `ip` and `ss`
_AUDIT = 9  # refused as by a kernel without it; on any other answer, useradd gives up

# Calls that set a mode: (the mode's argument, the flags' argument if only some flags use the mode).
_SET_MODE = {
    "chmod": (1, None),
    "fchmod": (1, None),
    "fchmodat": (2, None),
    "fchmodat2": (2, None),
    "creat": (1, None),
    "mknod": (1, None),
    "mknodat": (2, None),
    "open": (2, 1),
    "openat": (3, 2),
}
_SET_ID_BITS = 0o6000
_CREATING = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)

# "sharing" is for a sandbox that writes to host folders, where a set-uid file would be a gift to any user.
# "installing" is for a pretended root. There is one user inside, so changing to another does nothing.
PROFILES = ("code", "sharing", "browser", "installing")
_PRETENDED = """capset chown fchown fchownat lchown setfsgid setfsuid setgid setgroups setregid setresgid setresuid
    setreuid setuid"""


def write_gvisor_filter(path: Path) -> None:
    """Laid over a profile inside gVisor, to mend two ways in which it differs from Linux."""
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    # Linux drops signals to the first process. Otherwise `pkill python` would end the sandbox.
    for name in ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
        rules.add_rule(seccomp.ERRNO(0), name, seccomp.Arg(0, seccomp.MASKED_EQ, 0xFFFFFFFF, 1))
    rules.add_rule(
        seccomp.ERRNO(errno.EOPNOTSUPP), "lgetxattr"
    )  # its EBADF for a link makes `ls -l` complain
    with path.open("wb") as file:
        rules.export_bpf(file)


def write_filter(profile: str, path: Path) -> None:
    try:
        import pyseccomp as seccomp
    except RuntimeError, OSError:
        raise HostError("libseccomp is not installed; run `fumehood setup`") from None

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))

    def add(action: int, name: str, *conditions: Any) -> None:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:  # -1: newer than this libseccomp
            rules.add_rule(action, name, *conditions)

    # For a call by another ABI, such as 32-bit x86. The default ends one thread, and the rest wait for ever.
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    with contextlib.suppress(OSError):
        rules.set_attr(seccomp.Attr.CTL_OPTIMIZE, 2)
    for name in " ".join([*_ALLOWED.values(), _NESTED_SANDBOX * (profile == "browser")]).split():
        add(
            seccomp.ERRNO(0) if profile == "installing" and name in _PRETENDED.split() else seccomp.ALLOW,
            name,
        )
    add(seccomp.ALLOW, "socketpair", seccomp.Arg(0, seccomp.EQ, socket.AF_UNIX))
    for family in _FAMILIES:
        add(seccomp.ALLOW, "socket", seccomp.Arg(0, seccomp.EQ, family))
    for protocol in (*_NETLINK_PROTOCOLS, _AUDIT):
        add(
            seccomp.ERRNO(errno.EPROTONOSUPPORT) if protocol == _AUDIT else seccomp.ALLOW,
            "socket",
            seccomp.Arg(0, seccomp.EQ, socket.AF_NETLINK),
            seccomp.Arg(2, seccomp.EQ, protocol),
        )
    for name, (mode, flags) in _SET_MODE.items():
        if profile != "sharing":
            add(seccomp.ALLOW, name)
            continue
        add(seccomp.ALLOW, name, seccomp.Arg(mode, seccomp.MASKED_EQ, _SET_ID_BITS, 0))
        if flags:
            add(seccomp.ALLOW, name, seccomp.Arg(flags, seccomp.MASKED_EQ, _CREATING, 0))
    if profile != "sharing":
        add(seccomp.ALLOW, "openat2")  # its mode lies in memory, where a filter cannot look
    with path.open("wb") as file:
        rules.export_bpf(file)
