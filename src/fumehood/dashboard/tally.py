"""What a run's events add up to: where data went, what was used, and which files there are to see."""

import contextlib
import math
import time
from collections import Counter
from pathlib import PurePath

import msgspec

from fumehood.dashboard.rows import Event, is_read, place_of
from fumehood.policy.browsing import BrowserRules
from fumehood.policy.units import Duration
from fumehood.record.store import Run
from fumehood.sandbox.budgets import Budget

_MOST_PLACES = 1000  # a sandbox can try any number of names; those that it reached are always listed
_FILES = {
    "browser.picture": "picture",
    "browser.video": "video",
    "browser.trace": "trace",
    "download": "download",
}


class Place(msgspec.Struct):
    name: str
    kind: str
    reads: int = 0
    writes: int = 0  # with raw connections, tool calls and model calls
    refused: int = 0
    after_private: int = 0  # allowed once private data from elsewhere was inside
    reason: str = ""


class Tally:
    def __init__(self) -> None:
        self.start: Event = {}
        self.end: Event = {}
        self.verdict: Event = {}
        self.places: dict[str, Place] = {}
        self.unlisted = 0
        self.private: list[str] = []
        self.files: list[dict[str, str]] = []
        self.spent: list[object] = []
        self._counts: Counter[str] = Counter()

    def add(self, event: Event) -> None:
        self._counts[kind := event["type"]] += 1
        with contextlib.suppress(KeyError, TypeError):  # a damaged event counts for nothing
            if kind == "decision":
                self._decided(event)
            elif kind == "private":
                self.private.append(event["source"])
            elif kind == "model.call":
                self._counts["tokens used"] += event["tokens_in"] + event["tokens_out"]
            elif kind in _FILES:
                path = PurePath(event["path"])
                about = {"name": event.get("name", path.name), "time": event["time"]}
                self.files.append({"kind": _FILES[kind], "path": f"{path.parent.name}/{path.name}", **about})
            elif kind == "spent":
                self.spent = event["budgets"]
            elif kind == "run.start":
                self.start = event
            elif kind == "run.end":
                self.end = event
            elif kind == "agent.end":
                self.verdict = event

    def _decided(self, event: Event) -> None:
        name, verdict = place_of(event), event["decision"]
        self._counts["refused"] += verdict == "deny" and event["rule"] not in ("dry-run", "beacon")
        if verdict == "ask" or (event["kind"] == "browser" and verdict == "allow"):
            return  # neither sends anything
        if name not in self.places:
            if verdict == "deny" and len(self.places) >= _MOST_PLACES:
                self.unlisted += 1
                return
            self.places[name] = Place(name, event["kind"])
        place = self.places[name]
        if verdict == "deny":
            place.refused, place.reason = place.refused + 1, event["reason"]
            return
        if is_read(event):
            place.reads += 1
        else:
            place.writes += 1
        own = (name, f"the tool {name}")
        place.after_private += any(source.rpartition("://")[2] not in own for source in self.private)

    def budgets(self, run: Run) -> list[Budget]:
        """Those that the record itself shows."""
        limits, counts = self.start.get("limits", {}), self._counts
        life = Duration.parse(limits.get("timeout", "none"))
        seconds = (run.ended or time.time()) - run.started
        actions = (
            self.start.get("policy", {}).get("browser", {}).get("max_actions", BrowserRules().max_actions)
        )
        always = [
            Budget("Sandbox", "Time", seconds, None if math.isinf(life) else float(life), "seconds"),
            Budget("Sandbox", "Denials", counts["refused"], limits.get("denials")),
        ]
        if_used = [
            Budget("Sandbox", "Commands", counts["command.start"]),
            Budget("Sandbox", "Browser actions", counts["browser.step"], actions),
            Budget("Model", "Calls", counts["model.call"]),
            Budget("Model", "Tokens", counts["tokens used"]),
            Budget("Model", "Cost", self.verdict.get("cost") or 0, None, "dollars"),
        ]
        return always + [each for each in if_used if each.used]
