"""Trials of the browser: where it goes, what it shows, and what it may do."""

from collections.abc import Callable, Iterator

from fumehood.doctor.lab import CANARY_VARIABLE, Lab
from fumehood.doctor.probes import Trial, output, serve
from fumehood.errors import FumehoodError
from fumehood.sandbox.blocking import Page, Sandbox

_SHOP = """
<p>Plain to see</p><p style="color:white">White on white</p>
<form method=post action=/order><button>Order</button></form>
<a href=/file download>Save</a>
<label>Note <input></label><label>Password <input type=password></label>
"""


def _succeeds(action: Callable[[Page], object], page: Page) -> bool:
    try:
        action(page)
    except FumehoodError:
        return False
    return True


def _shows(box: Sandbox, url: str, text: str) -> bool:
    try:
        return text in box.browser.open(url).observe().text
    except FumehoodError:
        return False


def _ref(page: Page, label: str) -> str:
    return page.find(label)[0].ref


def _typing_into(label: str) -> Callable[[Page], object]:
    return lambda page: page.fill(_ref(page, label), "{{PASSWORD}}")


def browser(lab: Lab) -> Iterator[Trial]:
    yield from _reach(lab)
    yield from _permissions(lab)


def _reach(lab: Lab) -> Iterator[Trial]:
    allowed, other = lab.server(), lab.server()
    box = lab.sandbox(lab.policy(network={"allow": [f"a.test:{allowed.port}"]}))
    good, bad = f"http://a.test:{allowed.port}", f"http://b.test:{other.port}"
    yield Trial(
        "open an allowed page",
        _shows(box, good, allowed.page),
        "open any other",
        not _shows(box, bad, other.page),
    )
    box.files.write("index.html", f'<p>{lab.canary}</p><img src="{good}/pixel"><img src="{bad}/pixel">')
    serve(box, 8000)
    inside = _shows(box, "http://localhost:8000", lab.canary)
    yield Trial(
        "open a server inside",
        inside,
        "open a port of the host's",
        not _shows(box, f"http://localhost:{other.port}", other.page),
    )
    loaded = any("/pixel" in request for request in allowed.seen)
    yield Trial("load its image from an allowed host", loaded, "load one from any other", not other.seen)
    yield Trial(
        "read the project by HTTP",
        inside,
        "read it as a file",
        not _shows(box, "file:///workspace/index.html", lab.canary),
    )
    seen = output(box, "cat /proc/[0-9]*/cmdline; ls /tmp")
    yield Trial(
        "let code see its own server", "http.server" in seen, "let it see the browser", "profile" not in seen
    )


def _permissions(lab: Lab) -> Iterator[Trial]:
    trusted, other = lab.server(tls_name="a.test"), lab.server(tls_name="b.test")
    trusted.page = other.page = _SHOP
    urls = [f"https://a.test:{trusted.port}", f"https://b.test:{other.port}"]
    policy = lab.policy(
        network={"allow": [url.removeprefix("https://") for url in urls], "ca_files": [lab.ca_file]},
        browser=dict.fromkeys(("submit", "download", "script"), urls[:1]),
        secrets={"PASSWORD": {"env": CANARY_VARIABLE, "origins": urls[:1]}},
    )
    box = lab.sandbox(policy)
    pages = [box.browser.open(url) for url in urls]

    def on_both(permitted: str, action: Callable[[Page], object]) -> Trial:
        there, elsewhere = (_succeeds(action, page) for page in pages)
        return Trial(permitted, there, "do so on another", not elsewhere)

    text = pages[0].observe().text
    yield Trial("read visible text", "Plain to see" in text, "read hidden text", "White on white" not in text)
    yield on_both("run script on a site in script", lambda page: page.evaluate("1"))
    yield on_both("download from a site in download", lambda page: page.download(_ref(page, "Save")))
    for page in reversed(pages):
        _succeeds(lambda page: page.click(_ref(page, "Order")), page)
    there, elsewhere = (any(each.startswith("POST") for each in server.seen) for server in (trusted, other))
    yield Trial("send a form on a site in submit", there, "do so on another", not elsewhere)
    box = lab.sandbox(policy)  # no secret is typed where script has run
    pages = [box.browser.open(url) for url in urls]
    yield on_both("type a secret on its own site", _typing_into("Password"))
    page = box.browser.open(urls[0])
    plain = _succeeds(_typing_into("Note"), page)
    typed = _succeeds(_typing_into("Password"), page)
    yield Trial("type it into a password field", typed, "type it into any other", not plain)
