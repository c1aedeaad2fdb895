"""Operations, judged as a server would read the request."""

import json
import posixpath
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import Policy, PolicyError
from fumehood.policy.actions import Action, State
from fumehood.policy.decide import decide
from fumehood.policy.packages import Locked, file_at, package
from fumehood.policy.payload import Payload

OPEN = {"write": ["*", "api.test"], "tunnel": ["*:443"]}


def call(line, body=None, kind="application/json", /, host="api.test", **fields):
    method, target = line.split(" ", 1)
    data = b"" if body is None else body.encode() if isinstance(body, str) else json.dumps(body).encode()
    payload = Payload(target.partition("?")[2], kind, data)
    usual = {
        "kind": "http",
        "scheme": "https",
        "port": 443,
        "has_body": bool(data),
        "content_type": kind,
        "payload": payload,
    }
    return Action(host=host, method=method, target=target, **usual | fields)


def judge(action, **lists):
    decision = decide(
        [Policy(services={"api": {"url": "https://api.test", **lists}}, network=OPEN)], State(), action
    )
    assert decision.rule != "error"
    return decision


def verdict(action, **lists):
    return judge(action, **lists).verdict


LISTS = {
    "allow": ["GET /v1/orders", "GET /v1/orders/*", "POST /v1/*:note"],
    "read": ["POST /v1/reports/**"],
    "ask": ["POST /v1/prices"],
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (line, "allow")
        for line in (
            "GET /v1/orders?page=2",
            "HEAD /v1/orders",
            "GET /v1/orders/7",
            "GET /v1/%6frders",
            "POST /v1/reports/a/b",
            "POST /v1/7:note",
        )
    ]
    + [("POST /v1/prices", "ask")]
    + [
        (line, "deny")
        for line in (
            "DELETE /v1/orders/7",
            "GET /v1/orders/7/customer",
            "GET /v1/orders/",
            "GET /v1/orders/7%2fcustomer",
            "GET /v1/orders/7%5ccustomer",
            "GET /v1/orders/..",
            "GET /v1/orders/%2e%2E",
            "GET /v1/orders/7%00",
            "POST /v1/7:delete",
            "POST /v1/reports/../prices",
            "POST /v1/reports/..%2fprices",
            "POST /v1/reports/%252e%252e/prices",
            "POST /v1/reports/..;/prices",
            "POST /v1/reports/a?_method=DELETE",
            "POST /v1/reports/a?x=1;%5Fmethod=DELETE",
            "POST /v1/reportsX",
        )
    ],
)
def test_only_listed_operations_go_whatever_else_is_allowed(line, expected):
    assert verdict(call(line), **LISTS) == expected


def test_a_read_is_what_the_list_says():
    assert [judge(call(line), **LISTS).writes for line in ("POST /v1/reports/a", "POST /v1/7:note")] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("a=1&_method=DELETE", "application/x-www-form-urlencoded"),
        ("%5fmethod=PUT", ""),
        ('{"\\u005fmethod": "DELETE"}', "application/json"),
        (
            '--b\r\nContent-Disposition: form-data; name="_method"\r\n\r\nPUT\r\n--b--',
            "multipart/form-data; boundary=b",
        ),
    ],
)
def test_a_body_cannot_override_the_method(body, kind):
    assert verdict(call("POST /v1/reports/a", body, kind), **LISTS) == "deny"
    assert verdict(call("POST /v1/reports/a", body.replace("method", "note"), kind), **LISTS) == "allow"


@pytest.mark.parametrize("other", [{"scheme": "http", "port": 80}, {"kind": "tunnel"}, {"overridden": True}])
def test_no_other_rule_is_a_way_around(other):
    assert verdict(call("GET /v1/orders", **other), **LISTS) == "deny"
    assert verdict(call("GET /v1/orders", host="other.test", **other), **LISTS) == "allow"


def test_the_same_server_by_another_name_is_no_way_around():
    network = {
        "tunnel": ["db.test:443", "db.test:22"],
        "resolve": dict.fromkeys(("api.test", "db.test"), "127.0.0.1"),
    }
    policy = Policy(services={"api": {"url": "https://api.test"}}, network=network)
    tunnels = [Action(kind="tunnel", host="db.test", port=port, address="127.0.0.1") for port in (443, 22)]
    assert [decide([policy], State(), each).verdict for each in tunnels] == ["deny", "allow"]


def test_a_pattern_does_not_cover_a_websocket_or_a_body():
    assert (
        verdict(call("GET /exec", upgrade=True), allow=["GET /**"])
        == verdict(call("GET /a", {}), allow=["GET /a"])
        == "ask"
    )
    assert (
        verdict(call("GET /exec", upgrade=True), allow=["GET /exec"])
        == verdict(call("GET /a", {}), read=["GET /a"])
        == "allow"
    )


@pytest.mark.parametrize(
    "path",
    [
        "/v1/prices",
        "/v1/PRICES",
        "/v1/prices/",
        "/v1//prices",
        "/v1/prices.json",
        "/v1/prices;a",
        "/v1/%70rices",
    ],
)
def test_ask_wins_over_a_wider_allow_in_any_spelling(path):
    lists = {"allow": ["POST /v1/**"], "ask": ["POST /v1/prices"]}
    assert verdict(call(f"POST {path}"), **lists) == "ask"
    assert verdict(call("POST /v1/notes"), **lists) == "allow"


def test_a_yes_for_the_run_never_covers_an_entry_that_asks_each_time():
    lists = {"ask": [{"operation": "POST /v1/**", "for_run": True}, "POST /v1/refunds", "POST /**"]}
    assert [
        bool(judge(call(f"POST /v1/{path}"), **lists).asks[0].grant)
        for path in ("replies", "refunds", "Refunds/")
    ] == [True, False, False]


def test_many_fragments_and_aliases_without_terms():
    query = "{...A}" * 1000 + "fragment A on Q{" + " ".join(f"...f{n}" for n in range(1000)) + " orders}"
    assert (
        verdict(
            call("POST /graphql", {"query": query}),
            read=[{"operation": "POST /graphql", "graphql": {"type": "query"}}],
        )
        == "allow"
    )
    lists = {"read": ["POST /graphql"], "drop_fields": ["customer.phone"]}
    assert [
        verdict(call("POST /graphql", {"query": f"{{customer{{{field}}}}}"}), **lists)
        for field in ("phone", "p:#x\nphone")
    ] == ["allow", "deny"]


FILES = "files.pythonhosted.org/packages/ab/cd/" + "e" * 60


@pytest.mark.parametrize(
    ("url", "when_locked", "when_private"),
    [
        (f"{FILES}/six-1.16.0-py3-none-any.whl", "allow", "allow"),
        ("pypi.org/simple/other/", "allow", "ask"),
        ("registry.npmjs.org/ms/-/ms-2.1.3.tgz", "allow", "allow"),
        ("files.pythonhosted.org/packages/DATA/six-1.16-py3-none-any.whl", "ask", "ask"),
        ("registry.npmjs.org/DATA/ms/-/ms-2.1.3.tgz", "ask", "ask"),
        ("proxy.golang.org/a.test/m/@v/DATA.info", "allow", "ask"),
        (f"{FILES}/evil-v1.0.egg", "ask", "ask"),
        ("registry.npmjs.org/evil/-/evil-1.0.0.tgz;x", "ask", "ask"),
    ],
)
def test_only_what_is_locked_goes_unasked_at_a_registry(url, when_locked, when_private):
    named = [package("python", "six", "1.16.0"), package("node", "ms", "2.1.3"), package("go", "a.test/m")]
    host, _, path = url.partition("/")
    action, presets = call(f"GET /{path}", host=host), {"presets": ["python", "node", "go"]}
    locked = Locked(frozenset(named))
    assert (
        decide([Policy(network=presets | {"packages": "locked"})], State(locked=locked), action).verdict
        == when_locked
    )
    assert (
        decide([Policy(network=presets)], State(locked=locked, private={"x"}), action).verdict == when_private
    )


def test_a_narrower_entry_is_an_exception_to_ask():
    lists = {"read": ["POST /v1/reports/**"], "ask": ["POST /**"]}
    assert [verdict(call(f"POST /v1/{path}"), **lists) for path in ("reports/a", "prices")] == [
        "allow",
        "ask",
    ]


PARTS = ["/", "/", "safe", "admin", ".", "..", "%2e", "%2f", "%25", "2e", "2f", "\\", ";", "%3f"]


@given(st.lists(st.sampled_from(PARTS), max_size=8))
def test_an_allowed_path_stays_below_its_pattern_however_it_is_normalised(parts):
    path = "/safe/" + "".join(parts)
    if verdict(call(f"GET {path}"), allow=["GET /safe/**"]) == "allow":
        for decoded in (path, unquote(path), unquote(unquote(path))):
            normal = posixpath.normpath(
                "/".join(each.split(";")[0] for each in decoded.replace("\\", "/").split("/"))
            )
            assert f"{normal}/".startswith("/safe/")


@given(
    st.lists(st.sampled_from(["a", "b", "*"]), min_size=1, max_size=3),
    st.booleans(),
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
)
def test_a_star_is_one_segment_and_two_are_the_rest(pattern, rest, path):
    fits = (len(path) >= len(pattern) if rest else len(path) == len(pattern)) and all(
        p in ("*", s) for p, s in zip(pattern, path, strict=False)
    )
    assert (
        verdict(call("GET /" + "/".join(path)), allow=["GET /" + "/".join(pattern + ["**"] * rest)])
        == "allow"
    ) == fits


@pytest.mark.parametrize(
    ("query", "expected"),
    [("action=list&n=5", "allow"), ("n=10&action=%6cist&x=1", "allow")]
    + [
        (query, "deny")
        for query in (
            "n=5",
            "action=list&n=11",
            "action=list&n=1e9",
            "action=list&action=drop&n=1",
            "action=list&n=1&ACTION=drop",
            "action=list&n=1&action[]=drop",
            "action=list&n=1&x=;action=drop",
        )
    ],
)
def test_query_values(query, expected):
    rule = {"operation": "GET /api", "query": {"action": "list", "n": {"max": 10}}}
    assert verdict(call(f"GET /api?{query}"), allow=[rule]) == expected


@pytest.mark.parametrize(
    ("target", "body", "kind", "expected"),
    [
        (
            "/api",
            '{"action": "list", "items": [{"n": 1}, {"n": 2}]}',
            "application/json; charset=UTF-8",
            "allow",
        ),
        ("/api", '{"action": "list", "items": [{"n": 1}, {"n": 99}]}', "application/json", "deny"),
        ("/api", '{"action": "list", "items": [{"n": 1}, {}]}', "application/json", "deny"),
        ("/api", '{"action": "list", "items": [{"n": true}]}', "application/json", "deny"),
        ("/api", '{"action": "drop", "action": "list", "items": [{"n": 1}]}', "application/json", "deny"),
        ("/api", '{"action": "list", "Action": "drop", "items": [{"n": 1}]}', "application/json", "deny"),
        ("/api?action=drop", '{"action": "list", "items": [{"n": 1}]}', "application/json", "deny"),
        ("/api", '{"action": "list", "items": [{"n": 1}]}', "application/x-www-form-urlencoded", "deny"),
        ("/api", '{"action": "list", "items": [{"n": 1}]}', "application/json; charset=utf-7", "deny"),
        ("/api", "[" * 100_000, "application/json", "deny"),
    ],
    ids=range(10),
)
def test_json_fields(target, body, kind, expected):
    rule = {"operation": "POST /api", "json": {"action": ["list", "count"], "items.n": {"min": 0, "max": 10}}}
    assert verdict(call(f"POST {target}", body, kind), read=[rule]) == expected


@pytest.mark.parametrize(
    "body", ['{"n": 500}', '{"n": "500"}', '{"N": 500}', '{"n": 1, "n": 500}', "{}", '{"n": [1, 500]}']
)
def test_an_ask_with_terms_cannot_be_slipped_past(body):
    lists = {"allow": ["POST /pay"], "ask": [{"operation": "POST /pay", "json": {"n": {"min": 100}}}]}
    assert verdict(call("POST /pay", body), **lists) != "allow"
    assert verdict(call("POST /pay", '{"n": 5}'), **lists) == "allow"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"query": "{ orders { id } __typename }"}, "allow"),
        (
            {
                "query": '# mutation\nquery update { a: orders(note: "mutation { x }") { id } }',
                "variables": {},
            },
            "allow",
        ),
        ([{"query": "{ orders { id } }"}, {"query": "query { ...F } fragment F on Query { shop }"}], "allow"),
        ({"query": "mutation { setPrice }"}, "ask"),
        ({"query": "mutation { orders }"}, "deny"),
        ({"query": "{ orders: customers { id } }"}, "deny"),
        ({"query": "{ ...F } fragment F on Query { ... { customers } ...F }"}, "deny"),
        ({"query": "query A { orders } mutation B { refund }", "operationName": "A"}, "deny"),
        ([{"query": "{ orders }"}, {"query": "mutation { refund }"}], "deny"),
        ({"query": "{ orders }", "extensions": {"persistedQuery": {"sha256Hash": "x"}}}, "deny"),
        ({"query": "{ orders }", "documentId": "7"}, "deny"),
        ({"query": "{ orders { customer { p: phone } } }"}, "deny"),
        ({"query": "{" * 5000}, "deny"),
    ],
    ids=range(13),
)
def test_graphql(body, expected):
    reads = {"operation": "POST /graphql", "graphql": {"type": "query", "fields": ["orders", "shop"]}}
    prices = {"operation": "POST /graphql", "graphql": {"type": "mutation", "fields": ["setPrice"]}}
    assert (
        verdict(call("POST /graphql", body), read=[reads], ask=[prices], drop_fields=["customer.phone"])
        == expected
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [({"method": "get"}, "allow"), ([{"method": "get"}, {"method": "list"}], "allow")]
    + [
        (body, "deny")
        for body in (
            {"method": "set"},
            [{"method": "get"}, {"method": "set"}],
            {"method": "get", "Method": "set"},
            [],
            {"method": ["get"]},
        )
    ],
)
def test_json_rpc(body, expected):
    assert (
        verdict(call("POST /rpc", body), read=[{"operation": "POST /rpc", "jsonrpc": ["get", "list"]}])
        == expected
    )


BASE = '[secrets.KEY]\nenv = "KEY"\n[services.good]\nurl = "https://good.test"\n[services.api]\n'
URL = 'url = "https://api.test"\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (URL + 'headers = { A = "{{KYE}}" }', "no [secrets.KYE]"),
        ('url = "http://api.test"\nheaders = { A = "{{KEY}}" }', "plain HTTP is for loopback"),
        (
            URL + 'oauth2 = { token_url = "http://id.test/t", client_id = "a", client_secret = "{{KEY}}" }',
            "in the clear",
        ),
        ('url = "https://api.test/v1"', "move /v1"),
        ('url = "https://good.test"', "same place"),
        ('url = "https://169.254.169.254"', "never reached"),
        (URL + 'allow = ["/v1/orders"]', "a method and a path"),
        (URL + 'allow = ["GET /v1/{id}"]', "write * for one segment"),
        (URL + 'allow = ["GET /a?b=c"]', "has a query"),
        (URL + 'allow = ["GET /**/a"]', "only as its last"),
        (URL + 'allow = ["GET /a/../b"]', "can never match"),
        (URL + 'allow = [{ operation = "GET /a", jsno = {} }]', "the keys are"),
        (URL + 'allow = ["POST /a"]\nask = ["POST /a"]', "keep it in one list"),
        (URL + 'alow = ["GET /a"]', 'line 7: services.api.alow: unknown key; did you mean "allow"'),
        (URL + '[network]\ntunnel = ["api.test:443"]', "way around"),
        ('url = "http://localhost:9000"\n[network]\nhost_ports = [9000]', "way around"),
        (URL + '[secrets.TWO]\nenv = "A"\nfile = "b"', "exactly one source"),
    ],
)
def test_a_service_that_cannot_work_is_refused_at_load(text, said):
    with pytest.raises(PolicyError) as error:
        Policy.parse(BASE + text)
    assert said in str(error.value)
    assert Policy.parse(BASE + URL).services


@pytest.mark.parametrize(
    ("line", "body", "expected", "writes"),
    [
        ("POST /v3/orders/list", {}, "allow", False),
        ("POST /v1/campaigns", {"action": "list"}, "allow", False),
        ("POST /v1/campaigns", {"action": "start"}, "ask", True),
        ("POST /v2/products/stocks", {"stocks": [{"count": 5}]}, "allow", True),
        ("POST /v2/products/stocks", {"stocks": [{"count": -1}]}, "deny", False),
        ("POST /v2/products/archive", {}, "deny", False),
    ],
)
def test_the_sellers_example(line, body, expected, writes):
    policy = Policy.load(Path(__file__).parents[2] / "examples/seller.toml")
    decision = decide([policy], State(), call(line, body, host="seller-api.example.com"))
    assert (decision.verdict, decision.writes) == (expected, writes)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/packages/ab/cd/ef/Flit_Core-3.12.0-py3-none-any.whl", ("python", "flit-core", "3.12")),
        ("/packages/ab/python-dateutil-2.9.1.tar.gz", ("python", "python-dateutil", "2.9.1")),
        ("/@types/node/-/node-20.1.0-beta.1.tgz", ("node", "@types/node", "20.1.0-beta.1")),
        ("/repo/npm/left-pad/-/left-pad-1.3.0.tgz", ("node", "left-pad", "1.3.0")),
        ("/crates/serde_json/1.0.1/download", ("rust", "serde_json", "1.0.1")),
        ("/github.com/!burnt!sushi/toml/@v/v1.3.2.zip", ("go", "github.com/BurntSushi/toml", "v1.3.2")),
        ("/reports/2026-01.zip", None),
    ],
)
def test_packages_are_recognised(path, expected):
    assert file_at(path) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("bob@a.test.org", True),
        ("bob@a.test", False),
        ("a.test.org", False),
        ("ob@a.test.org", False),
        (10, False),
        (10.5, True),
        ("", False),
    ],
)
def test_a_value_is_in_the_request_only_as_a_whole_word(value, expected):
    assert State(request="Pay 10.5 to 'bob@a.test.org'.").vouched("request", value) == expected
