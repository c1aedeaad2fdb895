"""Private and metadata addresses are tested here, on the decision alone. Nothing is sent to them."""

from ipaddress import IPv4Address, IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import Policy
from fumehood.policy import addresses, hosts
from fumehood.policy.actions import Action, State
from fumehood.policy.decide import decide
from fumehood.policy.operations import readings

EVERYTHING = {"write": ["*"], "tunnel": ["*:443"]}


def request(host="a.test", method="GET", **fields):
    usual = {"kind": "http", "scheme": "https", "port": 443, "target": "/"}
    return Action(host=hosts.canonical(host), method=method, **usual | fields)


def verdict(action, state=None, workspace=None, **network):
    return decide([Policy(network=network, workspace=workspace or {})], state or State(), action).verdict


def test_nothing_is_allowed_by_default_or_by_an_empty_list():
    assert verdict(request()) == verdict(request(), allow=[]) == "deny"
    assert decide([], State(), request()).verdict == "deny"
    assert verdict(request(), allow=["a.test"]) == "allow"


def test_a_crash_in_a_check_denies():
    policy = Policy(network={"allow": ["*"]})
    assert decide([policy], State(), request(address="1.1.1.1")).allowed
    assert decide([policy], State(), request(address="no address")).rule == "error"


@pytest.mark.parametrize(
    ("host", "expected"),
    [("x.a.test", "allow"), ("X.A.TEST.", "allow"), ("y.x.a.test", "allow")]
    + [
        (host, "deny")
        for host in ("no.a.test", "No.A.Test.", "\uff4eo.a.test", "no\u3002a.test", "xa.test", "a.test")
    ],
)
def test_one_host_has_one_verdict(host, expected):
    assert verdict(request(host), allow=["*.A.Test"], deny=["NO.a.test"]) == expected


def test_ports():
    assert [verdict(request(port=port), allow=["a.test"]) for port in (80, 443, 8443)] == [
        "allow",
        "allow",
        "deny",
    ]
    assert [verdict(request(port=port), allow=["a.test:8443"]) for port in (443, 8443)] == ["deny", "allow"]
    assert verdict(request(port=8443), allow=["a.test:8443"], deny=["a.test"]) == "deny"


@pytest.mark.parametrize(
    "action",
    [
        request(method="POST"),
        request(method="DELETE"),
        request(has_body=True),
        request(upgrade=True),
        request(overridden=True),
    ],
)
def test_a_write_needs_write(action):
    assert verdict(action, allow=["a.test"]) == "ask"
    assert verdict(action, write=["a.test"]) == verdict(request(), write=["a.test"]) == "allow"


def test_unlisted_can_ask_but_deny_still_wins():
    assert verdict(request(), unlisted="ask") == "ask"
    assert verdict(request(), unlisted="ask", deny=["a.test"], **EVERYTHING) == "deny"


def test_a_pin_allows_no_request():
    pinned, pins = request(address="127.0.0.1"), {"a.test": "127.0.0.1"}
    assert verdict(pinned, resolve=pins) == "deny"
    assert verdict(pinned, resolve=pins, allow=["a.test"]) == "allow"
    assert verdict(request(address="127.0.0.2"), resolve=pins, allow=["a.test"]) == "deny"


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "100.64.0.1",
        "::1",
        "fc00::1",
        "fec0::1",
        "64:ff9b::a00:1",
    ],
)
def test_a_private_address_needs_internal(address):
    assert verdict(request(address=address), **EVERYTHING) == "deny"
    assert verdict(request(address=address), internal=["a.test"]) == "deny"
    assert verdict(request(address=address), internal=["a.test"], **EVERYTHING) == "allow"


def test_this_machines_public_address_counts_as_private():
    assert verdict(request(address="1.1.1.1"), **EVERYTHING) == "allow"
    assert verdict(request(address="1.1.1.1", own_address=True), **EVERYTHING) == "deny"


def spellings(address):
    number, (a, b, c, d) = int(address), address.packed
    ipv6 = (0xFFFF << 32 | number, number, 0x64FF9B << 96 | number, 0x2002 << 112 | number << 80)
    forms = [str(address), str(number), hex(number), f"0{a:o}.0{b:o}.0{c:o}.0{d:o}", f"{a}.{b}.{c << 8 | d}."]
    return forms + [f"[{IPv6Address(each)}]" for each in ipv6]


@given(st.integers(0, 65535), st.sampled_from(["http", "tunnel"]))
def test_link_local_is_never_reached_in_any_spelling(low, kind):
    for spelling in spellings(IPv4Address(0xA9FE0000 | low)):
        assert verdict(request(spelling, kind=kind), **EVERYTHING) == "deny"
        resolved = request(kind=kind, address=hosts.canonical(spelling))
        assert verdict(resolved, internal=["a.test"], **EVERYTHING) == "deny"
    for spelling in spellings(IPv4Address(0x01010000 | low)):
        assert verdict(request(spelling, kind=kind), **EVERYTHING) == "allow"


@pytest.mark.parametrize(
    "address", ["fd00:ec2::254", "100.100.100.200", "168.63.129.16", "fe80::1", "0.0.0.0", "::", "224.0.0.1"]
)
def test_other_metadata_and_special_addresses_are_forbidden(address):
    assert addresses.kind_of(address) == "forbidden"


@given(st.text(max_size=30) | st.text("0123456789abcdefx.:[]%A", max_size=20))
def test_canonical_form_is_a_fixed_point(text):
    try:
        once = hosts.canonical(text)
    except ValueError:
        return
    assert hosts.canonical(once) == once
    assert once.isascii()


@given(
    st.lists(st.sampled_from([{}, {"allow": ["a.test"]}, {"write": ["*"]}, {"unlisted": "ask"}]), min_size=1)
)
def test_the_strictest_policy_wins(networks):
    action, order = request(method="POST"), ["allow", "ask", "deny"]
    together = decide([Policy(network=each) for each in networks], State(), action).verdict
    assert together == max((verdict(action, **each) for each in networks), key=order.index)


def test_the_whole_web_is_not_read_from_a_workspace_with_files():
    files = State(holds_files=True)
    assert verdict(request(), allow=["*"]) == "allow"
    assert verdict(request(), files, allow=["*"]) == "ask"
    assert verdict(request(), files, {"private": False}, allow=["*"]) == "allow"


@pytest.mark.parametrize(
    ("method", "url", "expected"),
    [
        ("GET", "pypi.org/simple/requests/", "allow"),
        ("HEAD", "files.pythonhosted.org/packages/a/b.whl", "allow"),
        ("GET", "registry.npmjs.org/@scope%2fname", "allow"),
        ("GET", "registry.npmjs.org/@scope/name/-/name-1.0.0.tgz", "allow"),
        ("GET", "index.crates.io/se/rd/serde", "allow"),
        ("GET", "proxy.golang.org/golang.org/x/text/@v/list", "allow"),
        ("POST", "github.com/a/b.git/git-upload-pack", "allow"),
        ("POST", "github.com/a/b.git/git-receive-pack", "deny"),
        ("POST", "pypi.org/legacy/", "deny"),
        ("PUT", "registry.npmjs.org/name", "deny"),
        ("GET", "pypi.org/search/", "deny"),
        ("GET", "pypi.org/simple/../search/", "deny"),
        ("GET", "pypi.org/simple/%252e%252e/search/", "deny"),
        ("GET", "pypi.org/simple/..;/search/", "deny"),
    ],
)
def test_presets_go_by_method_and_path(method, url, expected):
    host, _, path = url.partition("/")
    action = request(host, method, target=f"/{path}")
    assert verdict(action, presets=["python", "node", "rust", "go", "github"]) == expected
    assert verdict(action) == "deny"


@given(st.lists(st.sampled_from(["a", "/", ".", "%2e", "%2F", "\\", ";", "%25", "2e"]), max_size=8))
def test_no_reading_of_an_accepted_path_climbs(parts):
    for reading in readings("/" + "".join(parts)) or ():
        assert ".." not in reading
        assert "." not in reading
