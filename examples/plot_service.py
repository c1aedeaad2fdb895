"""A web service that runs customers' pandas code and returns plots. It needs aiohttp, pandas and matplotlib.

    python plot_service.py 8080
    curl localhost:8080/plot/acme -F data=@sales.csv -F code='df.plot()' -o plot.png
    curl localhost:8080/customers/acme -X DELETE

A real service would take the customer's name from a sign-in, not from the URL.
"""

import asyncio
import sys

from aiohttp import web

from fumehood import AsyncPool, Policy, PoolFullError, UsageError, erase_tenant

POLICY = Policy(limits={"memory": "1GiB", "disk": "200MiB", "timeout": "1m"})
POOL = web.AppKey("pool", AsyncPool)
READ = "import pandas as pd, matplotlib.pyplot as plt; df = pd.read_csv('data.csv')"


async def plot(request):
    form = await request.post()
    if not isinstance(form.get("data"), web.FileField) or not isinstance(form.get("code"), str):
        raise web.HTTPBadRequest(text="send a file as data, and text as code")
    files, customer = {"data.csv": form["data"].file.read()}, request.match_info["customer"]
    try:
        async with request.app[POOL].acquire(files=files, tenant=customer, timeout=60) as box:
            result = await box.python(f"{READ}\n{form['code']}", timeout=30)
    except PoolFullError as error:
        raise web.HTTPServiceUnavailable(text=str(error), headers={"Retry-After": "5"}) from None
    except UsageError as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    if result.error or not result.images:
        raise web.HTTPUnprocessableEntity(text=str(result.error or "the code drew no plot"))
    return web.Response(body=result.images[-1], content_type="image/png")


async def erase(request):
    try:
        return web.json_response(await asyncio.to_thread(erase_tenant, request.match_info["customer"]))
    except UsageError as error:
        raise web.HTTPConflict(text=str(error)) from None


async def warm(app):
    async with AsyncPool(POLICY, size=2, limit=4, preload=["pandas", "matplotlib.pyplot"]) as app[POOL]:
        yield


app = web.Application(client_max_size=20 << 20)
app.cleanup_ctx.append(warm)
app.add_routes([web.post("/plot/{customer}", plot), web.delete("/customers/{customer}", erase)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
