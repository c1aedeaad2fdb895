"""What a client's policy may say. A key that is not listed here is refused, also one that is added later."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from fumehood.errors import PolicyError
from fumehood.policy.model import Policy, merge
from fumehood.policy.sections import CommandLimits
from fumehood.policy.units import Duration, Size, Wait
from fumehood.sandbox.process import MOST_KEPT
from fumehood.sandbox.session import DEFAULT_LIFE
from fumehood.sandbox.watchdog import resources_for
from fumehood.text import one_line

Key = tuple[str, ...]


def _keys(section: str, names: str) -> set[Key]:
    return {(*section.split("."), name) for name in names.split()}


_GRANTS = _keys("network", "allow write tunnel presets host_ports")
# These go into a second policy. An action must pass both, so they need no comparing.
_JUDGED = (
    _GRANTS
    | _keys("network", "unlisted deny only packages max_requests max_bytes_in max_bytes_out max_tokens")
    | _keys("browser", "sign_in submit pay payments upload download clipboard script")
    | _keys("flow", "share_with")
)
# These replace the tenant's, and may not be higher.
_CAPPED = (
    _keys("limits", "memory processes cpus cpu_time disk output timeout denials")
    | _keys("limits.command", "timeout output memory processes cpu_time disk")
    | _keys("browser", "max_download max_actions timeout")
    | _keys("approvals", "wait")
)
# These replace the tenant's, and may not come earlier in their list.
_RANKED: dict[Key, list[object]] = {
    ("isolation",): ["process", "gvisor", "vm"],
    ("workspace", "mode"): ["direct", "copy", "read-only"],
    ("workspace", "private"): [False, None, True],
}
ALLOWED = {*_JUDGED, *_CAPPED, *_RANKED, ("env",)}
_TABLES = {key[:end] for key in ALLOWED for end in range(1, len(key))}
_USUAL_WAIT = Wait(120)


def _entries(table: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if (key := (*above, name)) in ALLOWED:
            yield key, value
        elif key in _TABLES and isinstance(value, Mapping):
            yield from _entries(value, key)
        else:
            raise PolicyError(
                f"a client's policy cannot have {one_line('.'.join(key), 80)}; "
                "leave it out, or ask the server's owner to put it in your tenant's policy"
            )


def _with(document: Mapping[str, Any], entry: tuple[Key, Any]) -> dict[str, Any]:
    (name, *rest), value = entry
    return {**document, name: _with(document.get(name, {}), (tuple(rest), value)) if rest else value}


def _changed(policy: Policy, entries: Mapping[Key, Any], without: str = "") -> Policy:
    document = functools.reduce(_with, entries.items(), dict(policy._document))
    document.pop(without, None)
    return Policy.__new__(Policy)._fill(document, "the policy", policy.base)


def _value(policy: Policy, key: Key) -> Any:
    """With what stands for a limit that is not set. None is no limit."""
    value = functools.reduce(getattr, key, policy.sections)
    if value is None and key == ("limits", "memory"):
        return Size(resources_for(policy).memory)
    unset: dict[Key, object] = {
        ("limits", "timeout"): DEFAULT_LIFE,
        ("limits", "command", "output"): MOST_KEPT,
        ("approvals", "wait"): _USUAL_WAIT,
    }
    return unset.get(key) if value is None else value


def _check_cap(name: str, wanted: float | None, most: float | None) -> None:
    if most is not None and (wanted is None or wanted > most):
        raise PolicyError(f"{name} is above your tenant's {most}; ask for that or less")


def check_command(tenants: Policy, limits: CommandLimits) -> None:
    """A call can set a command's limits too."""
    for name in CommandLimits.__struct_fields__:
        wanted: Size | Duration | int | None = getattr(limits, name)
        usual = MOST_KEPT if name == "output" else None
        _check_cap(f"the command's {name}", wanted or usual, _value(tenants, ("limits", "command", name)))


def narrowed(tenants: Policy, document: Mapping[str, Any]) -> tuple[Policy, list[Policy]]:
    """The policy to start with, and those to pass as `narrow`.

    What the client leaves out is as the tenant has it. But once it lists any host, it has those alone.
    """
    given = dict(_entries(document))
    own = {key: value for key, value in given.items() if key not in _JUDGED}
    if ("env",) in own:
        own["env",] = merge(tenants.env, own["env",])
    policy = _changed(tenants, own) if own else tenants
    for key in own.keys() & _CAPPED:
        _check_cap(".".join(key), _value(policy, key), _value(tenants, key))
    for key in own.keys() & _RANKED.keys():
        if _RANKED[key].index(_value(policy, key)) < _RANKED[key].index(was := _value(tenants, key)):
            raise PolicyError(f"{'.'.join(key)} is weaker than your tenant's {was!r}; leave it out")
    judged = {key: value for key, value in given.items() if key in _JUDGED}
    if judged.keys() & _GRANTS:
        nothing: dict[Key, Any] = {key: [] for key in _GRANTS} | {("network", "unlisted"): "deny"}
        return policy, [_changed(policy, nothing | judged, without="services")]
    return policy, [_changed(policy, judged)] if judged else []
