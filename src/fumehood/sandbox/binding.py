"""What a booted sandbox is given before its first command."""

import os
from pathlib import Path

from fumehood.gateway.boundary import Boundary
from fumehood.gateway.job import Job
from fumehood.isolation.backend import OWN_FILES, WORKSPACE, Machine, at_home
from fumehood.isolation.egress import PROXY_ENVIRONMENT
from fumehood.policy.base import plain
from fumehood.policy.model import Policy
from fumehood.policy.packages import Locked
from fumehood.policy.units import Duration, Size
from fumehood.record.home import real_file
from fumehood.record.recorder import Recorder
from fumehood.sandbox.options import Settings
from fumehood.sandbox.watchdog import resources_for
from fumehood.saved.snapshots import Launch
from fumehood.saved.start import Start
from fumehood.threads import offload
from fumehood.workspace.copy import Workspace
from fumehood.workspace.project import read_small

# npm would post the dependency list for an audit, which no preset allows.
QUIET_TOOLS = {"npm_config_audit": "false", "npm_config_update_notifier": "false", "UV_LINK_MODE": "copy"}
_MOST_WITHHELD = 1000


def furnish(home: Path, machine: Machine, workspace: Workspace, boundary: Boundary) -> None:
    files = dict(machine.home_files)
    for name, content in boundary.planted_files.items():
        if not os.path.lexists(
            home / name.partition("/")[0]
        ):  # a template or an earlier run may have its own
            files[name] = content
    if workspace.survey and workspace.survey.git_identity:
        identity, restored = workspace.survey.git_identity, read_small(f"{home}/.gitconfig") or b""
        files[".gitconfig"] = identity + restored.replace(identity, b"")
    for name, content in files.items():
        real_file(home, name, content, machine.file_owner)


def environment(machine: Machine, boundary: Boundary, settings: Settings, launch: Launch) -> dict[str, str]:
    chosen = boundary.checked(launch.env | settings.policy.env | settings.env)
    if launch.path:
        folders = (os.path.join(WORKSPACE, at_home(each)) for each in launch.path)
        chosen["PATH"] = ":".join([*folders, chosen.get("PATH", machine.environment["PATH"])])
    whole = machine.environment | PROXY_ENVIRONMENT | QUIET_TOOLS | chosen | boundary.secrets.placeholders
    if settings.owner.tools:
        whole["PYTHONPATH"] = ":".join(filter(None, (whole.get("PYTHONPATH"), f"{OWN_FILES}/python")))
    return whole


def needs_locks(job: Job, policy: Policy) -> bool:
    may_be_private = (
        job.state.private
        or policy.services
        or policy.tools
        or policy.opens_the_web
        or policy.workspace.private
    )
    return bool(may_be_private) or policy.network.packages == "locked"


async def join_job(job: Job, policy: Policy, workspace: Workspace, start: Start) -> None:
    state, found = job.state, start.source.about.locked if start.source else Locked()
    state.holds_files |= workspace.holds_files or start.is_whole or bool(start.named)
    if workspace.survey and needs_locks(job, policy):
        from fumehood.workspace.lockfiles import locked

        found = await offload(locked, workspace.survey)
    if found.packages:
        state.locked = Locked(state.locked.packages | found.packages, state.locked.urls | found.urls)


def record_start(
    recorder: Recorder,
    settings: Settings,
    machine: Machine,
    workspace: Workspace,
    start: Start,
    life: Duration,
) -> None:
    policy, survey = settings.policy, workspace.survey
    everywhere = dict.fromkeys(("disk", "cpu_time"), "watched") | dict.fromkeys(
        ("output", "timeout"), "enforced"
    )
    recorded = plain(policy.sections)
    if isinstance(policy.approvals.notify, str):  # a webhook's path is its password
        recorded["approvals"]["notify"] = "/".join(policy.approvals.notify.split("/")[:3])
    recorder.commit(
        "run.start",
        title=settings.title,
        project=workspace.project,
        tenant=start.tenant,
        **start.described,
        isolation=policy.isolation,
        policy=recorded,
        policy_source=policy.source,
        narrowed_by=[plain(each.network) for each in settings.owner.narrow],
        dry_run=settings.owner.dry_run,
        supervised=settings.owner.supervised,
        env=sorted(settings.env),
        mounts=[
            {"target": each.target, "kind": each.kind, "writable": not each.read_only}
            | ({"source": each.source} if each.kind != "own" else {})
            for each in machine.volumes
        ],
        limits=plain(policy.limits)
        | {"memory": str(Size(resources_for(policy).memory)), "timeout": str(life)},
        enforcement=machine.enforcement | everywhere,
        mechanism=machine.mechanism,
        withheld=dict(list(survey.withheld.items())[:_MOST_WITHHELD]) if survey else {},
    )
    for note in start.notes:
        recorder.note("failure", reason=note)
    for name in (".venv", "venv") if survey and not start.source else ():
        python = os.path.realpath(link := f"{workspace.path}/{name}/bin/python")
        if os.path.islink(link) and not any(
            Path(python).is_relative_to(each.target) for each in machine.volumes if each.kind == "shared"
        ):
            reason = f"{name} runs on {python}, which is not inside; put its folder on your PATH, or name it in mounts"
            recorder.note("failure", reason=reason)
