import concurrent.futures
import json

import pytest
from aiohttp import web
from support.seller import KEY
from support.shell import decisions, events, record_text, soon

from fumehood import RefusedError, Sandbox, UsageError
from fumehood.workflows.saved_tools.library import ToolLibrary
from fumehood.workflows.saved_tools.sdk import SavedTools


def test_values_errors_and_limits(opened):
    box, _, run = opened({"max_output": "2KiB", "max_calls": 20})
    awkward = {"text": "</script>\u2028 ${x} ` \\ é😀", "__proto__": [1, None, 2.5]}
    assert run("return args", awkward).value == awkward
    result = run("console.log('a', {b: 1}); return '\\ud800'")
    assert (result.status, result.logs, result.value, result.runner) == (
        "done",
        ['a {"b":1}'],
        "\ufffd",
        "sandbox",
    )
    assert run("await 0").value is None
    assert run("return [Object.isFrozen(api), Object.keys(api), typeof fetch, typeof navigator]").value == [
        *(True, ["call", "fetch", "tool"], "undefined", "undefined")
    ]
    assert run("return 'x'.repeat(2000)").ok
    for code, said in {
        "let a;\nnull.b": "(line 2)",
        "return (": "SyntaxError",
        "api.call = 1": "TypeError",
        "return 1n": "BigInt",
        "return 'x'.repeat(3000)": "max_output",
        "for (;;) console.log('x')": "max_output",
        "let a = []; for (let i = 0; i < 100; i++) a = [a]; return a": "100 levels",
        "for (;;) await api.fetch('x').catch(() => {})": "max_calls",
        "await api.call('bank', 'GET /')": "the services are shop",
        "await api.call('shop', 'GET @b.test/')": "not an operation",
        "await api.call('shop', 'GET /', {headers: {}})": "{json, query}",
        "await api.fetch('https://a.test', {method: 'POST'})": "api.call",
        "await api.fetch('file:///etc/passwd')": "not a web address",
        "await api.tool('../x')": "cannot name",
    }.items():
        result = run(code)
        assert result.status == "failed" and said in result.error, (code, result)
    deep = json.loads("[" * 100 + "]" * 100)
    assert run("return args", deep).value == deep
    for args in ({"a": object()}, [deep]):
        with pytest.raises(UsageError, match="JSON"):
            run("return 1", args)
    assert box.browser.pages() == []


def test_a_reply_in_any_character_set_is_text(net, opened):
    bodies = {"latin-1": b"\xe9", "utf-16": b"a\0", "base64": b"a", "unicode_escape": b"\\ud800"}

    async def page(request):
        name = request.query["in"]
        return web.Response(body=bodies[name], headers={"Content-Type": f"text/plain; charset={name}"})

    net.b.routes["/"] = page
    code = "return Promise.all(args.map(async (url) => (await api.fetch(url)).body))"
    result = opened()[2](code, [f"{net.b.url}/?in={name}" for name in bodies])
    assert result.value == ["é", "a", "a", "\\ud800"]


def test_each_call_is_decided_and_the_key_stays_outside(net, opened):
    async def echo(request):
        return web.json_response({"key": request.headers["Api-Key"], "q": request.query["q"]})

    net.a.routes["/echo"], net.b.routes["/page"] = echo, "Hello"
    asked = []
    box, _, run = opened(approver=lambda each: asked.append(each) or each.fields.get("price") == "5")
    assert run("return (await api.fetch(args)).body", f"{net.b.url}/page").value == "Hello"
    assert "no rule allows" in run("await api.fetch(args)", net.plain_b.url).error
    body = run("return (await api.call('shop', 'GET /echo', {query: {q: 'a&b=c'}})).body").value
    assert body["q"] == "a&b=c" and set(body["key"]) == {"*"}
    assert "private data" in run("await api.fetch(args)", f"{net.b.url}/page").error
    assert "refused DELETE" in run("await api.call('shop', 'DELETE /notes')").error
    change = "return (await api.call('shop', 'POST /prices', {json: args})).status"
    assert (refused := run(change, {"price": 1})).writes == [] and "said no" in refused.error
    assert [str(each) for each in run(change, {"price": 5}).writes] == [
        f"POST {net.a.url}/prices (answered 200)"
    ]
    assert [(each.method, each.body) for each in net.a.seen] == [("GET", b""), ("POST", b'{"price":5}')]
    assert (
        run(
            "return (await Promise.all(Array.from({length: 50}, () => api.call('shop', 'GET /')))).length"
        ).value
        == 50
    )
    assert len([each for each in decisions(box, "allow") if each["kind"] == "http"]) == 53
    assert not net.plain_b.connections and len(net.b.seen) == 1 and KEY not in record_text(box)


def test_a_cookie_lasts_for_one_run(net, opened):
    async def remember(request):
        return web.Response(text=request.headers.get("Cookie", ""), headers={"Set-Cookie": "seen=1"})

    net.b.routes["/"] = remember
    _, _, run = opened()
    twice = "return [(await api.fetch(args)).body, (await api.fetch(args)).body]"
    assert [run(twice, net.b.url).value for _ in range(2)] == [["", "seen=1"]] * 2


def test_a_tool_calls_only_the_approved_version(opened):
    _, tools, run = opened()
    tools.save("double", "return args * 2")
    assert "only approved tools" in run("return api.tool('double', 4)").error
    ToolLibrary().approve("double@1")
    tools.save("double", "return 'changed'")
    assert run("return api.tool('double', 4)").value == 8
    assert "double@2 is not approved" in run("return api.tool('double@2', 4)").error
    ToolLibrary().approve(tools.save("again", "return api.tool('again')").label)
    assert "4 deep" in tools.run("again").error


@pytest.mark.parametrize("unapproved", ["ask", "deny"])
def test_the_policy_can_keep_to_approved_versions(opened, unapproved):
    asked = []
    box, tools, _ = opened({"unapproved": unapproved}, approver=lambda each: asked.append(each.action))
    tools.save("one", "return 1")
    with pytest.raises(RefusedError, match="one@1 is not approved"):
        tools.run("one")
    assert asked == ["a run of the saved tool one@1"] * (unapproved == "ask") and not events(
        box, "browser.start"
    )
    ToolLibrary().approve("one@1")
    assert tools.run("one").value == 1


def test_time_limit_and_stop(net, opened):
    _, _, run = opened({"timeout": 0.5})
    assert run("for (;;);").status == "timeout"
    box, tools, run = opened(approver=lambda _: "later")
    tools.save(
        "spin",
        "await api.call('shop', 'POST /notes'); api.call('shop', 'POST /prices'); for (;;) await new Promise((go) => setTimeout(go, 10))",
    )
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for stop in (tools.stop, box.stop):
            assert run("return 1").ok
            running = pool.submit(tools.run, "spin")
            assert soon(box.approvals, 60)
            stop()
            assert (running.result().status, len(running.result().writes)) == ("stopped", 1)
            assert soon(lambda: not box.approvals())
    assert [each.target for each in net.a.seen] == ["/notes"] * 2
    assert [each["status"] for each in events(box, "saved_tool.end")] == ["done", "stopped"] * 2


def test_private_data_cannot_leave_through_a_saved_tool(net, opened):
    box, tools, _ = opened()
    box.exec(["curl", "-s", net.a.url])
    assert tools.save("stash", "return 'an order'").private == [net.a.url]
    with Sandbox() as other:
        assert SavedTools(other).list() == [] and other.job.private == []
        SavedTools(other).get("stash")
        assert other.job.private == [net.a.url]
    later, tools, _ = opened()
    assert len(tools.list()) == 1 and later.job.private == [net.a.url]
    ToolLibrary().approve("stash@1")
    with Sandbox() as other:
        assert len(SavedTools(other).list()) == 1 and other.job.private == []
    with Sandbox(tenant="other") as other, pytest.raises(UsageError, match="no saved tool"):
        SavedTools(other).run("stash")
