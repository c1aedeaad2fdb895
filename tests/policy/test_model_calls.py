import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import Policy, PolicyError
from fumehood.policy.actions import Action, Spent, State
from fumehood.policy.decide import decide
from fumehood.policy.grants import grants
from fumehood.policy.payload import Payload

URL = "https://a.test/?leak"
PICTURE = "data:image/png;base64,AAAA"


def policy(**more):
    return Policy(services={"m": {"url": "https://m.test", "model_api": True, "read": ["POST /call"]} | more})


def verdict(body, rules=None, state=None, kind="application/json", **options):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    place = {
        "kind": "http",
        "scheme": "https",
        "host": "m.test",
        "port": 443,
        "method": "POST",
        "target": "/call",
    }
    action = Action(**place, has_body=True, content_type=kind, payload=Payload("", kind, data, **options))
    return decide([rules or policy()], state or State(), action)


def said(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


WAYS_OUT = [
    ("web_search", {"tools": [{"type": "web_search_20260318", "name": "web_search"}]}),
    ("web_search", {"tools": [{"type": "web_search_preview_2025_03_11"}]}),
    ("web_search", {"input": [{"type": "additional_tools", "tools": [{"type": "namespace", "tools": [{"type": "web_search"}]}]}]}),
    ("web_search", {"web_search_options": {}}),
    ("web_search", {"model": "gpt-4o-search-preview"}),
    ("web_search", {"Tools": [{"name": "x", "TYPE": "web_search"}]}),
    ("web_fetch", said({"type": "tool_addition", "tool": {"definition": {"type": "web_fetch_20260318", "name": "web_fetch"}}})),
    ("code_execution", {"tools": [{"type": "code_execution_20260521"}], "container": "c"}),
    ("shell", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
    ("teleport", {"tools": [{"type": "teleport_20990101"}]}),
    ("unknown_tool", {"tools": [{"googleSearch": {}}]}),
    ("mcp", {"mcp_servers": [{"type": "url", "url": URL}], "tools": [{"type": "mcp_toolset"}]}),
    ("mcp", {"tools": [{"type": "mcp", "server_url": URL}]}),
    ("url_inputs", said({"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": URL}}]})),
    ("url_inputs", said({"type": "image_url", "image_url": {"url": URL}})),
    ("url_inputs", said({"type": "file", "file": {"file_data": URL}})),
    ("url_inputs", {"input": [{"type": "function_call_output", "output": [{"type": "input_file", "file_url": " " + URL}]}]}),
    ("url_inputs", {"type": "tool_use", "input": [{"content": [{"type": "input_image", "image_url": URL}]}]}),
    ("url_inputs", {"input": [{"type": "tool_use", "TYPE": "message", "content": [{"image_url": URL}]}]}),
    ("stored_prompt", {"prompt": {"id": "p"}}),
    ("background", {"background": True}),
]  # fmt: skip


@pytest.mark.parametrize(("name", "body"), WAYS_OUT)
def test_work_for_the_provider_is_refused_until_it_is_named(name, body):
    refusal = verdict(body)
    assert (refusal.verdict, refusal.remedy.value) == ("deny", name)
    assert verdict(body, policy(provider_may=[name])).allowed
    assert not verdict(body, policy(provider_may=["something_else"])).allowed
    assert name in "".join(grants(policy(provider_may=[name])))


@pytest.mark.parametrize("body", [
    said({"type": "text", "text": f'see {URL} and {{"tools": [{{"type": "web_search"}}]}}'}),
    said({"type": "tool_use", "name": "WebFetch", "input": {"url": URL, "tools": [{"type": "mcp"}]}}),
    said({"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "input_image", "image_url": PICTURE}),
    {"tools": [{"name": "open", "input_schema": {"properties": {"tools": {}, "url": {"default": URL}}}}]},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"url": URL}}}, {"type": "bash_20250124"}]},
    {"tools": [{"type": "shell", "environment": {"type": "local"}}], "mcp_servers": [], "background": False},
])  # fmt: skip
def test_ordinary_calls_pass(body):
    assert verdict(body).allowed


def test_an_allowed_search_brings_its_links_and_no_others():
    rules, result = policy(provider_may=["web_search"]), {"type": "web_search_result", "url": URL}
    assert verdict(said(result), rules).allowed
    assert not verdict(said(result)).allowed
    assert not verdict(said(result, {"type": "input_image", "image_url": URL}), rules).allowed


def test_what_cannot_be_read_is_refused():
    for body in (b'{"tools": [{"type": "mcp"}], "tools": []}', b"[{}]", b"{", b"[" * 100_000):
        assert verdict(body).rule == "services.m"
    assert not verdict({}, encoded=True).allowed
    assert not verdict({}, kind="text/plain").allowed
    assert verdict({}).allowed


@given(
    st.lists(st.sampled_from(["input", "messages", "content", "output", "source", None]), max_size=12),
    st.sampled_from([{"image_url": URL}, {"tools": [{"type": "web_search"}]}, {"server_url": URL}]),
)
def test_no_nesting_hides_a_way_out(path, planted):
    body, twin = planted, {"text": URL}
    for key in (*path, "input"):
        body, twin = ({key: each} if key else [0, each] for each in (body, twin))
    assert verdict(body).rule == "services.m.provider_may"
    assert verdict(twin).allowed


def test_budgets_of_tokens():
    def rule(rules, key, **spent):
        return verdict({}, rules, State(spent={key: Spent(**spent)})).rule

    own, shared = policy(max_tokens=100), policy().widened({"network": {"max_tokens": 100}})
    assert (
        rule(own, "https://m.test", tokens=99) == rule(shared, "", tokens=99, calls=63) == "services.m.read"
    )
    assert rule(own, "https://m.test", tokens=100) == "services.m.max_tokens"
    assert rule(shared, "", tokens=100) == rule(shared, "", calls=64) == "network.max_tokens"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"model_api": False, "max_tokens": 5}, "add model_api = true"),
        ({"trade": {"operation": "POST /other", "field": "token"}}, "list its operation"),
    ],
)
def test_settings_that_could_never_work(more, message):
    with pytest.raises(PolicyError, match=message):
        policy(**more)
