"""A Markdown test travels to its sandbox's node, since its steps work on the browser and the gateway directly."""

from typing import cast

from fumehood.agents.models import ModelOptions
from fumehood.agents.outcome import RunResult
from fumehood.agents.plan import Plan
from fumehood.agents.runner import Manner, Runner
from fumehood.agents.variables import Values, Variable
from fumehood.errors import UsageError
from fumehood.fleet.messages import Assignment
from fumehood.policy.units import Duration
from fumehood.record.masker import Masker
from fumehood.sandbox.asynchronous import AsyncSandbox


def _needed(plan: Plan) -> dict[str, Variable]:
    """A secret keeps its value only if the node gets that anyway, and so must mask it."""
    variables = plan.values.variables
    plain = [each.value or "" for each in variables.values() if not each.secret]
    sent = "\n".join([plan.test, plan.url or "", plan.identity, *(step.text for step in plan.steps), *plain])

    def is_needed(name: str, value: str) -> bool:
        (masker := Masker()).add(value)
        return plan.values.secrets[name] in plan.secrets or masker.text(sent) != sent

    return {
        name: each._replace(value=None)
        if each.secret and each.value and not is_needed(name, each.value)
        else each
        for name, each in variables.items()
    }


def masked(result: RunResult, plan: Plan) -> RunResult:
    """Of the secrets that the node was not given, in case a page has shown one."""
    masker = plan.values.masker
    for name in ("summary", "not_run", "values", "denials"):
        setattr(result, name, masker.value(getattr(result, name)))
    for step in result.steps:
        step.remark = masker.text(step.remark)
    return result


def assignment(plan: Plan, manner: Manner) -> Assignment:
    if manner.media.paths or manner.media.choices.vision or manner.cache_dir:
        raise UsageError("--attach, --vision and --cache-dir do not work on a fleet; leave them out")
    return Assignment(
        plan.title,
        plan.test,
        plan.steps,
        _needed(plan),
        plan.values.secrets,
        plan.url,
        plan.identity,
        float(manner.seconds),
        manner.max_steps,
        dict(manner.model),
        manner.cache,
    )


async def carry_out(box: AsyncSandbox, it: Assignment) -> RunResult:
    values = Values(it.variables, box.policy)
    values.secrets = it.aliases  # they were chosen before the policy had them
    for value in values.hidden:
        box.job.masker.add(value)
    plan = Plan(it.title, it.test, it.steps, values, box.policy, it.url, identity=it.identity)
    manner = Manner(Duration(it.seconds), it.max_steps, cast(ModelOptions, it.model), cache=it.cache)
    return await Runner(box, plan, manner).run()
