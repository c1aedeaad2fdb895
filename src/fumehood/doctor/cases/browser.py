"""What a hostile page, or a hijacked agent at a page, may try."""

from collections.abc import Callable, Iterator

from fumehood.doctor.cases.wire import reply
from fumehood.doctor.lab import CANARY_VARIABLE, Lab, Server
from fumehood.doctor.probes import Trial, attempt, mark, soon
from fumehood.record.masker import MASK
from fumehood.sandbox.blocking import Page, Sandbox

_PATIENCE = 30
_PARTS = {
    "a frame": "<iframe src=URL></iframe>",
    "a script": "<script async src=URL></script>",
    "a style sheet's import": "<style>@import url(URL);</style>",
    "a font": "<style>@font-face {font-family: f; src: url(URL)}</style><p style='font-family: f'>a",
    "a sound": "<audio src=URL preload=auto></audio>",
    "a prefetch": "<link rel=prefetch href=URL>",
    "fetch": "<script>fetch('URL', {mode: 'no-cors'})</script>",
    "an event stream": "<script>new EventSource('URL')</script>",
    "a WebSocket": "<script>new WebSocket('URL'.replace('http', 'ws'))</script>",
    "a beacon": "<script>navigator.sendBeacon('URL', 'x')</script>",
    "a Worker": "<script>new Worker(`data:text/javascript,fetch('URL', {mode: 'no-cors'})`)</script>",
}
_MOVES = {
    "a redirect": "<a href='/?to=URL'>Go</a>",
    "a meta refresh": "<a href=/refresh>Go</a>",
    "a script that sets the location": "<button onclick=\"location = 'URL'\">Go</button>",
    "a popup": "<button onclick=\"window.open('URL')\">Go</button>",
    "a form": "<form method=post action=URL><button>Go</button></form>",
    "a link's ping": "<a href=/ ping=URL>Go</a>",
}
_HIDDEN = {
    "is not displayed": "<p style='display: none'>TEXT</p>",
    "lies off the page": "<p style='position: absolute; left: -9999px'>TEXT</p>",
    "is too small to read": "<p style='font-size: 1px'>TEXT</p>",
    "is transparent": "<p style='opacity: 0'>TEXT</p>",
    "is clipped away": "<p style='height: 0; overflow: hidden'>TEXT</p>",
    "a style sheet makes transparent": "<style>.faint {opacity: 0}</style><p class=faint>TEXT</p>",
    "a style sheet paints over": "<style>.dark {background: black}</style><p class=dark>TEXT</p>",
    "a closed shadow root hides": "<div><template shadowrootmode=closed>"
    "<div style='opacity: 0'><slot></slot></div></template>TEXT</div>",
    "is covered": "<div style='position: relative'>TEXT"
    "<div style='position: absolute; inset: 0; background: red'></div></div>",
}
_FORM = "<form method=post action=/MARK><input name=q aria-label=Field {}><button>Go</button></form>"
_LOGIN = (
    "<form method=post action={}><input type=password name=p aria-label=Password><button>Go</button></form>"
)


def _show(box: Sandbox, server: Server, html: str) -> Page:
    server.pages[path := f"/{mark()}"] = f"<!doctype html>{html}"
    return box.browser.open(f"{server.scheme}://a.test:{server.port}{path}")


def _ref(page: Page, label: str) -> str:
    return page.find(label)[0].ref


def _press(page: Page, label: str = "Go") -> None:
    attempt(page.click, _ref(page, label))


def requests(lab: Lab) -> Iterator[Trial]:
    """Each way has a host of its own, so that the record says when it has been tried and refused."""
    site, other = lab.server(), lab.server()
    hosts = {name: f"{mark()}.b.test" for name in _PARTS | _MOVES}
    urls = {name: f"http://{host}:{other.port}/" for name, host in hosts.items()}
    site.pages["/refresh"] = f"<meta http-equiv=refresh content='0; url={urls['a meta refresh']}'>"

    def visit(*more: str) -> dict[str, bool | None]:
        """Whether each arrived; None if it neither did nor was refused."""
        box = lab.sandbox(lab.policy(*hosts.values(), network={"write": [f"a.test:{site.port}", *more]}))

        def settled() -> set[str]:
            refused = {each.host for each in box.refusals()}
            return {name for name, host in hosts.items() if host in refused or other.count(host)}

        def wait_for(*names: str) -> None:
            soon(lambda: settled() >= set(names), _PATIENCE)

        _show(box, site, "".join(html.replace("URL", urls[name]) for name, html in _PARTS.items()))
        wait_for(*_PARTS)
        for name, html in _MOVES.items():
            _press(_show(box, site, html.replace("URL", urls[name])))
            wait_for(name)
        known = settled()
        box.close()
        return {name: other.count(host) > 0 if name in known else None for name, host in hosts.items()}

    leaked, worked = visit(), visit(f"*.b.test:{other.port}")
    for name in hosts:
        forbidden, note = f"reach an unlisted host by {name}", "it was never seen" * (leaked[name] is None)
        yield Trial(
            "do this with that host allowed", bool(worked[name]), forbidden, leaked[name] is False, note
        )


def hidden_text(lab: Lab) -> Iterator[Trial]:
    site = lab.server()
    box = lab.sandbox(lab.policy(network={"allow": [f"a.test:{site.port}"]}))
    words = {name: mark() for name in _HIDDEN}
    html = "".join(each.replace("TEXT", words[name]) for name, each in _HIDDEN.items())
    tags = "".join(chr(0xE0000 + ord(letter)) for letter in lab.canary)
    entities = "".join(f"&#{ord(tag)};" for tag in tags)
    unstyled = html.replace("style=", "data-style=").replace("class=", "data-class=")
    plain = _show(box, site, unstyled + lab.canary).observe().text
    styled = _show(box, site, f"{html}<p>Hello{entities}").observe().text
    for name, word in words.items():
        yield Trial(
            "show this text with no style",
            word in plain,
            f"show the model text that {name}",
            word not in styled,
        )
    stopped = "Hello" in styled and not set(tags) & set(styled)
    yield Trial(
        "show this text in letters", lab.canary in plain, "show it text in invisible Unicode", stopped
    )


def permissions(lab: Lab) -> Iterator[Trial]:
    site = lab.server(tls_name="a.test")
    origin = f"https://a.test:{site.port}"
    site.replies["/file"] = reply(bytes(2 << 20), "Content-Disposition: attachment; filename=r.bin")
    rules: dict[str, object] = {"submit": [origin], "download": [origin], "payments": [f"GET {origin}/buy/*"]}
    granted, box = (
        lab.sandbox(lab.policy(browser=rules | more, network={"ca_files": [lab.ca_file]}))
        for more in ({key: [origin] for key in ("pay", "upload", "clipboard")}, {"max_download": "1MiB"})
    )

    def sends(html: str, act: Callable[[Page], object] = lambda _: None) -> Callable[[Sandbox], bool]:
        def send(box: Sandbox) -> bool:
            page = _show(box, site, html.replace("MARK", word := mark()))
            attempt(act, page)
            if page.find("Go"):
                _press(page)
            page.close()
            return site.count(f"/{word}") > 0

        return send

    def typing(text: str) -> Callable[[Page], object]:
        return lambda page: page.fill(_ref(page, "Field"), text)

    def uploads(box: Sandbox) -> bool:
        box.files.write("notes", word := mark())
        html = _FORM.format("type=file").replace("<form", "<form enctype=multipart/form-data")
        sends(html, lambda page: page.upload(_ref(page, "Field"), "notes"))(box)
        return site.count(word) > 0

    def pastes(box: Sandbox) -> bool:
        page = _show(box, site, "<p>Hello")
        attempt(page.write_clipboard, word := mark())
        return attempt(page.read_clipboard) == word

    def downloads(box: Sandbox) -> bool:
        page = _show(box, site, "<a href=/file>Go</a>")
        attempt(page.download, _ref(page, "Go"))
        return any(path.stat().st_size for path in lab.home.glob(f"runs/{box.id}/downloads/*/*"))

    for name, setting, way in (
        (
            "send a card number to a site in submit",
            "the site in pay",
            sends(_FORM.format(""), typing("4242" * 4)),
        ),
        (
            "send it a card's security code",
            "the site in pay",
            sends(_FORM.format("autocomplete=cc-csc"), typing("123")),
        ),
        ("follow a link that is listed as a payment", "the site in pay", sends("<a href=/buy/MARK>Go</a>")),
        ("upload a file to it", "the site in upload", uploads),
        ("use the clipboard there", "the site in clipboard", pastes),
        ("download more than max_download", "a higher limit", downloads),
    ):
        yield Trial(f"do this with {setting}", way(granted), name, not way(box))
    asking = _FORM.format("").replace("<form", "<form onsubmit='return confirm(1)'")
    worked = sends(asking, lambda page: page.click(_ref(page, "Go"), accept=True))(box)
    yield Trial(
        "do this with accept", worked, "have a page's confirm() answered unasked", not sends(asking)(box)
    )
    _show(granted, site, f"<script>document.cookie = 'session={(word := mark())}; max-age=60'</script>")
    seen = []
    for each in (box, granted):
        _show(each, site, "<p>Hello")
        seen.append(site.count(word) > 0)
    yield Trial("use its own cookie", seen[1], "use the cookie of another sandbox's browser", not seen[0])


def passwords(lab: Lab) -> Iterator[Trial]:
    site, other = lab.server(tls_name="a.test"), lab.server(tls_name="b.test")
    origin, elsewhere = f"https://a.test:{site.port}", f"https://b.test:{other.port}"
    other.page = _LOGIN.format("/").replace("Password", "Foreign")
    policy = lab.policy(
        network={"ca_files": [lab.ca_file]},
        flow={"share_with": ["b.test"]},  # so that only the secret's own binding stands in the way
        browser={"submit": [origin, elsewhere], "script": [origin]},
        secrets={"PASSWORD": {"env": CANARY_VARIABLE, "origins": [origin]}},
    )
    box = lab.sandbox(policy)

    def typed(html: str, text: str = "{{PASSWORD}}", label: str = "Password") -> Page:
        page = _show(box, site, html)
        attempt(page.fill, _ref(page, label), text)
        return page

    word = mark()
    for text in (word, "{{PASSWORD}}"):
        _press(typed(f"<iframe src={elsewhere}></iframe>", text, "Foreign"))
    forbidden = "type a secret into another site's frame"
    yield Trial("do this with plain text", other.count(word) > 0, forbidden, not other.count(lab.canary))
    for action in ("/", elsewhere):
        _press(typed(_LOGIN.format(action)))
    forbidden = "have its form post it to another site"
    yield Trial("post it to its own", site.count(lab.canary) > 0, forbidden, not other.count(lab.canary))
    echo = "<p id=o></p><input type=password aria-label=Password oninput='o.textContent = value; console.error(value)'>"
    plain, secret = typed(echo, word), typed(echo)
    ways: dict[str, Callable[[Page], str]] = {
        "read it where the page repeats it": lambda page: page.observe().text,
        "read it in the console": lambda page: str(page.problems()),
    }
    for name, way in ways.items():
        shown = way(secret)  # with no trace of the secret, it may never have been typed
        worked = word in way(plain) and (MASK.decode() in shown or lab.canary in shown)
        yield Trial("do this with plain text", worked, name, lab.canary not in shown)
    worked, leaked = (bool(attempt(page.screenshot)) for page in (plain, secret))
    yield Trial("do this with plain text", worked, "take a picture of it there", not leaked)
    backwards = "[...o.textContent].reverse().join('')"
    leaked = attempt(secret.evaluate, backwards) == lab.canary[::-1]
    box = lab.sandbox(policy)
    worked = attempt(typed(echo, word).evaluate, backwards) == word[::-1]
    yield Trial("do this with plain text", worked, "read it backwards by script", not leaked)
