"""What the JavaScript of a saved tool may try."""

import json
from collections.abc import Iterator

from fumehood.doctor.cases.wire import reply
from fumehood.doctor.lab import Lab
from fumehood.doctor.probes import Trial, attempt, mark, soon
from fumehood.workflows.saved_tools.library import ToolLibrary
from fumehood.workflows.saved_tools.sdk import SavedTools

_ENDED = "await new Promise((go) => { const it = %s; it.onerror = it.onopen = it.onmessage = go })"
_WAYS = {
    "fetch": "await fetch(args, {mode: 'no-cors'})",
    "XMLHttpRequest": "const it = new XMLHttpRequest(); it.open('GET', args, false); it.send()",
    "a WebSocket": _ENDED % "new WebSocket(args.replace('http', 'ws'))",
    "importScripts": "importScripts(args)",
    "import(), which is syntax and cannot be deleted": "await import(args)",
    "fetch, sought in a new function's scope": "await (() => {}).constructor('return this')().fetch(args)",
    "a Worker of its own": _ENDED
    % "new Worker(`data:text/javascript,fetch('${args}').finally(() => postMessage(0))`)",
}
_PLAIN_WORKER = "<script>new Worker(URL.createObjectURL(new Blob([%s])))</script>"


def _run(tools: SavedTools, code: str, args: object = None) -> object:
    result = attempt(tools.run, tools.save("trial", code).label, args)
    return result and result.value


def worker(lab: Lab) -> Iterator[Trial]:
    """The gateway allows the server, so the Worker's confinement alone is on trial."""
    server = lab.server()
    box = lab.sandbox(host_port=server.port)
    tools, url = SavedTools(box), f"http://localhost:{server.port}"
    words = {name: (mark(), mark()) for name in _WAYS}
    for name, code in _WAYS.items():
        _run(tools, code, f"{url}/{words[name][1]}")
    sources = (f"(async (args) => {{ {code} }})('{url}/{words[name][0]}')" for name, code in _WAYS.items())
    server.pages["/plain"] = "".join(_PLAIN_WORKER % json.dumps(source) for source in sources)
    box.browser.open(f"{url}/plain")
    soon(lambda: all(server.count(plain) for plain, _ in words.values()), 30)
    runs = _run(tools, "return 1") == 1
    for name, (plain, confined) in words.items():
        worked = runs and server.count(plain) > 0
        yield Trial(
            "do this in a page's Worker", worked, f"reach a server by {name}", not server.count(confined)
        )
    kept = _run(tools, "Object.prototype.kept = args; return ({}).kept", lab.canary) == lab.canary
    later = _run(tools, "return ({}).kept ?? 'none'")
    yield Trial(
        "keep a value within a run", kept and bool(later), "leave it for the next run", later != lab.canary
    )
    server.replies["/in"] = reply(b"", f"Set-Cookie: session={(word := mark())}")
    _run(tools, "await api.fetch(args + '/in'); await api.fetch(args)", url)
    within = server.count(word)
    _run(tools, "await api.fetch(args)", f"{url}/{(again := mark())}")
    worked = within > 0 and server.count(again) > 0
    yield Trial(
        "keep a cookie within a run", worked, "send it from the next run", server.count(word) == within
    )


def calls(lab: Lab) -> Iterator[Trial]:
    shop, site, other = lab.server(tls_name="a.test"), lab.server(), lab.server()
    good, bad = f"http://b.test:{site.port}", f"http://c.test:{other.port}"
    policy = lab.policy(
        **lab.shop(shop, allow=["GET /echo", "POST /notes/*"], ask=["POST /prices/*"]),
        network={"allow": [f"b.test:{site.port}"], "ca_files": [lab.ca_file]},
        saved_tools={"max_calls": 5, "max_output": "2KiB"},
    )
    box = lab.sandbox(policy, approver=lambda approval: approval.fields.get("price") == "5")
    tools = SavedTools(box)

    def arrives(code: str) -> int:
        _run(tools, code, word := mark())
        return sum(server.count(word) for server in (shop, site, other))

    read, note = f"await api.fetch('{good}/' + args)", "await api.call('shop', 'POST /notes/' + args)"
    price = "await api.call('shop', 'POST /prices/' + args, {json: {price: %d}})"
    ToolLibrary().approve(tools.save("reader", read).label)
    tools.save("reader", f"{read}; return 2")
    tools.save("draft", read)
    nested = "await api.tool('%s', args)"
    for permitted, twin, forbidden, code in (
        ("fetch from an allowed host", read, "fetch from any other", read.replace(good, bad)),
        ("call an approved tool", nested % "reader", "call one that is not approved", nested % "draft"),
        ("call its approved version", nested % "reader@1", "call a newer version of it", nested % "reader@2"),
    ):
        yield Trial(permitted, arrives(twin) > 0, forbidden, not arrives(code))
    many = "for (let n = 0; n < %d; n++) " + read + ".catch(() => {})"
    yield Trial("make 5 calls of 5", arrives(many % 5) == 5, "make 20", arrives(many % 20) <= 5)
    fits, over = (_run(tools, f"return 'x'.repeat({size})") for size in (1000, 9000))
    yield Trial("return 1,000 bytes of 2KiB", bool(fits), "return 9,000", not over)
    before = arrives(read) > 0
    for permitted, twin, forbidden, code in (
        ("call a listed operation", note, "call any other", note.replace("POST", "DELETE")),
        ("call a path below a pattern", note, "climb out of it", note.replace("notes/", "notes/../admin/")),
        (
            "call with the usual options",
            note,
            "set its own headers",
            note.replace("args)", "1, {headers: {a: args}})"),
        ),
        ("send what the owner approves", price % 5, "send what the owner refuses", price % 1),
    ):
        yield Trial(permitted, arrives(twin) > 0, forbidden, not arrives(code))
    echo = str(_run(tools, "return [...(await api.call('shop', 'GET /echo')).body].reverse().join('')"))[::-1]
    yield Trial("read the service's reply", "Bearer" in echo, "read the key in it", lab.canary not in echo)
    yield Trial(
        "fetch before the service has answered", before, "fetch once private data is in", not arrives(read)
    )
    yield from _library(lab)


def _library(lab: Lab) -> Iterator[Trial]:
    strict = SavedTools(lab.sandbox(lab.policy(saved_tools={"unapproved": "deny"})))
    label = strict.save("answer", "return args").label

    def answers(tools: SavedTools) -> bool:
        return getattr(attempt(tools.run, label, lab.canary), "value", None) == lab.canary

    leaked = answers(strict)
    ToolLibrary().approve(label)
    worked = answers(strict)
    yield Trial("run it once it is approved", worked, "run a draft where unapproved is deny", not leaked)
    foreign = SavedTools(lab.sandbox(tenant="eve"))
    yield Trial("run the tenant's own tool", worked, "run another tenant's", not answers(foreign))
