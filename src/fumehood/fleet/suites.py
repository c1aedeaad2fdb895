"""A Markdown test travels to its sandbox's node, since its steps work on the browser and the gateway directly."""

from typing import cast

from fumehood.agents.models import ModelOptions
from fumehood.agents.outcome import RunResult
from fumehood.agents.plan import Plan
from fumehood.agents.runner import Manner, Runner
from fumehood.agents.variables import Values
from fumehood.errors import UsageError
from fumehood.fleet.messages import Assignment
from fumehood.policy.units import Duration
from fumehood.sandbox.asynchronous import AsyncSandbox


def assignment(plan: Plan, manner: Manner) -> Assignment:
    if manner.media.paths or manner.media.choices.vision or manner.cache_dir:
        raise UsageError("--attach, --vision and --cache-dir do not work on a fleet; leave them out")
    return Assignment(
        plan.title,
        plan.test,
        plan.steps,
        dict(plan.values.variables),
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
