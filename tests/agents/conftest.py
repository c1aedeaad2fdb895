import json
from urllib.parse import parse_qs

import pytest
from aiohttp import web

from fumehood.agents import sight

PASSWORD = "Dummy p@ss/42"
LOGIN = """<title>Sign in</title><h1>Shop</h1>{note}<form method=post action=/session>
<label>User: <input name=user></label> <label>Password: <input type=password name=password required></label>
<button>{button}</button></form>"""


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    """These pages are ready when their actions return, so a check that fails need not wait."""
    monkeypatch.setattr(sight, "PATIENCE", 0.05)


@pytest.fixture(scope="session")
def _app_site(_network):
    return _network.site("localhost", "http")


@pytest.fixture
def app(net, _app_site, project):
    """A small shop on this machine's localhost. Its home page echoes the password, as a careless one would."""
    site = _app_site
    site.password, site.button, site.order = PASSWORD, "Log in", 1001
    site.variables = {"user": "qa", "password": {"value": PASSWORD, "secret": True}}
    site.flags = ["--url", site.url, "--variables", json.dumps(site.variables)]
    site.posts = lambda: [each for each in site.seen if each.method == "POST"]

    def html(text, **more):
        return web.Response(text=text, content_type="text/html", **more)

    async def front(_):
        return html(LOGIN.format(note="", button=site.button))

    async def session(_):
        if parse_qs(site.seen[-1].body.decode()).get("password") != [site.password]:
            return html(LOGIN.format(note="<p>Wrong password", button=site.button))
        return web.Response(status=303, headers={"Location": "/home", "Set-Cookie": "in=1"})

    async def home(request):
        if "in" not in request.cookies:
            return await front(request)
        return html(
            f"<title>Home</title><h1>Welcome back</h1><p>Order number: {site.order}<p>You sent {PASSWORD}"
        )

    site.routes |= {"/": front, "/session": session, "/home": home}
    return site


@pytest.fixture
def signs_in():
    """A scripted model that reads the page, as a real one would."""

    def script(asked):
        if "Welcome back" in asked.last:
            if "'order'" in asked.last and "order = " not in asked.last:
                return {"action": "store", "key": "order", "text": asked.last.split("Order number: ")[1][:4]}
            return {"action": "done", "text": "Signed in.", "proof": "Welcome back"}
        if "Wrong password" in asked.last:
            return {"action": "fail", "text": "The password was refused."}
        if 'textbox "qa"' not in asked.last:
            return {"action": "fill", "ref": asked.ref("User"), "text": "qa"}
        if "password filled" not in asked.last:
            return {"action": "fill", "ref": asked.ref("Password"), "text": "{{password}}"}
        return {"action": "click", "ref": asked.ref("Log in") or asked.ref("Enter")}

    return script
