"""The limits of the browser, media, search, replies and webhooks."""

import asyncio
import contextlib
import os
import struct
import zlib
from pathlib import Path

from live import client_of, judge
from table import MIB, Limit, Refusal, filled, saved

from fumehood import AsyncSandbox, Sandbox, media
from fumehood.gateway import messages, replies
from fumehood.gateway.bodies import Bodies
from fumehood.gateway.upstream import Unreachable
from fumehood.policy.model import convert
from fumehood.policy.services import Service
from fumehood.record.masker import Masker
from fumehood.server.webhooks import signatures

_WEBHOOK_SECRET = "dummy-webhook-secret-0123456789"
_ORDER = '{"id": 123456, "customer": {"phone": "555-0100"}, "note": "%s"},' % ("a" * 120)


@contextlib.contextmanager
def _page(script=""):
    with Sandbox() as box:
        box.files.write("index.html", f"<body><script>{script}</script>")
        box.exec("python3 -m http.server 8000 >/dev/null 2>&1 &")
        box.wait_for_port(8000)
        yield box, box.browser.open("http://localhost:8000/")


def _tabs(count):
    with _page() as (box, _):
        for _ in range(count - 1):
            box.browser.open("http://localhost:8000/")


def _observed(script):
    with _page(script) as (_, page):
        assert len(page.observe().text) <= 8000


def _evaluated(size):
    with _page() as (_, page):
        assert len(page.evaluate(f"'a'.repeat({size})")) == size


def _png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, row = zlib.compressobj(), bytes(1 + (side + 7) // 8)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return saved("a.png", b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b""))


def _padded(size):
    os.truncate(picture := _png(8), size)
    return [picture]


def _attached(paths):
    async def attach():
        async with AsyncSandbox() as box:
            await media.attach(paths, box, media.Choices(vision=True))

    asyncio.run(attach())


def _searched(given):
    query, size = given
    with Sandbox() as box:
        box.exec(f"yes needle | head -c {min(size, 8 * MIB)} >big.txt; truncate -s {size} big.txt")
        if not box.search(query):
            raise Refusal("passed over")


def _dropped(content):
    async def pieces():
        for piece in [content.encode()] if isinstance(content, str) else content:
            yield piece

    async def read():
        service = convert({"url": "https://a.test", "drop_fields": ["customer.phone"]}, Service, "service")
        head = messages.parse_head(
            b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n", request=False
        )
        body, _ = await replies.filtered(service, Masker(), head, pieces(), messages.CHUNKED, Bodies(), None)
        assert not any([b"phone" in piece async for piece in body])

    try:
        asyncio.run(read())
    except Unreachable as error:
        raise Refusal(error) from None


def _delivered(body):
    Path("project").mkdir()
    terms = {"project": os.path.abspath("project"), "verify": ["true"], "when": {"action": "opened"}}
    terms |= {"secret_file": str(saved("secret", _WEBHOOK_SECRET)), "model": "ollama:unused"}
    with client_of(webhooks={"a": terms}) as client:
        headers = signatures.signed(_WEBHOOK_SECRET.encode(), "one", body, "")
        judge(client.post("/v1/webhooks/a", content=body, headers=headers))


def _adding(count, element):
    return lambda: f"document.body.innerHTML = {element!r}.repeat({count})"


LIMITS = [
    Limit("browser, 50 tabs", _tabs, "50 pages", lambda: 50, lambda: 1000),
    Limit("browser's message, 128 MiB", _evaluated, "128", lambda: 100 * MIB, lambda: 200 * MIB),
    Limit(
        "observation, 8,000 characters",
        _observed,
        "",
        _adding(1000, "<p>Words"),
        None,
        {
            "10 MB of text": _adding(2_000_000, "word "),
            "50,000 buttons": _adding(50_000, "<button>a</button>"),
            "100,000 levels": _adding(100_000, "<div>a"),
            "300 frames": _adding(300, "<iframe srcdoc=a></iframe>"),
            "100,000 errors": lambda: "for (let n = 0; n < 1e5; n++) console.error(n)",
            "1,000 popups": lambda: "for (let n = 0; n < 1000; n++) open('about:blank')",
        },
    ),
    Limit(
        "picture, 210 megapixels",
        _attached,
        "pixels",
        lambda: [_png(14_000)],
        lambda: [_png(100_000)],
    ),
    Limit(
        "media file, 2 GiB",
        _attached,
        "2GiB",
        lambda: _padded(2 << 30),
        lambda: _padded(64 << 30),
        seconds=60,
    ),
    Limit("attachments, 32", _attached, "at most 32", lambda: [_png(8)] * 32, lambda: [_png(8)] * 10_000),
    Limit(
        "searched file, 4 MiB",
        _searched,
        "passed over",
        lambda: ("needle", 4 * MIB),
        lambda: ("needle", 16 << 30),
    ),
    Limit(
        "query, 4,096 characters",
        _searched,
        "4,096",
        lambda: (filled(4096, "needle "), 100),
        lambda: ("a" * 64 * MIB, 100),
    ),
    Limit(
        "drop_fields, 64 MiB",
        _dropped,
        "64MiB",
        lambda: filled(64 * MIB, _ORDER, "[", "{}]"),
        lambda: (b" " * MIB for _ in range(4096)),
        {
            "empty lists": lambda: filled(64 * MIB, "[],", "[", "[]]"),
            "the most fractions": lambda: filled(8_000_000, "0.1,", "[", "0]"),
            "fractions": lambda: filled(64 * MIB, "0.1,", "[", "0]"),
            "long names, deep": lambda: f'{{"{"a" * 60_000}":' * 900 + "0" + "}" * 900,
            "many names under a long one": lambda: f'{{"{"a" * 32 * MIB}":[' + '{"a":0},' * 500_000 + "0]}",
        },
    ),
    Limit(
        "webhook's message, 1 MiB",
        _delivered,
        "1MiB",
        lambda: filled(MIB, " ", "{}").encode(),
        lambda: b" " * 128 * MIB,
        {"nested lists": lambda: b"[" * MIB},
    ),
]
