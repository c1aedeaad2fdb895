"""What the owner has asked for, checked before anything starts."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

from fumehood.agents import plan
from fumehood.agents.bounds import seconds_of
from fumehood.agents.models import ModelOptions
from fumehood.agents.plan import Given, Plan
from fumehood.agents.runner import Manner
from fumehood.agents.runs import LoopOptions, take_manner
from fumehood.agents.tasks.protection import Protection
from fumehood.agents.testfile import find_tests
from fumehood.errors import UsageError
from fumehood.gateway.job import Job
from fumehood.policy.model import Policy
from fumehood.record.home import state_home
from fumehood.sandbox.asynchronous import AsyncSandbox
from fumehood.sandbox.bridge import Facade
from fumehood.sandbox.files import StrPath
from fumehood.sandbox.options import Options, settings
from fumehood.sandbox.results import Result
from fumehood.workspace.project import check_project

_USUAL_STEPS, _USUAL_SECONDS = 200, 1800
_LONGEST_TEXT = 200_000
_COPY = {"workspace": {"mode": "copy"}}


@runtime_checkable
class Worker(Protocol):
    """An agent that runs inside, such as a Harness."""

    policy: Policy

    async def run(self, box: AsyncSandbox, prompt: str, *, resume: bool = False) -> Result: ...


class TaskOptions(LoopOptions, total=False):
    """A sandbox's options and the model's. Here `timeout` is the agent's, and 30 minutes unless given."""

    verify: str | Sequence[str]
    setup: str | Sequence[str]
    verify_test: StrPath | Sequence[StrPath]
    url: str | None  # where the Markdown tests start
    variables: str | Mapping[str, Any] | None  # theirs
    protect: str | Sequence[str]
    baseline: bool
    issue: str | None  # somebody else's text: data for the agent, and no part of the request
    harness: object
    vision: bool
    pr: bool
    name: str | None  # a task of this name that was killed goes on where it was
    artifacts: StrPath | None


class Order(NamedTuple):
    request: str
    issue: str
    project: str
    policy: Policy  # with the flags, and without the harness's model
    flags: dict[str, Any]
    manner: Manner
    worker: Worker | None
    setup: list[str]
    verify: list[str]
    tests: list[Plan]
    protection: Protection
    baseline: bool
    vision: bool

    @property
    def tell(self) -> Callable[[str], object]:
        return self.flags.get("progress") or (lambda _: None)

    @property
    def agents_policy(self) -> Policy:
        own = self.worker.policy if self.worker else self.policy
        return own.at_least(self.policy.isolation).widened(_COPY)


def _texts(flags: dict[str, Any], name: str) -> list[str]:
    given = flags.pop(name, None)
    listed = [given] if isinstance(given, str | os.PathLike) else [] if given is None else given
    if not isinstance(listed, list | tuple) or not all(
        isinstance(each, str | os.PathLike) and str(each).strip() and "\0" not in str(each) for each in listed
    ):
        raise UsageError(f"--{name.replace('_', '-')} takes text that is not empty")
    return [os.fspath(each) for each in listed]


def _plans(paths: list[str], given: Given) -> list[Plan]:
    """They are read now, from the owner's own files. Their policies are not used, so they need no trust."""
    if paths and not (found := find_tests(paths)):
        raise UsageError("--verify-test names no *_test.md file; check the path")
    plans = [plan.of_test(path, given) for path in (found if paths else ())]
    for each in plans:
        if each.secrets or each.profile:
            raise UsageError(
                f"{each.test} would hand a secret or a login to the agent's code; use a dummy account"
            )
    return plans


def _worker(harness: object, model: ModelOptions) -> Worker | None:
    worker = harness._core if isinstance(harness, Facade) else harness
    if not (worker is None or isinstance(worker, Worker)):
        raise UsageError('harness takes a Harness, such as Harness("claude", policy, workspace)')
    if worker and model.get("local_only"):
        raise UsageError("--local-only cannot bind a harness's own model; drop one")
    return worker


def order_of(request: str, policy: Policy | None, workspace: StrPath, flags: dict[str, Any]) -> Order:
    """Blocks. What stays in `flags` is the sandbox's."""
    issue = flags.pop("issue", None) or ""
    if not isinstance(request, str) or not request.strip() or not isinstance(issue, str):
        raise UsageError('give a request, such as "Fix the failing test"')
    if len(request) > _LONGEST_TEXT:
        raise UsageError(f"the request has over {_LONGEST_TEXT:,} characters; put the details in a file")
    project = check_project(workspace, state_home())
    verify, setup, paths, globs = (
        _texts(flags, name) for name in ("verify", "setup", "verify_test", "protect")
    )
    flags["timeout"] = seconds_of(flags.get("timeout") or _USUAL_SECONDS)
    flags["max_steps"] = _USUAL_STEPS if flags.get("max_steps") is None else flags["max_steps"]
    manner = take_manner(flags)
    worker = _worker(flags.pop("harness", None), manner.model)
    url, variables = flags.pop("url", None), flags.pop("variables", None)
    baseline, vision = flags.pop("baseline", True), flags.pop("vision", False)
    flags["job"] = flags.get("job") or Job(request)
    flags["title"] = flags.get("title") or f"task {request}"
    whole = settings(policy, cast(Options, flags)).policy.widened(_COPY)
    if not (verify or paths):
        if not whole.review.test:
            raise UsageError("nothing would check the result; give --verify COMMAND or --verify-test FILE")
        verify = [whole.review.test]
    tests = _plans(paths, Given(whole, url, variables, workspace=project, trust=True))
    protection = Protection(project, [*setup, *verify], globs)
    return Order(
        request,
        issue,
        project,
        whole,
        flags,
        manner,
        worker,
        setup,
        verify,
        tests,
        protection,
        baseline,
        vision,
    )
