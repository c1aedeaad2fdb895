"""Turns the arguments of `Sandbox(...)` into an order for a server."""

from typing import Any

from fumehood.errors import UsageError
from fumehood.policy.model import Policy, merge
from fumehood.sandbox.options import Options, Settings
from fumehood.sandbox.remote.calls import sendable

_IN_THE_POLICY = ("allow", "allow_write", "preset", "host_port", "memory", "timeout", "isolation")
_AS_GIVEN = ("title", "dry_run", "supervised", "record", "viewport", "profile")
_STORED = ("snapshot", "template", "named_workspace")
_AT_THE_CLIENT = ("env", "approver", "progress")
_LEASE_SECONDS = 20  # how long a sandbox outlives a client that has died


def _document(policy: Policy | None, settings: Settings) -> dict[str, Any]:
    """Without what only the client needs, to choose the project's files and to review their changes."""
    document = {
        name: value
        for name, value in settings.policy._document.items()
        if name not in ("review", "min_isolation")
    }
    workspace = document.pop("workspace", {})
    document["workspace"] = {
        key: value for key, value in workspace.items() if key not in ("show", "env_files")
    }
    if policy:  # it means what it does locally: no host but those it lists
        document = merge({"network": {"allow": []}}, document)
    return document


def order(policy: Policy | None, settings: Settings, flags: Options, *, has_project: bool) -> bytes:
    given: dict[str, Any] = {
        name: value for name, value in flags.items() if value not in (None, False, (), [], {})
    }
    if refused := sorted(given.keys() - {*_IN_THE_POLICY, *_AS_GIVEN, *_STORED, *_AT_THE_CLIENT}):
        remedy = "the token says whose it is" if refused[0] == "tenant" else "use a local sandbox"
        raise UsageError(f"{refused[0]} does not work with a server; leave it out: {remedy}")
    if has_project and (
        {"snapshot", "named_workspace"} & given.keys() or settings.policy.workspace.mode != "copy"
    ):
        raise UsageError(
            "a server gets a copy of the project, in an empty workspace; "
            "leave out snapshot, named_workspace and the workspace's mode, or the project"
        )
    return sendable(
        {name: given[name] for name in (*_AS_GIVEN, *_STORED) if name in given}
        | {"policy": _document(policy, settings), "env": settings.env, "title": settings.title}
        | {"project": has_project, "attended": "approver" in given, "idle": _LEASE_SECONDS}
    )
