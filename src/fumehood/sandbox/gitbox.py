"""The sandbox in which git checks the commits of a run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

from fumehood.errors import WorkspaceError
from fumehood.isolation.backend import Backend, BootSpec, Machine, Volume
from fumehood.isolation.tiers import backend_for
from fumehood.policy.model import Policy
from fumehood.sandbox.blocking import Sandbox
from fumehood.sandbox.runs import open_store
from fumehood.text import one_line
from fumehood.workspace.bundles import LARGEST, Runner


class _MountsAsLayers(Backend):
    """Started by root, a sandbox cannot read a private folder through a read-only mount; through a layer it can."""

    def __init__(self, tier: str) -> None:
        self._backend = backend_for(tier)

    def prepare(self, spec: BootSpec) -> Machine:
        volumes = tuple(
            Volume("layer", each.source, each.target, True, str(spec.scratch / f"disk/store{number}"))
            if each.kind == "shared"
            else each
            for number, each in enumerate(spec.volumes)
        )
        return self._backend.prepare(dataclasses.replace(spec, volumes=volumes))


@contextlib.contextmanager
def git_sandbox(mounts: Mapping[str, str], tier: str = "process") -> Iterator[Runner]:
    """It is fumehood's own plumbing, so it neither stays in the record nor pushes a run out of it."""

    def run(argv: Sequence[str], stdin: bytes) -> bytes:
        result = box.exec(argv, stdin=stdin, timeout="10m", limits={"output": int(LARGEST)})
        if result.exit_code:
            raise WorkspaceError(one_line(result.message or " ".join(result.stderr.split()), 400))
        return result.stdout_bytes

    policy = Policy(
        isolation=tier,
        workspace={"mounts": [{"source": source, "target": target} for target, source in mounts.items()]},
        record={"content": False, "keep": {"runs": 10**6, "size": 1 << 50}},
    )
    box = Sandbox(
        policy, backend=None if os.geteuid() else _MountsAsLayers(tier), title="check a run's commits"
    )
    try:
        yield run
    finally:
        box.close()
        store = open_store()
        store.remove(store.find(box.id))
