"""An event, with the one that ends it, as a line of the timeline."""

import re
import shlex
from typing import Any, Literal

import msgspec

from fumehood.text import count, one_line

Event = dict[str, Any]
Group = Literal["steps", "commands", "requests", "denials", "other"]
Tone = Literal["", "good", "bad", "wait"]
_LONGEST = 300
_USUAL = ("seq", "time", "run", "type", "hash")
_OUTCOMES = {"yes": "approved", "run": "approved for the run", "covered": "approved", "no": "denied"}
_TOOL_TONES: dict[str, Tone] = {"done": "good", "running": "wait"}
_HANDS = {
    "taken": "You took over the browser",
    "returned": "You handed the browser back",
    "lapsed": "The browser went back to the agent, since nobody was watching",
}


class Row(msgspec.Struct):
    label: str
    text: str
    result: str = ""
    tone: Tone = ""
    seq: int = 0
    time: str = ""
    group: Group = "other"


def group_of(event: Event) -> Group:
    kind = event["type"]
    if kind in ("planted", "limit", "download.refused") or event.get("decision") == "deny":
        return "denials"
    if kind in ("decision", "approval", "proposed", "outcome"):
        return "requests"
    if kind in ("command.start", "python.start", "saved_tool.queued"):
        return "commands"
    return (
        "steps"
        if kind.startswith(("browser.step", "browser.takeover", "agent.", "ask.", "model."))
        else "other"
    )


def place_of(event: Event) -> str:
    return str(event["host"]) + (f":{event['port']}" if event.get("port") not in (0, None, 80, 443) else "")


def is_read(decision: Event) -> bool:
    """By its method, or because its service lists it under `read`."""
    listed = re.fullmatch(r"services\..+\.read", str(decision.get("rule")))
    return decision.get("method") in ("GET", "HEAD", "OPTIONS") or bool(listed)


def _rest(event: Event, *without: str) -> str:
    fields = ((name, value) for name, value in event.items() if name not in (*_USUAL, *without))
    return "  ".join(f"{name}: {value}" for name, value in fields if value not in ("", None, [], {}))


def _command(event: Event, end: Event | None) -> Row:
    argv = event["argv"]
    text = argv[2] if len(argv) == 3 and argv[0].endswith("sh") and argv[1] == "-c" else shlex.join(argv)
    if not end:
        return Row("shell", text, "running", "wait")
    code = end["exit_code"]
    result = (
        f"{end['limit']} limit" if "limit" in end else f"exit {code}" if code else f"{end['seconds']:.2f} s"
    )
    return Row("shell", text, result, "bad" if code else "good")


def _decision(event: Event, end: Event | None) -> Row:
    label = event.get("method") or event.get("permission") or event["kind"].replace("_", " ")
    text = event.get("url") or event.get("model") or place_of(event)
    if event["decision"] != "allow":
        return Row(label, text, *(("refused", "bad") if event["decision"] == "deny" else ("asked", "")))
    if end and end["outcome"] == "unknown":
        return Row(label, text, "outcome unknown", "wait")
    return Row(label, text, f"sent · {end['status']}", "good") if end else Row(label, text, "allowed")


def _approval(event: Event, end: Event | None) -> Row:
    if not end:
        return Row("approval", event["action"], "waiting", "wait")
    result = _OUTCOMES.get(end["outcome"]) or str(end["outcome"])
    return Row("approval", event["action"], result, "good" if "approved" in result else "bad")


def _ended(label: str, text: str, end: Event | None) -> Row:
    if not end:
        return Row(label, text, "running", "wait")
    return Row(label, text, "failed", "bad") if end.get("error") else Row(label, text, "done", "good")


def _verdict(label: str, text: str, status: str) -> Row:
    tones: dict[str, Tone] = {"passed": "good", "finished": "good", "running": ""}
    return Row(label, text, "" if status == "running" else status, tones.get(status, "bad"))


def _row(event: Event, end: Event | None) -> Row:
    match event["type"]:
        case "command.start":
            return _command(event, end)
        case "decision":
            return _decision(event, end)
        case "approval":
            return _approval(event, end)
        case "python.start":
            return _ended("python", event["code"], end)
        case "saved_tool.queued":
            status = end["status"] if end else "running"
            return Row("tool", event["tool"], status, _TOOL_TONES.get(status, "bad"))
        case "saved_tool.start":
            place = "on the runner page" if event["runner"] == "page" else "in the sandbox's browser"
            return Row("worker", f"{event['tool']} started {place}")
        case "saved_tool.save":
            return Row("saved", f"The tool {event['tool']}")
        case "ask.question" | "ask.answer" | "ask.error":
            return Row(event["type"].removeprefix("ask."), event.get("text", ""))
        case "browser.step":
            return _ended(event["action"], event.get("url") or _rest(event, "step", "action"), end)
        case "agent.step":
            return _verdict(f"step {event['step']}", event.get("remark") or event["action"], event["status"])
        case "agent.end":
            return _verdict("verdict", event.get("summary", ""), event["status"])
        case "run.end":
            return _verdict("end", event.get("reason", "The sandbox was closed"), event["status"])
        case "run.start":
            return Row("start", f"The sandbox started, with {event['isolation']} isolation")
        case "browser.start":
            return Row("browser", "The confined browser started")
        case "browser.takeover":
            return Row("browser", _HANDS[event["state"]])
        case "browser.picture" | "browser.video" | "browser.trace" if "path" in event:
            return Row(event["type"].removeprefix("browser."), event["path"].rpartition("/")[2])
        case "model.call":
            tokens = count(event["tokens_in"] + event["tokens_out"], "token")
            return Row("model", event.get("reply") or event["model"], tokens)
        case "private":
            return Row("private", f"Private data came in from {event['source']}")
        case "changes":
            return Row("changes", f"{count(event['count'], 'file')} changed")
        case "file.read" | "file.write" | "file.remove":
            return Row(event["type"].removeprefix("file."), event["path"])
        case "spent":
            return Row("budgets", "What the run used in all")
        case "limit" | "failure" | "planted" | "download.refused":
            return Row(event["type"], event.get("reason") or _rest(event), "", "bad")
    return Row(event["type"], _rest(event))


def row(event: Event, end: Event | None, *, is_live: bool) -> Row:
    try:
        found = _row(event, end)
    except KeyError, TypeError:  # a damaged event must not hide its neighbours
        found = Row(event["type"], _rest(event))
    if not is_live and found.result in ("running", "waiting"):
        found.result, found.tone = "cut off", ""
    found.text = one_line(found.text, _LONGEST)
    found.seq, found.time, found.group = event["seq"], event["time"], group_of(event)
    return found
