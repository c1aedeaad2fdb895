"""What a job has used of the gateway's budgets."""

from typing import TYPE_CHECKING, Literal

import msgspec

from fumehood.policy.actions import Action, Spent

if TYPE_CHECKING:
    from fumehood.sandbox.session import Session

Unit = Literal["count", "bytes", "seconds", "dollars"]
_COUNTED: tuple[tuple[str, str, Unit], ...] = (
    ("requests", "Requests", "count"),
    ("bytes_out", "Sent", "bytes"),
    ("bytes_in", "Received", "bytes"),
    ("tokens", "Tokens", "count"),
)


class Budget(msgspec.Struct, frozen=True):
    group: str
    name: str
    used: float
    most: float | None = None
    unit: Unit = "count"


def used(session: Session) -> list[Budget]:
    policy, spent, found = session.policy, session.job.state.spent, []
    places: list[tuple[str, object, str]] = [("Network", policy.network, "")]
    for name, service in policy.services.items():
        at = Action(kind="http", scheme=service.url.scheme, host=service.url.host, port=service.url.port)
        places.append((f"Service {name}", service, at.origin))
    for group, limits, key in places:
        for field, name, unit in _COUNTED:
            amount, most = getattr(spent.get(key, Spent()), field), getattr(limits, f"max_{field}", None)
            if amount or field != "tokens":
                found.append(Budget(group, name, amount, most and int(most), unit))
    return found
