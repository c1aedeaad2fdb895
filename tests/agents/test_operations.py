"""The coarse operations, on real pages. The model is scripted."""

import asyncio

import pytest
from aiohttp import web
from support.shell import events

import fumehood
from fumehood import Job, Policy, RefusedError, UsageError
from fumehood.agents import operations

PRICE = {"type": "object", "properties": {"price": {"type": "number"}}, "required": ["price"]}


def price_in(asked):
    return {"price": int(asked.last.split("Kettle costs ")[1][:2])}


@pytest.mark.parametrize(
    ("page", "by"),
    [
        ("<p>Kettle <b>costs</b> 24<!-- UNSEEN --><template>UNSEEN</template>", "fetch"),
        ("<p id=p></p><script>p.textContent = 'Kettle costs ' + 2 * 12</script>", "browser"),
        ("<style>i {display: none}</style><p>Kettle costs 24 <i>UNSEEN</i>", "browser"),
    ],
)
def test_a_page_is_fetched_plainly_unless_it_needs_a_browser(net, model, page, by):
    net.a.routes["/"], model.script = page, price_in
    found = fumehood.extract_page_data(
        net.a.url, PRICE, policy=net.policy(allow=[net.a.place]), model=model.use()
    )
    assert (found.data, found.by, found.cut) == ({"price": 24}, by, False)
    assert bool(events(found.run, "browser.start")) == (by == "browser")
    assert f"Untrusted content, from {net.a.url}" in model.asked[0].last and b"UNSEEN" not in model.received


def test_json_that_fits_needs_no_model_and_a_redirect_is_judged(net):
    async def reply(_):
        return web.json_response({"price": 24, "other": 1})

    net.a.routes["/p"] = net.b.routes["/p"] = reply
    policy = net.policy(allow=[net.a.place])
    assert fumehood.extract_page_data(f"{net.a.url}/redirect?to=/p", PRICE, policy=policy).data == {
        "price": 24
    }
    for url in (f"{net.b.url}/p", f"{net.a.url}/redirect?to={net.b.url}/p"):
        with pytest.raises(RefusedError, match=r"no rule allows b\.test"):
            fumehood.extract_page_data(url, PRICE, policy=policy)
    assert net.b.connections == 0


def test_a_job_that_holds_private_data_cannot_leak_it_through_a_fresh_operation(net):
    (job := Job()).state.private.add("https://bank.test")
    with pytest.raises(RefusedError, match="private data"):
        fumehood.extract_page_data(
            f"{net.a.url}/?balance=9", PRICE, policy=net.policy(allow=[net.a.place]), job=job
        )
    assert net.a.seen == []


def test_a_site_is_searched_by_its_form_and_its_links(net):
    async def results(request):
        return web.Response(
            text="<a href=/deep>A guide</a>" * ("kettle" in request.query["q"]), content_type="text/html"
        )

    async def robots(_):
        return web.Response(text="User-agent: *\nDisallow: /private\n")

    links = f"<a href=/tea>Tea</a><a href=/private>Kettles</a><a href={net.b.url}/>Kettles</a>"
    net.a.routes |= {
        "/": f"<form action=/find><input name=q></form>{links}",
        "/find": results,
        "/robots.txt": robots,
    }
    net.a.routes |= {
        "/tea": "<p>Green tea",
        "/deep": "<title>Descaling</title><p>Descale a kettle with vinegar.",
    }
    policy = net.policy(allow=[net.a.place, net.b.place])
    found = asyncio.run(operations.search_site("How do I descale kettles", [net.a.place], policy=policy))
    assert (found.hits[0].url, found.hits[0].snippet) == (
        f"{net.a.url}/deep",
        "Descale a kettle with vinegar.",
    )
    assert (
        found.complete and net.b.connections == 0 and "/private" not in [each.target for each in net.a.seen]
    )
    assert events(found.run, "browser.start") == []


def test_domains_cannot_widen_the_policy(net):
    with pytest.raises(RefusedError, match="no rule allows"):
        fumehood.search_site("tea", [net.b.place], policy=net.policy(allow=[net.a.place]))
    with pytest.raises(RefusedError, match=r"kept to a\.test"):
        fumehood.search_site("tea", [net.b.place], policy=net.policy(allow=[net.b.place], only=["a.test"]))
    with pytest.raises(UsageError, match="allowed_domains"):
        fumehood.search_site("tea", [], policy=Policy())
    assert net.b.connections == 0


@pytest.mark.parametrize("narrowed", [True, False])
def test_a_task_stays_within_its_domains_and_gives_its_output(net, model, narrowed):
    net.a.routes["/"] = net.b.routes["/"] = "<p>Kettle costs 24"
    model.says({"action": "goto", "text": net.b.url}, {"action": "done", "text": "Read it."}, price_in)
    result = fumehood.run_browser_task(
        f"Get the price, also from {net.b.url}",
        [net.a.place] + [net.b.place] * (not narrowed),
        PRICE,
        policy=net.policy(allow=[net.a.place, net.b.place]),
        model=model.use("anthropic"),
    )
    assert (result.status, result.output, result.verdict_by) == ("passed", {"price": 24}, "model")
    assert (net.b.seen == []) == narrowed == any("is kept to" in each for each in result.denials)
