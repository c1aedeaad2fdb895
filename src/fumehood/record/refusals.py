"""What a run was refused, grouped for a person."""

import msgspec

from fumehood.policy import hosts
from fumehood.policy.actions import Remedy
from fumehood.record.store import Run, Store

_MOST_GROUPS = 1000


class Refusal(msgspec.Struct):
    action: str  # the first of its kind
    host: str
    rule: str
    reason: str
    remedy: Remedy | None
    count: int = 0


def refusals_of(store: Store, run: Run) -> list[Refusal]:
    groups: dict[tuple[object, ...], Refusal] = {}
    for event in store.events(run, "decision", containing='"decision":"deny"'):
        remedy = msgspec.convert(event.get("remedy"), Remedy | None)
        key = event["host"], event["rule"], str(remedy or event["reason"])
        if key not in groups and len(groups) < _MOST_GROUPS:
            place = hosts.authority(event["host"], event.get("port"))
            raw = (
                f"a call of the tool {event['host']}"
                if event["kind"] in ("tool", "saved_tool")
                else f"a connection to {place}"
            )
            raw = f"{event['permission']} on {place}" if "permission" in event else raw
            raw = f"a call of the model {event['model']}" if "model" in event else raw
            action = f"{event['method']} {event['url']}" if "url" in event else raw
            groups[key] = Refusal(action, event["host"], event["rule"], event["reason"], remedy)
        if key in groups:
            groups[key].count += 1
    return list(groups.values())
