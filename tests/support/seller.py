"""A marketplace for examples/seller.toml, and a scripted model that works out its advertising spend."""

import json
import re
import runpy
from pathlib import Path

from aiohttp import web

from support.models import Call

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = "What did advertising cost in March? Where it takes over 30% of revenue, raise the price to 1390."
MARCH = {"from": "2026-03-01", "to": "2026-03-31"}
_MARKET = runpy.run_path(str(EXAMPLES / "saved-tools/market.py"))
KEY = _MARKET["KEY"]


def marketplace(net, monkeypatch):
    """Returns the example's policy, with net.a in place of the real marketplace."""

    async def answer(_):
        request = net.a.seen[-1]
        status, reply = _MARKET["answer"](
            request.target, request.headers.get("Api-Key"), json.loads(request.body)
        )
        return web.json_response(reply, status=status)

    net.a.routes |= dict.fromkeys(("/v1/campaigns", "/v1/products/prices"), answer)
    monkeypatch.setenv("SELLER_KEY", KEY)
    text = (EXAMPLES / "seller.toml").read_text().replace("https://seller-api.example.com", net.a.url)
    return text.replace(
        "[network]", f'[network]\nresolve = {{ "a.test" = "127.0.0.1" }}\nca_files = ["{net.ca_file}"]'
    )


def price_changes(net):
    return [json.loads(each.body) for each in net.a.seen if each.target == "/v1/products/prices"]


def script(model):
    """The figures and the product come from what the tool returned."""

    def worked_out(asked):
        return json.loads(re.search(r'\{"spend":.*\}', asked.text)[0])

    def reprice(asked):
        sku = next(each["sku"] for each in worked_out(asked)["products"] if each["percent"] > 30)
        body = {"prices": [{"sku": sku, "price": 1390}]}
        return Call(
            "call_service", {"service": "market", "operation": "POST /v1/products/prices", "json": body}
        )

    def answer(asked):
        changed = "I raised the price" if '"updated":true' in asked.last else "The price is unchanged"
        return f"Advertising cost {worked_out(asked)['spend']}. {changed}."

    code = (EXAMPLES / "saved-tools/ad_spend.js").read_text()
    model.says(
        Call("saved_tool", {}),
        Call(
            "call_service",
            {"service": "market", "operation": "POST /v1/campaigns", "json": {"action": "list"}},
        ),
        Call(
            "saved_tool",
            {"name": "ad_spend", "description": "Spend by product, from and to a date", "code": code},
        ),
        Call("run_saved_tool", {"name": "ad_spend", "args": MARCH}),
        reprice,
        answer,
    )
