"""Finds a harness's installed program, and what must be mounted for it to run inside."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from fumehood.errors import HostError
from fumehood.harness.preset import Preset
from fumehood.isolation.process.toolchains import SYSTEM, is_within
from fumehood.workspace.project import holds_home


class Program(NamedTuple):
    path: str
    mount: str | None


def find(preset: Preset, project: str | None) -> Program:
    search = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
    found = next(
        filter(None, (shutil.which(os.path.expanduser(name), path=search) for name in preset.programs)), None
    )
    if not found:
        remedy = f"install it ({preset.install})" if preset.install else "install it"
        raise HostError(f"{preset.title} is not here: {preset.programs[0]} is not on your PATH; {remedy}")
    named = Path(found).absolute()
    real = named.resolve()
    # The project's copy is inside already, and a link in it must not choose what is mounted.
    if project and any(step.resolve().is_relative_to(project) for step in (named, *named.parents)):
        return Program(str(named), None)
    if "node_modules" in real.parts:  # the outermost, since the package for this platform may be a sibling
        tree = Path(*real.parts[: real.parts.index("node_modules") + 1])
    elif preset.whole_folder and not holds_home(str(real.parent)):
        tree = real.parent
    elif named.parent.name in ("bin", "shims"):  # the toolchains bring it, and a shim goes by its own name
        return Program(str(named), None)
    else:
        tree = real
    return Program(str(real), None if is_within(str(tree), SYSTEM) else str(tree))
