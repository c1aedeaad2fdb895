"""A model's API is itself a way out, and costs money: what its provider may do, and how many tokens."""

from fumehood.policy.actions import Action, Decision, Remedy, State
from fumehood.policy.payload import Ambiguous
from fumehood.policy.sections import Network
from fumehood.policy.services import Service

MOST_CALLS = 64  # at once; a call's tokens are known only at its end, so this bounds what can pass the cap
_WHAT = {"url_inputs": "fetch a URL", "mcp": "call a remote MCP server"}


def is_call(action: Action) -> bool:
    """A request with a body, or a WebSocket's message."""
    return action.has_body or bool(action.payload and action.payload.body)


def refusal(network: Network, name: str, service: Service, state: State, action: Action) -> Decision | None:
    """A call that is under way may finish."""
    if not service.model_api or action.under_way or not is_call(action):
        return None
    rule = f"services.{name}"
    for place, most, key in (("network", network.max_tokens, ""), (rule, service.max_tokens, action.origin)):
        if most and (spent := state.spent.get(key)):
            if spent.tokens >= most:
                reason = f"the budget is used up: max_tokens is {most:,}"
                return Decision("deny", f"{place}.max_tokens", reason)
            if spent.calls >= MOST_CALLS:
                reason = f"{MOST_CALLS} calls of a model are under way; wait for one to end"
                return Decision("deny", f"{place}.max_tokens", reason)
    try:
        if action.payload is None:
            raise Ambiguous("its body is too large to be judged")
        if unwanted := sorted(action.payload.provider_work - set(service.provider_may)):
            what = _WHAT.get(unwanted[0], f"use its own {unwanted[0]}")
            reason = f"the call asks the model's provider to {what}, which the gateway could not watch"
            return Decision(
                "deny", f"{rule}.provider_may", reason, Remedy(f"{rule}.provider_may", unwanted[0])
            )
    except Ambiguous as doubt:
        return Decision("deny", rule, f"the service {name}: {doubt}")
    return None
