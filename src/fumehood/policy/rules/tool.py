"""A host tool's call, by its arguments."""

from fumehood.policy.actions import Action, Ask, Decision, State, asking
from fumehood.policy.conditions import Condition
from fumehood.policy.services import ToolRules


def call(rules: ToolRules | None, state: State, action: Action) -> Decision:
    """`ask = true` is what remains; an `ask` with conditions wins over `allow`."""
    rule, rules = f"tools.{action.host}", rules or ToolRules()
    if action.compartment != "code":
        return Decision("deny", rule, "a page cannot call a host tool")

    def met(listed: bool | tuple[dict[str, Condition], ...]) -> bool:
        return not isinstance(listed, bool) and any(
            all(
                condition.holds(action.arguments.get(name), state.vouched) for name, condition in each.items()
            )
            for each in listed
        )

    def may_be_met(each: dict[str, Condition]) -> bool:
        return all(
            condition.may_hold(action.arguments.get(name), state.vouched) for name, condition in each.items()
        )

    restricted = not isinstance(rules.ask, bool) and any(map(may_be_met, rules.ask))
    allowed = rules.allow is True or met(rules.allow)
    if allowed and not restricted:
        return Decision("allow", f"{rule}.allow", "the arguments meet its allow rule", writes=not rules.read)
    if allowed or rules.ask is True or met(rules.ask) or not (rules.allow or rules.ask):
        return asking(
            Ask(f"{rule}.ask", f"no rule lets {action.origin} be called so, unasked"), writes=not rules.read
        )
    return Decision("deny", rule, "the arguments meet none of its rules")
