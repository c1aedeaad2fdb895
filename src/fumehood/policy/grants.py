"""What a policy grants, in words, for the owner who is about to trust it."""

import os
from collections.abc import Iterator

from fumehood.policy.model import Policy, plain
from fumehood.policy.sections import Limits, Record
from fumehood.text import one_line


def grants(policy: Policy) -> list[str]:
    """Everything that goes beyond the default policy. Nothing is cut, so nothing can hide in a long list."""
    return [one_line(line, len(line)) for line in (*_network(policy), *_files(policy), *_rest(policy))]


def _network(policy: Policy) -> Iterator[str]:
    network = policy.network
    for verb, entries in (
        ("read from", network.allow),
        ("read from and write to", network.write),
        ("open uninspected connections to", network.tunnel),
        ("install packages with the presets", network.presets),
        ("reach this machine's ports", network.host_ports),
        ("reach private addresses for", network.internal),
    ):
        if entries:
            names = ("* (the whole public web)" if entry == "*" else str(entry) for entry in entries)
            yield f"{verb} {', '.join(names)}"
    for name, address in network.resolve.items():
        yield f"dial {address} for {name}"
    for file in network.ca_files:
        yield f"trust the certificates in {os.path.realpath(policy.path(file))}"
    if network.unlisted == "ask":
        yield "ask about hosts that are not listed"


def _files(policy: Policy) -> Iterator[str]:
    workspace = policy.workspace
    if workspace.mode == "direct":
        yield "change the project's files directly, with no review"
    if workspace.show:
        yield f"see the ignored or credential files {', '.join(workspace.show)}"
    if workspace.private is False:
        yield "send the project's content to any host that is allowed"
    for mount in workspace.mounts:
        source = os.path.realpath(policy.path(mount.source))
        yield f"{'read and write' if mount.writable else 'read'} {source}, at {mount.target}"


def _rest(policy: Policy) -> Iterator[str]:
    for name, value in policy.env.items():
        yield f"set {name}={value}"
    for name, section, default in (("limits", policy.limits, Limits()), ("record", policy.record, Record())):
        usual = plain(default)
        for key, value in plain(section).items():
            parts = value.items() if isinstance(value, dict) else [("", value)]
            for part, each in parts:
                if each != (usual[key][part] if part else usual[key]):
                    yield f"set {'.'.join(filter(None, (name, key, part)))} to {each}"
