"""Runs the commands that a policy names, on the host."""

import contextlib
import hashlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from fumehood.errors import PolicyError, SecretError
from fumehood.policy.model import Policy
from fumehood.text import one_line

_SECONDS = 60


def _digest(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return None


class HostCommands:
    """They run as the owner, so nothing that the project or a sandbox can write may decide what they are."""

    def __init__(self, policy: Policy, project: str | None, writable: Sequence[str]) -> None:
        self._policy = policy
        hostile = [*writable, *filter(None, [project])]
        self._path = ":".join(
            each for each in os.get_exec_path() if os.path.isabs(each) and not _within(each, hostile)
        )
        words = {word for command in policy.commands() for word in command}
        self._files = {word: path for word in words if os.path.isfile(path := policy.path(word))}
        self._digests = {path: _digest(path) for path in self._files.values()}
        for path in self._digests:
            if _within(path, writable):
                raise PolicyError(
                    f"{policy.source}: {path} runs on this machine, and the sandbox could rewrite it; move it"
                )

    def _resolved(self, command: Sequence[str]) -> list[str]:
        """A bare program comes from PATH. Files are named in full, because the command runs outside the project."""
        import shutil

        program = (
            shutil.which(command[0], path=self._path)
            if "/" not in command[0]
            else self._files.get(command[0])
        )
        if program is None:
            raise SecretError(
                f"the program {one_line(command[0])} was not found; install it, or give its path"
            )
        argv = [program, *(self._files.get(word, word) for word in command[1:])]
        for word in argv:
            if word in self._digests and _digest(word) != self._digests[word]:
                raise SecretError(
                    f"{one_line(word)} has changed since the run began, so it was not run; start a new run"
                )
        return argv

    def run(self, command: Sequence[str], *extra: str, stdin: bytes = b"") -> bytes:
        """Blocks. Returns its output, which is never shown: it may be a secret."""
        import subprocess

        argv, env = [*self._resolved(command), *extra], os.environ | {"PATH": self._path}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        name = one_line(command[0])
        try:
            with subprocess.Popen(argv, cwd="/", env=env, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
                try:
                    output: bytes = process.communicate(stdin, _SECONDS)[0]
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    raise SecretError(
                        f"{name} did not finish in {_SECONDS} s; it must not wait for input"
                    ) from None
        except OSError as error:
            raise SecretError(f"{name} could not be run: {error.strerror}") from None
        if process.returncode:
            raise SecretError(f"{name} failed with exit code {process.returncode}; run it by hand to see why")
        return output


def _within(path: str, folders: Sequence[str]) -> bool:
    return any(
        Path(form).is_relative_to(folder) for form in (path, os.path.realpath(path)) for folder in folders
    )
