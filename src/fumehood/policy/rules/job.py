"""What the job's history, and the owner's switches, add to an action that a rule has allowed."""

from collections.abc import Iterator
from urllib.parse import unquote

from fumehood.policy import hosts, packages
from fumehood.policy.actions import WORKSPACE_SOURCE, Action, Ask, Decision, Remedy, Spent, State
from fumehood.policy.model import Policy
from fumehood.policy.packages import Package
from fumehood.policy.rules.browser import may_carry
from fumehood.policy.rules.network import endpoint_for
from fumehood.policy.sections import Network
from fumehood.policy.services import Service


def over_budget(rule: str, budget: Network | Service, spent: Spent | None, action: Action) -> Decision | None:
    """Bytes are counted before they pass, so under way the limit itself may be reached."""
    for name in ("requests", "bytes_in", "bytes_out") if spent else ():
        most, used = getattr(budget, f"max_{name}"), getattr(spent, name)
        if most is None or (name == "requests" and action.under_way):
            continue
        if used > most or (used == most and not action.under_way):
            return Decision("deny", f"{rule}.max_{name}", f"the budget is used up: max_{name} is {most}")
    return None


def held_back(state: State, decision: Decision) -> Decision | None:
    if decision.writes and state.frozen:
        return Decision("deny", "freeze", "writes are frozen, until the owner runs `fumehood freeze --lift`")
    if decision.writes and state.dry_run and not decision.signs_in:
        return Decision("deny", "dry-run", "this is a dry run: the write is on record, and was not sent")
    return None


def private_sources(policy: Policy, state: State) -> set[str]:
    by_default = policy.workspace.private is None and policy.opens_the_web and state.holds_files
    return state.private | {WORKSPACE_SOURCE} if by_default or policy.workspace.private else state.private


def exposed(policy: Policy, state: State, action: Action) -> list[str]:
    """The sources whose private data this action could carry where it may not go."""
    sources = private_sources(policy, state)
    if action.kind == "model":  # an app on the owner's own machine shows its data with no sign-in
        sources = sources | state.nearby
    sources = sources - {action.origin}
    if action.kind == "tool":
        shared = action.host in policy.tools and policy.tools[action.host].share
    else:
        shared = any(pattern.covers(action.host, action.port) for pattern in policy.flow.share_with)
    if shared or action.permission in ("secret", "download", "clipboard"):  # these carry nothing out
        return []
    return sorted(source for source in sources if not may_carry(policy, state, action, source))


def _is_registry_setting(action: Action) -> bool:
    return (action.host, action.path) == ("index.crates.io", "/config.json")


def is_locked(state: State, action: Action) -> bool:
    """Whether this only fetches what the starting lock files name."""
    if not action.is_read:
        return False
    if (endpoint := endpoint_for(action)) and (kind := endpoint.preset):
        wanted = packages.registry_file(kind, action.path) or packages.registry_page(kind, action.path)
        if wanted in state.locked.packages or _is_registry_setting(action):
            return True
    return unquote(action.origin + action.target) in state.locked.urls


def _unlocked(state: State, action: Action, package: Package | None) -> str | None:
    """At a registry, what is not plainly a locked file or a page about a package counts as another package."""
    endpoint = endpoint_for(action)
    if endpoint and endpoint.preset and endpoint.preset != "github" and action.host != "sum.golang.org":
        harmless = packages.registry_page(endpoint.preset, action.path) or _is_registry_setting(action)
        return None if harmless or is_locked(state, action) else str(package or action.origin + action.path)
    return str(package) if package and package not in state.locked.packages else None


def flow(action: Action, sources: list[str]) -> Ask:
    place = action.origin if action.kind == "tool" else hosts.short_authority(action.host, action.port)
    reason = f"this run holds private data from {' and '.join(sources)}, which could reach {place}"
    remedy = None if action.kind == "tool" else Remedy("flow.share_with", place)
    return Ask("flow", reason, remedy, reason)


def other_asks(
    policy: Policy, state: State, action: Action, decision: Decision, service: Service | None
) -> Iterator[Ask]:
    if policy.network.packages == "locked" and (other := _unlocked(state, action, decision.package)):
        reason = f"{other} is not in the lock files that this run started with"
        yield Ask("network.packages", reason, None, reason)
    if not decision.writes:
        return
    if state.supervised:
        yield Ask("supervised", "this run is supervised, and this is a write")
    bodies = state.unknown.get(action.line, {})
    again = bodies and not action.under_way and (action.payload is None or action.payload.digest in bodies)
    if again and not (service and service.idempotency_key):
        yield Ask("unknown-outcome", "this write was sent before, and nobody knows whether it took effect")
