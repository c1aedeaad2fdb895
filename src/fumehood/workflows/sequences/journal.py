"""Where a sequence stands. It is on disk before anything that follows from it is done."""

import time
from pathlib import Path
from typing import Any, Literal

import msgspec

from fumehood.errors import RecordError, UsageError
from fumehood.gateway.job import Job
from fumehood.policy.actions import Spent
from fumehood.record.home import write_whole
from fumehood.record.locks import Lock

FORMAT = 1
State = Literal[
    "new",
    "submitted",  # about to be sent
    "acknowledged",  # the action has returned, which proves nothing
    "unknown",
    "took_effect",
    "settled",
    "verified",  # its check has passed
    "wrong",  # it was done, and its check fails
    "absent",  # it is known to have had no effect, or was rolled back
    "rejected",  # the other side has said no
]
Status = Literal["unfinished", "completed", "failed", "compensated", "handed_over"]

# Only a state with no effect leads to "submitted". That is what keeps an action from being done twice.
NEXT: dict[State, tuple[State, ...]] = {
    "new": ("submitted",),
    "absent": ("submitted", "unknown"),
    "rejected": ("submitted", "unknown"),
    "submitted": ("acknowledged", "unknown"),
    "acknowledged": ("took_effect", "wrong", "absent", "rejected"),
    "unknown": ("took_effect", "absent", "rejected"),
    "took_effect": ("settled", "absent", "rejected"),
    "settled": ("verified", "wrong", "absent"),
    "wrong": ("verified", "absent"),
    "verified": (),
}
NO_EFFECT = tuple(state for state, after in NEXT.items() if "submitted" in after)
DONE: tuple[State, ...] = ("settled", "verified", "wrong")


class Transition(msgspec.Struct, frozen=True):
    step: str
    state: State
    why: str
    time: float
    run: str


class Outcome(msgspec.Struct):
    status: Status = "unfinished"
    reason: str = ""
    states: dict[str, State] = {}  # by step
    transitions: list[Transition] = []
    values: dict[str, Any] = {}
    runs: list[str] = []
    seconds: float = 0

    @property
    def run(self) -> str:
        """The run that has the changes."""
        return self.runs[-1] if self.runs else ""


class Saved(msgspec.Struct):
    keys: list[tuple[str, str | None]]  # each step's name and key
    outcome: Outcome
    format: int = FORMAT
    compensating: str = ""  # why, once it has turned back
    snapshots: list[str] = []  # the last is the last verified state
    private: list[str] = []
    nearby: list[str] = []
    spent: dict[str, Spent] = {}
    unknown: dict[str, dict[str, str]] = {}
    doubted: set[tuple[str, str]] = set()  # those of them that are older than the latest submission


def load(path: Path) -> Saved | None:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=Saved)
        if saved.format == FORMAT:
            return saved
    except FileNotFoundError:
        return None
    except msgspec.DecodeError, UnicodeDecodeError:
        pass
    raise RecordError(
        f"{path} is damaged, or of another version; find out what its steps have done, then remove it"
    )


class Journal:
    """Held by one process at a time. Its methods block."""

    def __init__(self, path: Path, keys: list[tuple[str, str | None]], job: Job) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (lock := Lock.if_free(path.parent)):
            raise UsageError(f"the sequence {path.parent.name} is running already; wait for it")
        self.lock, self._path, self._job = lock, path, job
        try:
            self.saved = load(path) or Saved(keys, Outcome(states={name: "new" for name, _ in keys}))
            if self.saved.keys != keys:
                raise UsageError(
                    f"the sequence {path.parent.name} began with other steps or keys; use those, or a new name"
                )
        except BaseException:
            lock.release()
            raise
        self.outcome = self.saved.outcome
        self._origin = time.monotonic() - self.outcome.seconds
        self._restore()

    def _restore(self) -> None:
        """What holds a job back outlives its process. What the owner had granted it does not."""
        state = self._job.state
        state.private.update(self.saved.private)
        state.nearby.update(self.saved.nearby)
        for line, bodies in self.saved.unknown.items():
            state.unknown.setdefault(line, {}).update(bodies)
        for place, spent in self.saved.spent.items():
            state.spent.setdefault(place, msgspec.structs.replace(spent, calls=0))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def move(self, step: str, state: State, why: str) -> Transition:
        if state not in NEXT[now := self.outcome.states[step]]:
            raise UsageError(f"the step {step} is {now}, so it cannot become {state}")
        self.outcome.states[step] = state
        self.outcome.transitions.append(Transition(step, state, why, time.time(), self.outcome.run))
        return self.outcome.transitions[-1]

    def history(self, step: str) -> list[Transition]:
        return [each for each in self.outcome.transitions if each.step == step]

    def doubts(self) -> set[tuple[str, str]]:
        """The writes whose outcome the gateway does not know."""
        return {(line, body) for line, bodies in self._job.state.unknown.items() for body in bodies}

    def new_doubts(self) -> set[tuple[str, str]]:
        return self.doubts() - self.saved.doubted

    def forget_doubts(self) -> None:
        """Or the gateway would ask about a write whose outcome is known by now."""
        for line, body in self.new_doubts():
            del self._job.state.unknown[line][body]

    def encoded(self) -> bytes:
        """On the loop, since the gateway changes the job's state there."""
        saved, job = self.saved, self._job
        saved.private, saved.spent, saved.unknown = job.private, job.state.spent, job.state.unknown
        saved.nearby = sorted(job.state.nearby)
        self.outcome.seconds = self.seconds
        try:
            values = job.masker.value(msgspec.to_builtins(self.outcome.values))
            outcome = msgspec.structs.replace(self.outcome, values=values)
            return msgspec.json.encode(msgspec.structs.replace(saved, outcome=outcome))
        except (TypeError, UnicodeEncodeError) as error:
            raise UsageError(f"a sequence's values must be JSON: {error}") from None

    def write(self, content: bytes) -> None:
        try:
            write_whole(self._path, content, durable=True)
        except OSError as error:
            raise RecordError(
                f"{self._path} cannot be written: {error.strerror}; nothing more was done"
            ) from None
