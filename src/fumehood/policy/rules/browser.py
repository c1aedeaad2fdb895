"""What a browser may do beyond reading: sign in, submit, pay, upload, download, use the clipboard, run script."""

import re
from collections.abc import Sequence
from urllib.parse import unquote_plus

from msgspec.structs import replace

from fumehood.policy.actions import Action, Ask, Decision, Remedy, State, asking
from fumehood.policy.browsing import Place
from fumehood.policy.model import Policy

_ASSETS = ("Image", "Script", "Stylesheet", "Font", "Media")
_CARD = r"(?<![\d.])(?:4\d{3}|5[1-5]\d\d|2[2-7]\d\d|3[47]\d\d|6[0245]\d\d|35\d\d)(?:[ -]?\d){11,12}(?![\d.])"
_CARD_FIELD = r"(?i)card|\bcc|\bpan\b|cv[vc]"
_SEARCHED = 1 << 20
_DOING = {
    "upload": "upload files to",
    "download": "download from",
    "clipboard": "use the clipboard on",
    "script": "run script on",
}


def _lists(places: Sequence[Place], action: Action, *, loosely: bool = False) -> bool:
    return any(
        place.is_at(action.scheme, action.host, action.port)
        and (not action.method or place.covers(action.method, action.path, loosely=loosely))
        for place in places
    )


def _is_bound(policy: Policy, name: str, action: Action) -> bool:
    origins = policy.secrets[name].origins if name in policy.secrets else ()
    return _lists([Place.parse(origin) for origin in origins], action)


def is_named(policy: Policy, state: State, action: Action) -> bool:
    """An origin that [browser], a secret or a saved login names may be read by the browser."""
    rules = policy.browser
    places = (*rules.sign_in, *rules.submit, *rules.pay, *rules.upload, *rules.download)
    named = any(place.is_at(action.scheme, action.host, action.port) for place in places)
    return (
        named
        or action.origin in state.signed_in
        or any(_is_bound(policy, name, action) for name in policy.secrets)
    )


def _passes_luhn(number: str) -> bool:
    digits = [int(each) for each in reversed(number) if each.isdigit()]
    return sum(sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(digits)) % 10 == 0


def _is_payment(policy: Policy, action: Action) -> bool:
    listed = [place for place in policy.browser.payments if place.operation or not action.is_read]
    if _lists(listed, action, loosely=True) or (
        not action.is_read and action.page and action.page.takes_payment
    ):
        return True
    text = unquote_plus(
        action.target.partition("?")[2]
        + " "
        + (action.payload.body[:_SEARCHED].decode("latin-1") if action.payload else "")
    )
    # Long numbers are common in a read's query, and one in ten passes the check digit.
    suspect = not action.is_read or re.search(_CARD_FIELD, text)
    return bool(suspect) and any(map(_passes_luhn, re.findall(_CARD, text)))


def _granted(key: str, action: Action, *, signs_in: bool = False) -> Decision:
    return Decision("allow", f"browser.{key}", f"{key} has {action.origin}", writes=True, signs_in=signs_in)


def _needs(key: str, action: Action, reason: str, *, writes: bool = True, lasting: bool = True) -> Decision:
    grant = f"browser.{key} {action.origin}" if lasting else None
    return asking(
        Ask(f"browser.{key}", reason, Remedy(f"browser.{key}", action.origin), grant), writes=writes
    )


def leaked_secret(policy: Policy, action: Action) -> Decision | None:
    if strays := [name for name in action.secrets if not _is_bound(policy, name, action)]:
        return Decision(
            "deny",
            f"secrets.{strays[0]}",
            f"the request holds the secret {strays[0]}, which is not bound to {action.origin}",
        )
    return None


def request(policy: Policy, state: State, action: Action, by_network: Decision) -> Decision:
    """A submission is decided once, here. `by_network` is what [network] says of the same request."""
    rules, named = policy.browser, is_named(policy, state, action)
    if by_network.verdict == "deny" and not named:
        return by_network
    if _is_payment(policy, action):
        reason = f"this is a payment to {action.origin}"
        return (
            _granted("pay", action)
            if _lists(rules.pay, action)
            else _needs("pay", action, reason, lasting=False)
        )
    if action.is_read:
        return (
            Decision("allow", "browser", "the policy names this origin for the browser")
            if named and not by_network.allowed
            else by_network
        )
    if _lists(rules.sign_in, action):
        return _granted("sign_in", action, signs_in=True)
    if any(action.under_way or state.typed.get(name) == action.origin for name in action.secrets):
        return Decision(
            "allow",
            f"secrets.{action.secrets[0]}",
            "it carries the secret that was typed there",
            writes=True,
            signs_in=True,
        )
    if by_network.allowed:
        return by_network
    has_file = action.payload is not None and b'; filename="' in action.payload.body[:_SEARCHED]
    for key, applies in (("submit", True), ("pay", True), ("upload", has_file)):
        if applies and _lists(getattr(rules, key), action):
            return _granted(key, action)
    if by_network.rule == "network.unlisted" and not named:
        return by_network
    return _needs("submit", action, f"{action.origin} may be read, and this request is a write")


def at_host_port(state: State, action: Action, by_port: Decision) -> Decision:
    """A connection to a host port counts as a write, since it passes unread. The browser's requests are read."""
    signs_in = any(action.under_way or state.typed.get(name) == action.origin for name in action.secrets)
    return replace(by_port, writes=by_port.writes and not action.is_read, signs_in=signs_in)


def permission(policy: Policy, state: State, action: Action) -> Decision:
    key = action.permission
    if key == "secret":
        name = action.arguments["secret"]
        secret = policy.secrets[name]
        if not _is_bound(policy, name, action):
            return Decision(
                "deny",
                f"secrets.{name}",
                f"the secret {name} is not bound to {action.origin}; its origins say where it may be typed",
            )
        if not (action.arguments["password_field"] or secret.totp or secret.field == "any"):
            return Decision(
                "deny",
                f"secrets.{name}",
                f'the secret {name} goes only into a password field, unless it has field = "any"',
            )
        if action.origin in state.scripted:
            return Decision(
                "deny",
                f"secrets.{name}",
                f"script has been run on {action.origin}, and could be waiting for the secret",
            )
        return Decision("allow", f"secrets.{name}", f"origins has {action.origin}")
    if key == "script" and action.origin in state.signed_in:
        return Decision(
            "deny",
            "browser.script",
            f"{action.origin} is signed in to, so script there could read its secrets",
        )
    if _lists(getattr(policy.browser, key), action):
        return Decision("allow", f"browser.{key}", f"{key} has {action.origin}", writes=key == "upload")
    return _needs(
        key, action, f"no rule lets the browser {_DOING[key]} {action.origin}", writes=key == "upload"
    )


def signed_in_with(policy: Policy, typed_at: Action, came_from: Sequence[Action]) -> list[str]:
    """At an identity provider, the sign-in is also to the site that sent us, if the owner trusts that with writes."""
    rules, origins = policy.browser, [typed_at.origin]
    if _lists(rules.sign_in, typed_at) and (
        site := next((each for each in came_from if each.origin != typed_at.origin), None)
    ):
        written = any(
            each.host != "*" and each.matches(site.host, site.port) for each in policy.network.write
        )
        origins += [site.origin] if written or _lists((*rules.submit, *rules.sign_in), site) else []
    return origins


def may_carry(policy: Policy, state: State, action: Action, source: str) -> bool:
    """Whether the browser may take this signed-in origin's data there unasked."""
    if action.compartment != "browser" or source not in state.signed_in:
        return False
    rules, page = policy.browser, action.page
    if action.origin in state.signed_in[source] or _lists((*rules.sign_in, *rules.pay), action):
        return True
    by_name = any(
        each.host != "*" and each.matches(action.host, action.port)
        for each in (*policy.network.allow, *policy.network.write)
    )
    own = page is not None and (
        page.frame_origin in state.signed_in[source]
        or any(place.url == page.frame_origin for place in rules.pay)
    )
    return by_name and own and action.is_read and page is not None and page.resource in _ASSETS
