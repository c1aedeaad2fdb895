"""Which policy files the owner has read and accepted."""

import hashlib
import os
from pathlib import Path

from fumehood.errors import PolicyError
from fumehood.policy.grants import grants
from fumehood.policy.model import FILE_NAME, Policy
from fumehood.record.store import Store
from fumehood.text import one_line


def _place(path: str) -> str:
    """The file's own name is not resolved: a link to a trusted policy elsewhere is not trusted."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _digest(policy: Policy) -> str:
    """Covers where the policy's paths lead and what its files hold, which a project could change too."""
    digest = hashlib.sha256(repr((policy.text, grants(policy))).encode())
    for written in (*policy.network.ca_files, *(word for command in policy.commands() for word in command)):
        if os.path.isfile(path := policy.path(written)) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def trust(store: Store, policy: Policy) -> None:
    store.trust(_place(policy.source), _digest(policy))


def is_trusted(store: Store, policy: Policy) -> bool:
    return store.trusted_digest(_place(policy.source)) == _digest(policy)


def find_policy(folder: str) -> Policy | None:
    """In `folder`, or above it within the same checkout."""
    places = [Path(folder), *Path(folder).parents]
    top = next(
        (at for at, place in enumerate(places) if os.path.lexists(place / ".git") and place != Path.home()), 0
    )
    paths = (str(place / FILE_NAME) for place in places[: top + 1])
    if (path := next(filter(os.path.lexists, paths), None)) is None:
        return None
    if not os.path.isfile(path):  # reading a pipe or a device could hang
        raise PolicyError(f"{one_line(path)} is not a regular file; remove it")
    return Policy.load(path)


def trusted_policy(store: Store, folder: str) -> Policy:
    """The policy that `folder` has, or the default one if there is none."""
    policy = find_policy(folder)
    if policy is None or is_trusted(store, policy):
        return policy or Policy()
    changed = store.trusted_digest(_place(policy.source)) is not None
    state = "has changed since you trusted it" if changed else "is not trusted yet"
    lines = "".join(f"\n  - {line}" for line in grants(policy) or ["do nothing beyond the defaults"])
    raise PolicyError(
        f"{one_line(policy.source)} {state}. It would let a sandbox:{lines}\n"
        "If you accept that, run `fumehood trust` in that folder, or name the file with --policy."
    )
