"""The assistant, with a real gateway, browser and marketplace server. The model is scripted."""

import asyncio
import json

import pytest
from aiohttp import web
from support import mcp, seller
from support.models import Call, Fault
from support.shell import events, record_text

from fumehood import Policy, UsageError
from fumehood.agents.conversation import Conversation

PRICE = Call(
    "call_service", {"service": "market", "operation": "POST /v1/products/prices", "json": {"price": 1}}
)


@pytest.fixture
def policy(net, state, monkeypatch):
    return Policy.parse(seller.marketplace(net, monkeypatch))


@pytest.mark.parametrize(("provider", "yes"), [("ollama", True), ("anthropic", False)])
def test_it_works_out_the_spend_and_asks_before_it_changes_a_price(net, model, policy, provider, yes):
    seller.script(model)

    async def main():
        async with Conversation(policy, model=model.use(provider)) as chat:
            async for event in chat.ask(seller.QUESTION):
                if event.type == "approval":
                    assert event.approval.fields["prices[0].sku"] == "KETTLE" and not seller.price_changes(
                        net
                    )
                    await (chat.approve if yes else chat.deny)(event.approval.id)
        return chat, [each async for each in chat.events()]

    chat, told = asyncio.run(main())
    assert [each.type for each in told] == [
        *("question", "model", *["call", "result"] * 4),
        *("call", "approval", "approval_end", "result", "answer", "closed"),
    ]
    assert (
        told[-2].text
        == f"Advertising cost 18600. {'I raised the price' if yes else 'The price is unchanged'}."
    )
    assert seller.price_changes(net) == [{"prices": [{"sku": "KETTLE", "price": 1390}]}] * yes
    assert "asks the user: POST /v1/products/prices" in json.dumps(model.asked[0].body)
    assert seller.KEY not in model.received.decode() + record_text(chat) + repr(told)
    assert events(chat, "ask.answer")[0]["text"] == told[-2].text


@pytest.mark.parametrize("provider", ["ollama", "anthropic", "compatible", "google"])
def test_an_interrupted_turn_withdraws_its_approval_and_is_remembered(net, model, policy, provider):
    model.says(PRICE, "Nothing was changed.")

    async def main():
        async with Conversation(policy, model=model.use(provider)) as chat:
            async for event in chat.ask("Change the price"):
                if event.type == "approval":
                    with pytest.raises(UsageError, match="still being answered"):
                        await chat.send("And another")
                    await chat.interrupt()
            assert (event.type, chat.busy) == ("error", False)
            assert [each async for each in chat.ask("Did you?")][-1].text == "Nothing was changed."
            assert await chat.box.approvals() == []

    asyncio.run(main())
    assert all(part in model.asked[-1].text for part in ("Change the price", "was interrupted", "Did you?"))
    assert not seller.price_changes(net)


def test_limits_and_faults_end_a_turn_and_a_stop_ends_the_conversation(model, policy):
    async def main():
        async with Conversation(policy, model=model.use(), max_steps=2) as chat:
            for reply, said in (
                (Call("shell", {}), "--max-steps"),
                (Fault(400), "failed"),
                ("", "no answer"),
            ):
                model.says(reply)
                last = [each async for each in chat.ask("Go")][-1]
                assert last.type == "error" and said in last.text
            model.says(PRICE)
            async for event in chat.events(await chat.send("Go")):
                if event.type == "approval":
                    await chat.box.stop()
            assert (event.type, event.text) == ("closed", "the run was stopped")

    asyncio.run(main())


def test_old_results_make_room_in_a_small_context(net, model, policy):
    async def orders(_):
        return web.json_response(["order " * 2500])

    net.a.routes["/v3/orders/list"] = orders
    model.says(
        *[Call("call_service", {"service": "market", "operation": "POST /v3/orders/list"})] * 5, "Many."
    )

    async def main():
        async with Conversation(policy, model=model.use()) as chat:
            return [each async for each in chat.ask("How many orders?")][-1]

    assert asyncio.run(main()).text == "Many."
    assert len(model.asked[-1].text) < 8192 * 3 and "order " * 2500 in model.asked[-1].last


def test_an_mcp_client_saves_and_runs_a_tool_and_cannot_approve_it(policy):
    async def main():
        async with mcp.running(policy) as (url, _), mcp.over_http(url) as client:
            code = (seller.EXAMPLES / "saved-tools/ad_spend.js").read_text()
            assert "ad_spend@1" in await mcp.use(client, "saved_tool", name="ad_spend", code=code)
            assert '"spend":18600' in await mcp.use(
                client, "run_saved_tool", name="ad_spend", args=seller.MARCH
            )
            assert not [each for each in (await client.list_tools()).tools if "approve" in each.name]

    asyncio.run(main())
