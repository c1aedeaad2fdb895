"""Talks to the processes that own the live runs."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from fumehood.errors import SandboxError
from fumehood.record.control import Call, end_by_force, live_runs

_ROUND_SECONDS = 0.5
_PATIENCE_SECONDS = 10


class Owners:
    """A suspended owner is called once, not each second: a full queue at its socket would keep out a stop."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._silent: dict[str, Call] = {}
        self._lock = threading.Lock()

    def round(self) -> dict[str, dict[str, Any] | None]:
        """Each live run's approvals; None for one whose owner does not answer."""
        with self._lock:
            earlier, self._silent = self._silent, {}
            calls = {
                run: earlier.get(run) or Call(self._home, run, do="list") for run in live_runs(self._home)
            }
            deadline, found = time.monotonic() + _ROUND_SECONDS, {}
            for run, call in (earlier | calls).items():
                if run in calls and not call.is_answered(
                    0 if run in earlier else deadline - time.monotonic()
                ):
                    self._silent[run] = call
                    continue
                with contextlib.closing(call):
                    if run in calls and (reply := call.reply()):
                        found[run] = reply
            return found | dict.fromkeys(self._silent)

    def ask(self, run: str, do: str, seconds: float = _PATIENCE_SECONDS, **more: object) -> dict[str, Any]:
        with self._lock:
            is_silent = run in self._silent and not self._silent[run].is_answered(0)
        if not is_silent:
            with contextlib.closing(Call(self._home, run, do=do, by="dashboard", **more)) as call:
                if call.is_answered(seconds):
                    reply = call.reply()
                    if reply is None or "error" in reply:
                        raise SandboxError(reply["error"] if reply else "the run has ended")
                    return reply
        raise SandboxError("the process that owns this run does not answer; it may be suspended")

    def stop(self, runs: list[str]) -> list[str]:
        """Returns what the owner must know: a stop by force, and each secret that was not revoked."""
        calls = [Call(self._home, run, do="stop", by="dashboard") for run in runs]
        problems, stopped = [], []
        for call in calls:
            call.wake_owner()
        for call in calls:
            try:
                stopped += [call] if call.reply() else []
            except SandboxError as error:
                end_by_force(self._home, call.run)
                problems.append(f"{error}. Its sandbox was ended by force, and its secrets are not revoked")
        for call in stopped:
            revoked = (call.reply(patiently=True) or {}).get("revoked", {})
            problems += [f"{name} was not revoked: {why}" for name, why in revoked.items() if why]
        for call in calls:
            call.close()
        return problems
