import asyncio
import base64
import hashlib
import json
from pathlib import Path
from urllib.parse import quote

import pyotp
import pytest
from aiohttp import web
from support.shell import decisions, events, ok, record_text, soon, write

from fumehood import BrowserError, FileError, RefusedError, Sandbox, UsageError
from fumehood.record.masker import forms

PASSWORD, SEED = "Dummy p@ss/42", "JBSWY3DPEHPK3PXP" * 2
FORM = "<form method=post action=/sent><input name=q aria-label=Query><button>Send</button></form>"
LOGIN = "<form method=post action=/in><input name=user aria-label=User><input type=password name=pw aria-label=Password><button>Sign in</button></form>"


@pytest.fixture
def rules(net, monkeypatch):
    monkeypatch.setenv("PASSWORD", PASSWORD)
    monkeypatch.setenv("SEED", SEED)

    def rules(secret=None, /, network=None, **browser):
        secrets = {"PASSWORD": {"env": "PASSWORD", "origins": [net.a.url]} | (secret or {})}
        return net.policy(
            {"browser": browser, "secrets": secrets},
            **{"allow": [net.a.place, net.b.place]} | (network or {}),
        )

    return rules


def posts(site):
    return [seen.body for seen in site.seen if seen.method == "POST"]


def submit(page, text="tea"):
    page.fill(page.ref("Query"), text)
    return page.click(page.ref("Send"))


def test_submitting_is_its_own_permission_and_is_decided_once(show, net, rules):
    assert 'submit = ["https://a.test' in submit(show(FORM, rules())).content
    assert posts(net.a) == []
    for policy in (
        rules(submit=[net.a.url]),
        rules(submit=[f"POST {net.a.url}/sent"]),
        rules(network={"write": [net.a.place]}),
    ):
        page = show(FORM, policy)
        assert "POST /sent" in submit(page).content
        assert [each["method"] for each in decisions(page.box, "allow")] == ["GET", "POST"]
    assert page.box.exec(f"curl -sf -d x {net.a.url}").exit_code == 0
    assert show(FORM, rules(submit=[net.a.url])).box.exec(f"curl -sf -d x {net.a.url}").exit_code != 0


def test_an_approval_shows_the_origin_the_target_the_fields_and_a_picture(show, net, rules):
    asked = []
    page = show(
        FORM.replace("/sent", f"{net.b.url}/sent"), rules(), approver=lambda each: asked.append(each) or True
    )
    assert "b.test POST /sent" in submit(page).content
    (approval,) = asked
    assert (approval.page, approval.action, approval.fields) == (
        net.a.url,
        f"POST {net.b.url}/sent",
        {"q": "tea"},
    )
    assert Path(approval.screenshot).read_bytes()[1:4] == b"PNG"
    assert events(page.box, "browser.result")


def test_a_beacon_is_dropped_without_a_question(show, net, rules):
    asked = []
    page = show(
        "<button onclick=\"navigator.sendBeacon('/b', 'x')\">Go</button>", rules(), approver=asked.append
    )
    page.click(page.ref("Go"))
    assert soon(page.box.refusals)
    assert (page.box.refusals()[0].rule, asked, posts(net.a)) == ("beacon", [], [])


def test_a_page_served_inside_needs_no_approval(box):
    box.files.write("index.html", FORM + "<input type=file aria-label=File>")
    box.spawn("python3 -m http.server 8000")
    box.wait_for_port(8000)
    page = box.browser.open("http://localhost:8000")
    assert "index.html" in page.upload(page.find("File")[0].ref, "index.html").content
    assert page.evaluate("1 + 1") == 2
    assert "501" in page.click(page.find("Send")[0].ref).content
    assert box.refusals() == []


@pytest.mark.parametrize(
    ("html", "text", "marked"),
    [
        (FORM, "4242 4242 4242 4242", False),
        (FORM.replace("name=q", "name=q autocomplete=cc-csc"), "123", False),
        (FORM, "tea", True),
    ],
    ids=["a card number", "a card field", "a listed operation"],
)
def test_paying_needs_more_than_write(show, net, rules, html, text, marked):
    given = {"network": {"write": [net.a.place]}, "payments": [f"POST {net.a.url}/sent"] * marked}
    assert "this is a payment" in submit(show(html, rules(**given)), text).content
    assert posts(net.a) == []
    assert "POST /sent" in submit(show(html, rules(**given, pay=[net.a.url])), text).content


def test_script_and_the_clipboard_are_permissions(show, net, rules):
    page = show(FORM, rules())
    for refused in (
        lambda: page.evaluate("1"),
        page.read_clipboard,
        lambda: page.write_clipboard("x"),
        lambda: page.press("Control+v"),
    ):
        with pytest.raises(RefusedError, match=r"under \[browser\]"):
            refused()
    page = show(FORM, rules(script=[net.a.url], clipboard=[net.a.url]))
    page.write_clipboard("copied")
    assert (page.evaluate("document.forms.length"), page.read_clipboard()) == (1, "copied")
    assert '"copied"' in page.press("Control+v", page.ref("Query")).content
    page = show(FORM, rules(network={"allow": [net.a.place, net.plain_a.place]}, clipboard=[net.plain_a.url]))
    page.goto(net.plain_a.url)
    with pytest.raises(BrowserError, match="only by HTTPS"):
        page.read_clipboard()


@pytest.mark.parametrize(
    "control",
    [
        "<input type=file name=f aria-label=Pick>",
        "<input type=file name=f id=f hidden><button type=button onclick=f.click()>Pick</button>",
    ],
)
def test_uploads_come_only_from_named_files_of_the_workspace(show, net, rules, project, tmp_path, control):
    html = f"<form method=post action=/up enctype=multipart/form-data>{control}<button>Send</button></form>"
    page = show(html, rules(), workspace=project)
    with pytest.raises(RefusedError, match="upload"):
        page.upload(page.ref("Pick"), "app.txt")
    page = show(html, rules(upload=[net.a.url]), workspace=project)
    with pytest.raises(FileError):
        page.upload(page.ref("Pick"), write(tmp_path, {"host.txt": "x"}) / "host.txt")
    page.upload(page.ref("Pick"), "app.txt")
    page.click(page.ref("Send"))
    assert b'filename="app.txt"\r\nContent-Type: text/plain\r\n\r\none\n' in posts(net.a)[0]
    assert events(page.box, "browser.step")[-2]["files"] == ["app.txt"]


def offering(net, files):
    for path, content in files.items():

        async def serve(request, content=content):
            return web.Response(
                body=content,
                content_type="text/csv",
                headers={"Content-Disposition": 'attachment; filename="r.csv"'},
            )

        net.a.routes[f"/{path}"] = serve
    return "".join(f"<p><a href=/{path}>{path}</a>" for path in files)


def test_two_downloads_of_one_name_are_both_kept_and_typed_by_content(show, net, rules, project):
    files = {"first": b"a,b\n", "second": b"%PDF-1.7 not a table"}
    page = show(offering(net, files), rules(download=[net.a.url]), workspace=project)
    kept = [page.download(page.ref(name)) for name in files]
    assert not page.box.files.exists("r.csv")
    page.box.files.upload(kept[0].path, "r.csv")
    page.box.close()
    assert [(each.name, each.type, Path(each.path).read_bytes()) for each in kept] == [
        ("r.csv", "text/plain", files["first"]),
        ("r.csv", "application/pdf", files["second"]),
    ]
    assert [seen.target for seen in net.a.seen[1:]] == ["/first", "/second"]
    assert [each.path for each in page.box.changes().files] == ["r.csv"]


def test_a_download_needs_permission_and_is_limited_in_size(show, net, rules, state):
    html = offering(net, {"small": b"x", "large": bytes(3 << 20)})
    page = show(html, rules())
    with pytest.raises(RefusedError, match="download"):
        page.download(page.ref("small"))
    page = show(html, rules(download=[net.a.url], max_download="1MiB"))
    with pytest.raises(BrowserError, match="max_download"):
        page.download(page.ref("large"))
    page.download(page.ref("small"))
    assert [path.read_bytes() for path in state.glob("runs/*/downloads/*/*")] == [b"x"]


@pytest.mark.big
def test_clamav_scans_downloads(show, net, rules, tmp_path):
    """The signature is of a harmless file of the test's own."""
    flagged = b"a dummy that stands for malware\n"
    write(tmp_path, {"own.hdb": f"{hashlib.md5(flagged).hexdigest()}:{len(flagged)}:Dummy\n"})
    scanner = ["clamscan", "--no-summary", "-d", str(tmp_path / "own.hdb")]
    page = show(
        offering(net, {"clean": b"a,b\n", "flagged": flagged}), rules(download=[net.a.url], scanner=scanner)
    )
    assert page.download(page.ref("clean")).size == 4
    with pytest.raises(BrowserError, match="scanner did not pass"):
        page.download(page.ref("flagged"))
    assert len(page.box.browser.downloads()) == 1


def test_a_secret_is_typed_only_into_a_password_field_of_its_origin(show, net, rules):
    net.b.routes["/"] = LOGIN.replace("Password", "Foreign")
    page = show(f"{LOGIN}<iframe src={net.b.url}></iframe>", rules())
    for field, said in (("User", "only into a password field"), ("Foreign", "not bound")):
        with pytest.raises(RefusedError, match=said):
            page.fill(page.ref(field), "{{PASSWORD}}")
    with pytest.raises(UsageError):
        page.fill(page.ref("Password"), "x{{PASSWORD}}")
    assert "filled" in page.fill(page.ref("Password"), "{{PASSWORD}}").content
    with pytest.raises(RefusedError, match="holds a secret"):
        page.press("Backspace")
    assert "POST /in" in page.press("Enter").content
    assert posts(net.a) == [b"user=&pw=Dummy+p%40ss%2F42"]
    page.goto(net.a.url)
    assert "refused" in page.click(page.ref("Sign in")).content
    page = show(LOGIN, rules({"field": "any"}))
    assert "filled" in page.fill(page.ref("User"), "{{PASSWORD}}").content


def test_script_and_a_secret_never_meet_on_one_origin(show, net, rules):
    page = show(LOGIN, rules(script=[net.a.url]))
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    with pytest.raises(RefusedError, match="signed in"):
        page.evaluate("btoa(document.forms[0].pw.value.slice(1))")
    page = show(LOGIN, rules(script=[net.a.url]))
    page.evaluate("1")
    with pytest.raises(RefusedError, match="script has been run"):
        page.fill(page.ref("Password"), "{{PASSWORD}}")


def test_a_form_cannot_carry_the_secret_to_another_origin(show, net, rules):
    page = show(
        LOGIN.replace("/in", f"{net.b.url}/in"),
        rules(network={"write": [net.b.place]}),
        approver=lambda _: True,
    )
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    assert "not bound" in page.click(page.ref("Sign in")).content
    assert posts(net.b) == []


def test_an_echoed_secret_is_in_no_output_or_artifact(show, net, rules, state):
    echo = "v = this.value; out.textContent = [v, btoa(v), JSON.stringify(v)].join(' '); out.title = document.title = v; console.error(v); history.pushState(0, '', '?p=' + encodeURIComponent(v)); alert(v)"
    page = show(f'<p id=out>Empty</p><input type=password aria-label=Password oninput="{echo}">', rules())
    assert page.screenshot()
    shown = [
        page.fill(page.ref("Password"), "{{PASSWORD}}").text,
        page.observe().text,
        page.url,
        str(page.problems()),
    ]
    assert all("*****" in text for text in shown)
    assert page.find("Dummy p") == []
    with pytest.raises(RefusedError, match="shows a secret"):
        page.screenshot()
    page.box.close()
    kept = b"".join(
        path.read_bytes() for path in state.rglob("*") if path.is_file() and "images" not in path.parts
    )
    everything = kept + "".join([*shown, record_text(page.box)]).encode()
    assert {
        quote(PASSWORD).encode(),
        base64.b64encode(PASSWORD.encode()).rstrip(b"="),
        json.dumps(PASSWORD)[1:-1].encode(),
    } <= forms(PASSWORD)
    assert not any(form in everything for form in forms(PASSWORD))
    assert not list(state.glob("runs/*/browser/*"))


@pytest.mark.parametrize(
    "shown",
    [
        "`<span style='color:#fdfdfd'>${v}</span>`",
        "[...v].map((c) => `<div style='float:left;white-space:pre'>${c}</div>`).join('')",
    ],
)
def test_a_secret_is_found_when_faint_or_broken_over_lines(show, rules, shown):
    moving = f"<script>function move(f) {{ v = f.value; f.remove(); out.innerHTML = {shown} }}</script>"
    page = show(
        f"{moving}<div id=out></div><input type=password aria-label=Password oninput='move(this)'>", rules()
    )
    assert page.screenshot()
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    assert "p@ss" not in page.observe().text.replace("\n", "")
    with pytest.raises(RefusedError, match="shows a secret"):
        page.screenshot()


def test_a_signed_in_origin_is_private_but_for_its_own_assets(show, net, rules):
    net.a.routes["/in"] = (
        f"<img src={net.b.url}/logo><script>fetch('{net.b.url}/data', {{mode: 'no-cors'}})</script><a href={net.b.url}/away>Away</a>"
    )
    page = show(LOGIN, rules())
    assert ok(page.box, f"curl -sf {net.b.url}/before")
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    page.click(page.ref("Sign in"))
    assert "private data" in page.click(page.ref("Away")).content
    assert page.box.exec(f"curl -sf {net.b.url}/logo").exit_code != 0
    assert [seen.target for seen in net.b.seen] == ["/before", "/logo"]


def test_a_checkout_across_four_origins_needs_no_approval(net, rules):
    app, identity, cdn, bank = net.a, net.b, net.site("c.test", "https"), net.site("d.test", "https")

    def to(url):
        async def redirect(_):
            return web.Response(status=303, headers={"Location": url})

        return redirect

    def step(action, field):
        return f"<img src={cdn.url}/logo><form method=post action={action}><input name=v {field}><button>Next</button></form>"

    app.routes |= {
        "/": f"<a href={identity.url}/user>Sign in</a>",
        "/back": f"<script src={cdn.url}/app.js></script><form method=post action=/cart><button>Add to cart</button></form>",
        "/cart": f"<iframe src={bank.url}/card></iframe><script>onmessage = () => fetch('/order', {{method: 'POST'}}).then(() => document.body.append('Thank you'))</script>",
    }
    identity.routes |= {
        "/user": step("/password", "aria-label=User"),
        "/password": step("/code", "type=password aria-label=Password"),
        "/code": step("/done", "aria-label=Code"),
        "/done": to(f"{app.url}/back?code=1"),
    }
    bank.routes |= {
        "/card": step("/paid", "autocomplete=cc-number aria-label=Card"),
        "/paid": "<script>parent.postMessage('paid', '*')</script>",
    }
    secrets = {
        "PASSWORD": {"env": "PASSWORD", "origins": [identity.url]},
        "CODE": {"env": "SEED", "origins": [identity.url], "totp": True},
    }
    browser = {"submit": [app.url], "sign_in": [identity.url], "pay": [bank.url]}
    asked = []
    with Sandbox(
        net.policy({"browser": browser, "secrets": secrets}, allow=[cdn.place]), approver=asked.append
    ) as box:
        page = box.browser.open(app.url)
        for name, text in (
            ("Sign in", None),
            ("User", "ann"),
            ("Password", "{{PASSWORD}}"),
            ("Code", "{{CODE}}"),
            ("Add to cart", None),
            ("Card", "4242424242424242"),
        ):
            ref = page.find(name)[0].ref
            if text:
                page.fill(ref, text)
                ref = page.find("Next")[0].ref
            page.click(ref)
        page.wait("Thank you")
        assert (asked, box.refusals(), box.job.private) == ([], [], sorted([app.url, identity.url]))
    assert pyotp.TOTP(SEED).verify(posts(identity)[2][2:].decode(), valid_window=1)
    assert (posts(bank), {seen.target for seen in cdn.seen}) == (
        [b"v=4242424242424242"],
        {"/logo", "/app.js"},
    )


@pytest.mark.parametrize(
    "url", ["file:///etc/passwd", "chrome://version", "devtools://devtools/bundled/inspector.html"]
)
def test_local_pages_are_refused_by_address_and_by_link(show, url):
    page = show(f"<a href={url}>Local</a>")
    with pytest.raises(UsageError):
        page.goto(url)
    page.click(page.ref("Local"))
    assert not page.url.startswith(url[:5])


@pytest.mark.parametrize("kind", ["text", "password"])
def test_a_secret_cannot_be_edited_in_a_field_that_replaced_its_own(show, rules, kind):
    swap = f"p.replaceWith(Object.assign(document.createElement('input'), {{type: '{kind}', value: p.value, title: 'Copy'}}))"
    page = show(
        f'<input id=p type=password aria-label=Password><button onclick="{swap}">Show</button>', rules()
    )
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    page.click(page.ref("Show"))
    with pytest.raises(RefusedError, match="a secret"):
        page.press("Backspace", page.ref("Copy"))
    page.fill(page.ref("Copy"), "other")
    page.press("Backspace", page.ref("Copy"))


def test_a_legible_secret_cannot_be_selected_or_dragged(show, rules):
    toggle = "p.type = p.type == 'text' ? 'password' : 'text'"
    page = show(
        f'<input id=p type=password aria-label=Password><button onclick="{toggle}">Show</button>', rules()
    )
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    attempts = (
        lambda: page.mouse.click(20, 15, count=2),
        lambda: page.drag((20, 15), (300, 15)),
        lambda: page.mouse.down(20, 15),
    )
    page.click(page.ref("Show"))
    for attempt in attempts:
        with pytest.raises(RefusedError, match="shows a secret"):
            attempt()
    page.click(page.ref("Show"))
    for attempt in attempts:
        attempt()


def test_a_drag_that_began_earlier_stops_when_the_secret_is_shown(show, rules):
    page = show(
        "<input id=p type=password aria-label=Password><button onclick=\"p.type = 'text'\">Show</button>",
        rules(),
    )
    page.fill(page.ref("Password"), "{{PASSWORD}}")
    page.mouse.down(20, 15)
    page.hover(page.ref("Show"))
    page.press("Enter", page.ref("Show"))
    with pytest.raises(RefusedError, match="shows a secret"):
        page.hover(page.ref("Show"))


def test_a_secret_is_typed_whole_and_by_its_right_name(show, rules):
    page = show(
        "<input type=password maxlength=12 aria-label=Short><input type=password maxlength=13 aria-label=Long>",
        rules(),
    )
    with pytest.raises(BrowserError, match="at most 12"):
        page.fill(page.ref("Short"), "{{PASSWORD}}")
    with pytest.raises(UsageError, match="no secret"):
        page.fill(page.ref("Long"), "{{PASWORD}}")
    page.fill(page.ref("Long"), "{{PASSWORD}}")


@pytest.mark.parametrize("permission", ["submit", "pay"])
def test_a_card_field_makes_a_payment_however_it_is_filled(show, net, rules, permission):
    form = "<form method=post action=/charge><label>CVC <input name=x></label></form>"
    page = show(form, rules(**{permission: [net.a.url]}))
    page.type("123\n", page.ref("CVC"))
    assert bool(posts(net.a)) == (permission == "pay")


@pytest.mark.parametrize("permission", ["submit", "pay"])
def test_a_listed_payment_may_be_a_get(show, net, rules, permission):
    page = show(
        "<a href=/buy/1>Buy</a>", rules(payments=[f"GET {net.a.url}/buy/*"], **{permission: [net.a.url]})
    )
    page.click(page.ref("Buy"))
    assert any(seen.target == "/buy/1" for seen in net.a.seen) == (permission == "pay")


def test_a_download_in_a_new_tab_leaves_none_open(show, net, rules):
    html = offering(net, {"file": b"x"}).replace("<a ", "<a target=_blank ")
    page = show(html, rules(download=[net.a.url]))
    assert page.download(page.ref("file")).size == 1
    assert len(page.box.browser.pages()) == 1


def test_a_download_may_take_long_to_make(show, net, rules):
    async def slow(request):
        await asyncio.sleep(7.5)
        return web.Response(body=b"made")

    net.a.routes["/slow"] = slow
    save = "confirm('Sure?') && fetch('/slow').then(r => r.blob()).then(b => Object.assign(document.createElement('a'), {href: window.URL.createObjectURL(b), download: 'f'}).click())"
    page = show(f'<button onclick="{save}">Export</button>', rules(download=[net.a.url]))
    assert page.download(page.ref("Export"), accept=True).size == 4
