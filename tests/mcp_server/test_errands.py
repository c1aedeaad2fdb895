"""The coarse browser operations, through the server. Only the model is scripted."""

import asyncio
import json

import pytest
from support.mcp import both_eras, over_http, over_stdio, person, running, until, use
from support.models import Fault
from support.shell import cli, write

from fumehood.agents.errands import errands
from fumehood.mcp.catalogue import offered
from fumehood.mcp.server import listed

PRICE = {"type": "object", "properties": {"price": {"type": "number"}}, "required": ["price"]}


def test_all_schemas_stay_small_and_a_model_brings_two_more():
    plain, whole = offered([], errands()), offered([], errands(model="auto"))
    assert {each.name for each in whole} - {each.name for each in plain} == {
        "extract_page_data",
        "run_browser_task",
    }
    assert (
        len(json.dumps([listed(each).model_dump(by_alias=True, exclude_none=True) for each in whole])) < 8000
    )


def test_they_keep_to_the_policy_and_share_one_budget(net, model, project, state, tmp_path):
    net.a.routes["/"] = net.b.routes["/"] = "<title>Shop</title><p>The kettle costs 24 coins"
    model.says({"price": 24})
    rules = f'[network]\nallow = ["{net.a.place}"]\nca_files = ["{net.ca_file}"]\nresolve = {{ "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }}'
    policy = write(tmp_path, {"policy.toml": rules}) / "policy.toml"

    async def main():
        async with over_stdio(
            "--policy", str(policy), "--model", model.use(), "--max-tokens", "100"
        ) as client:

            async def refused(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error
                return result.content[0].text

            await use(client, "write_file", path="new.txt", content="new")
            assert "costs 24" in await use(client, "search_site", query="kettle", allowed_domains=[net.a.url])
            await refused("search_site", query="kettle", allowed_domains=[net.b.url])
            assert "browser_open" in await refused(
                "extract_page_data", url="http://localhost:8000", schema=PRICE
            )
            assert '{"price": 24}' in await use(client, "extract_page_data", url=net.a.url, schema=PRICE)
            assert "budget" in await refused("extract_page_data", url=net.a.url, schema=PRICE)

    asyncio.run(main())
    assert not net.b.seen and len(model.asked) == 1
    assert "+new" in cli("diff", "last").stdout


@pytest.mark.parametrize("private", [False, True])
def test_private_data_cannot_leave_through_an_errands_fresh_sandbox(net, private):
    net.b.routes["/"] = "<p>A kettle"
    service = {"url": net.a.url, "allow": ["GET /orders"], "private": private}
    answer, seen = person("no", "no", "no")

    async def main():
        async with (
            running(
                net.policy({"services": {"shop": service}}, allow=[net.b.place]), offered([], errands())
            ) as (url, _),
            over_http(url, elicitation_callback=answer) as client,
        ):
            await use(client, "run_command", command=f"curl -s {net.a.url}/orders")
            await client.call_tool("search_site", {"query": "kettle", "allowed_domains": [net.b.url]})

    asyncio.run(main())
    assert bool(net.b.seen) != private and any("private data" in each for each in seen) == private


@pytest.mark.big
@both_eras
def test_a_tasks_approval_reaches_the_person(net, model, mode):
    net.a.routes["/"] = "<form method=post action=/order><button>Order</button></form>"
    model.says(
        lambda asked: {"action": "click", "ref": asked.ref("Order")},
        {"action": "done", "text": "Ordered.", "proof": "POST /order"},
    )

    async def main():
        async with (
            running(net.policy(allow=[net.a.place]), errands(model=model.use())) as (url, _),
            over_http(url, mode=mode, elicitation_callback=person("yes, once")[0]) as client,
        ):
            return await use(client, "run_browser_task", task="Order it", allowed_domains=[net.a.url])

    assert "Status: passed" in asyncio.run(main())
    assert [each.method for each in net.a.seen].count("POST") == 1


def test_stopping_the_run_ends_its_errands(net, model):
    net.a.routes["/"] = "<p>The kettle costs 24 coins"
    model.says(Fault(500, wait=100))

    async def asked():
        return model.asked

    async def main():
        async with (
            running(net.policy(allow=[net.a.place]), errands(model=model.use())) as (url, box),
            over_http(url) as client,
        ):
            call = asyncio.create_task(
                client.call_tool("extract_page_data", {"url": net.a.url, "schema": PRICE})
            )
            await until(asked)
            await box.stop()
            assert "was stopped" in (await call).content[0].text
            net.a.seen.clear()
            assert (
                await client.call_tool("search_site", {"query": "a", "allowed_domains": [net.a.url]})
            ).is_error

    asyncio.run(main())
    assert not net.a.seen
