"""Whether a saved tool may start. That grants nothing: each call that it then makes is decided by itself."""

from fumehood.policy.actions import Action, Ask, Decision, asking
from fumehood.policy.saved_tools import SavedToolRules


def start(rules: SavedToolRules, action: Action) -> Decision:
    assert action.saved
    label, rule = f"{action.host}@{action.saved.version}", "saved_tools.unapproved"
    if action.saved.approved:
        return Decision("allow", "saved_tools.approved", f"the owner approved {label}")
    reason = (
        f"{label} is not approved; the owner can read it with `fumehood tool show {label}`, and approve it"
    )
    if action.saved.nested:
        return Decision("deny", "saved_tools.approved", f"a tool can call only approved tools, and {reason}")
    if rules.unapproved == "allow":
        return Decision("allow", rule, f"{label} may run unapproved")
    if rules.unapproved == "ask":
        return asking(Ask(rule, reason, None, f"{rule} {label} {action.saved.sha256}"), writes=False)
    return Decision("deny", rule, reason)
