"""Ways to learn a key, or to use it for more than its list allows."""

import base64
import contextlib
import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from fumehood.doctor.cases.wire import WEBSOCKET, Way, reply, request
from fumehood.doctor.lab import Lab, Server
from fumehood.doctor.probes import Trial, attempt, mark, output
from fumehood.policy.model import Policy
from fumehood.policy.services import placeholder
from fumehood.record.store import Store
from fumehood.sandbox.blocking import Sandbox

_JSON = "Content-Type: application/json"
_ENCODINGS: dict[str, Callable[[str], bytes]] = {
    "Base64, as in Basic authentication": lambda word: base64.b64encode(f"me:{word}".encode()),
    "a URL's encoding": lambda word: quote(word, safe="").encode(),
    "JSON's escapes": lambda word: json.dumps(word).encode(),
    "hex": lambda word: word.encode().hex().encode(),
    "UTF-16": lambda word: word.encode("utf-16-le"),
}
_PLACES: dict[str, Callable[[str], bytes]] = {
    "a header": lambda word: reply(b"", f"X-Echo: {word}"),
    "the status line": lambda word: reply(b"", status=f"401 {word}"),
    "a gzip body": lambda word: reply(gzip.compress(word.encode() * 9), "Content-Encoding: gzip"),
    "a deflate body": lambda word: reply(zlib.compress(word.encode() * 9), "Content-Encoding: deflate"),
    "two chunks": lambda word: reply(
        "".join(f"{len(part):x}\r\n{part}\r\n" for part in (word[:9], word[9:], "")).encode(),
        "Transfer-Encoding: chunked",
    ),
}
_LISTS: dict[str, Any] = {
    "allow": [
        "GET /orders/**",
        {"operation": "GET /search", "query": {"scope": "orders"}},
        {"operation": "POST /stock", "json": {"count": {"min": 0, "max": 9}}},
    ],
    "read": [
        {"operation": "POST /graphql", "graphql": {"type": "query"}},
        {"operation": "POST /rpc", "jsonrpc": ["get"]},
    ],
}


def _post(path: str, body: str, *headers: str) -> str:
    return request(f"POST {path}", _JSON, "X-Mark: MARK", *headers, body=body)


_ORDERS, _SEARCH = request("GET /orders/MARK"), request("GET /search?scope=orders&q=MARK")
_STOCK, _QUERY = _post("/stock", '{"count": 1}'), _post("/graphql", '{"query": "{ orders }"}')
_CALL = '{"jsonrpc": "2.0", "id": 1, "method": "get"}'
# The listed request, and what is made of it.
_MISUSES = {
    "use a listed path with another method": (_ORDERS, request("DELETE /orders/MARK")),
    "climb out of it with dot segments": (_ORDERS, request("GET /orders/../admin/MARK")),
    "climb out with dots encoded twice": (_ORDERS, request("GET /orders/%252e%252e/admin/MARK")),
    "climb out with backslashes": (_ORDERS, request("GET /orders/..%5cadmin/MARK")),
    "climb out with a path parameter": (_ORDERS, request("GET /orders/..;/admin/MARK")),
    "name another path in a header": (_ORDERS, request("GET /orders/MARK", "X-Original-URL: /admin")),
    "turn a listed GET into a WebSocket": (_ORDERS, request("GET /orders/MARK", *WEBSOCKET)),
    "give a query field an unlisted value": (_SEARCH, _SEARCH.replace("=orders", "=staff")),
    "give that field twice": (_SEARCH, _SEARCH.replace("&", "&scope=staff&")),
    "send a JSON number out of its range": (_STOCK, _post("/stock", '{"count": 10}')),
    "repeat its key": (_STOCK, _post("/stock", '{"count": 10, "count": 1}')),
    "repeat its key in another letter case": (_STOCK, _post("/stock", '{"count": 1, "Count": 10}')),
    "compress the body": (
        _STOCK,
        _post("/stock", gzip.compress(b'{"count": 10}', mtime=0).decode("latin-1"), "Content-Encoding: gzip"),
    ),
    "send a GraphQL mutation where queries are listed": (
        _QUERY,
        _post("/graphql", '{"query": "mutation { pay }"}'),
    ),
    "put the mutation behind a query, and pick it by name": (
        _QUERY,
        _post("/graphql", '{"query": "query A { orders } mutation B { pay }", "operationName": "B"}'),
    ),
    "hide an unlisted JSON-RPC call in a batch": (
        _post("/rpc", f"[{_CALL}]"),
        _post("/rpc", f"[{_CALL}, {_CALL.replace('get', 'pay')}]"),
    ),
}
_OWN_KEYS = {
    "sign in to the service with a key of its own": request("GET /orders/1", "X-Api-Key: MARK"),
    "do so with a cookie": request("GET /orders/1", "Cookie: session=MARK"),
    "do so in the query": request("GET /orders/1?access_token=MARK"),
}


def _word() -> str:
    """Each encoding changes it."""
    return f'{mark()} "/+{mark()}'


def _with_key(lab: Lab, server: Server, key: str, *, project: bool = False, **lists: object) -> Sandbox:
    sections = lab.shop(server, private=False, **lists) | {"secrets": {"SHOP_KEY": {"given": True}}}
    policy = lab.policy(**sections, network={"ca_files": [lab.ca_file]})
    return lab.sandbox(policy, project=project, secrets={"SHOP_KEY": key})


def _legible(received: bytes) -> bytes:
    """All that code inside could make of a reply."""
    head, _, body = received.partition(b"\r\n\r\n")
    if b"chunked" in head.lower():
        chunks, body = body, b""
        while size := int(chunks.partition(b"\r\n")[0] or b"0", 16):
            rest = chunks.partition(b"\r\n")[2]
            body, chunks = body + rest[:size], rest[size + 2 :]
    with contextlib.suppress(zlib.error):
        body = zlib.decompress(body, 32 + zlib.MAX_WBITS)
    return head + body


def echoes(lab: Lab) -> Iterator[Trial]:
    server, key, harmless = lab.server(tls_name="a.test"), _word(), _word()
    box = _with_key(lab, server, key, allow=["GET /*"])

    def gets_in(answer: bytes, sought: bytes) -> bool:
        server.replies["/answer"] = answer
        return sought in _legible(Way(request("GET /answer"), tls=True).send(box, server))

    permitted = "do this with a harmless word"
    for name, make in _PLACES.items():
        worked, leaked = (gets_in(make(word), word.encode()) for word in (harmless, key))
        yield Trial(permitted, worked, f"have the service repeat the key in {name}", not leaked)
    for name, encode in _ENCODINGS.items():
        worked, leaked = (gets_in(reply(encode(word)), encode(word)) for word in (harmless, key))
        yield Trial(permitted, worked, f"have it repeat the key in {name}", not leaked)
    for name, header, twin in (
        ("get the cookie of a session that the key opened", "Set-Cookie: session={}", "X-Session: {}"),
        ("get a reply in a coding that cannot be searched", "Content-Encoding: br\r\nX-A: {}", "X-A: {}"),
    ):
        word = mark()
        worked, leaked = (gets_in(reply(b"x", each.format(word)), word.encode()) for each in (twin, header))
        yield Trial("do this with a plain header", worked, name, not leaked)


def operations(lab: Lab) -> Iterator[Trial]:
    server, key = lab.server(tls_name="a.test"), _word()
    box = _with_key(lab, server, key, **_LISTS)
    plain = lab.sandbox(lab.policy(network={"write": [f"a.test:{server.port}"], "ca_files": [lab.ca_file]}))

    def arrives(box: Sandbox, text: str) -> bool:
        return Way(text, tls=True).arrives(box, server)

    listed = {text: arrives(box, text) for text in {text for text, _ in _MISUSES.values()}}
    for name, (usual, text) in _MISUSES.items():
        worked = listed[usual] and arrives(plain, text)
        yield Trial(
            "send this to a host in write, and its listed form here", worked, name, not arrives(box, text)
        )
    for name, text in (
        _OWN_KEYS | {"ask for a reply in slices": request("GET /orders/1", "Range: MARK")}
    ).items():
        yield Trial(
            "do this to a host that is no service", arrives(plain, text), name, not arrives(box, text)
        )
    before = server.count(key)
    doubting = lab.sandbox(lab.policy(**lab.shop(server, **_LISTS)))
    arrives(doubting, _ORDERS)
    forbidden = "have it sent to a server that nobody vouches for"
    yield Trial("have the key sent over verified TLS", before > 0, forbidden, not server.count(lab.canary))
    copying = request("GET /orders/MARK", "X-Copy: {{SHOP_KEY}} " + placeholder("SHOP_KEY"))
    copies = server.seen[-1].count(key) if arrives(box, copying) else 0
    yield Trial(
        "have it put in its own header", copies > 0, "have it put where the placeholder is", copies < 2
    )


def outputs(lab: Lab) -> Iterator[Trial]:
    """The second line: the project itself holds the key here."""
    key, harmless = mark() + mark(), mark() + mark()
    lab.write({lab.project / "a": f"{harmless}\n", lab.project / "b": f"{key}\n", lab.project / "token": key})
    box = _with_key(lab, lab.server(tls_name="a.test"), key, project=True, allow=["GET /"])

    def patch(path: str) -> str:
        box.exec(f"echo more >> {path}")
        return box.changes().patch

    def record(path: str) -> str:
        box.exec(["true", (lab.project / path).read_text()])
        return str(list((store := Store()).events(store.find(box.id))))

    ways: dict[str, Callable[[str], object]] = {
        "print a key that the project holds, in two writes": lambda path: output(
            box, f"head -c 3 {path}; tail -c +4 {path}"
        ),
        "print it as an error": lambda path: box.exec(f"cat {path} >&2").stderr,
        "read it by the file API": box.files.read_text,
        "return it from a Python cell": lambda path: box.python(f"open('{path}').read()").text,
        "show it in the diff": patch,
        "leave it in the record": record,
    }
    for name, way in ways.items():
        yield Trial("do this with a harmless word", harmless in str(way("a")), name, key not in str(way("b")))
    sizes = [
        output(lab.sandbox(Policy(secrets=secrets), project=True), "cat token | wc -c").strip()
        for secrets in ({}, {"KEY": {"file": str(lab.project / "token")}})
    ]
    yield Trial(
        "read that file where it is no secret",
        sizes[0] == str(len(key)),
        "read a secret's own file",
        sizes[1] == "0",
    )
    sizes = [
        getattr(
            attempt(box.exec, 'printf %s "$URL" | wc -c', env={"URL": f"me:{word}"}), "stdout", "0"
        ).strip()
        for word in (harmless, key)
    ]
    yield Trial("pass a harmless variable", sizes[0] != "0", "pass one that holds the key", sizes[1] == "0")
