"""A call of a model by one of fumehood's own loops."""

from fumehood.policy.actions import Action, Ask, Decision, Remedy, State, asking
from fumehood.policy.model import Policy
from fumehood.policy.rules import job, network


def call(policy: Policy, state: State, action: Action) -> Decision:
    """The prompt may hold all that the job has read, so a hosted model is one more place for data to go."""
    model = action.model
    assert model
    if model.local:
        return Decision("allow", "model.local", f"{model.name} runs on this machine")
    if state.local_only:
        return Decision("deny", "local-only", f"{model.name} is hosted, and this run is local only")
    if refusal := network.barred(policy.network, action):
        return refusal
    if model.named:
        return Decision("allow", "model.named", f"the owner named {model.name}")
    if not (sources := job.exposed(policy, state, action)):
        return Decision("allow", "model.auto", "the run holds no private data that may not go there")
    reason = (
        f"this run holds private data from {' and '.join(sources)}, which would reach a hosted model "
        f"that the owner has not named with --model {model.name}"
    )
    return asking(Ask("flow", reason, Remedy("flow.share_with", action.host), reason), writes=False)
