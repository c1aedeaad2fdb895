"""Traffic through the gateway arrives unchanged and on time, and hostile framing goes nowhere."""

import asyncio
import contextlib
import gzip
import hashlib
import os
import random
import sys

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support.shell import decisions, events, ok, soon

from fumehood import Sandbox
from fumehood.gateway import messages, splicing
from fumehood.gateway.names import Names

BLOB = random.Random(1).randbytes(24 << 20)
DIGEST = hashlib.sha256(BLOB).hexdigest()
RAW = """
import socket, sys
s = socket.create_connection((sys.argv[1], int(sys.argv[2])), 10)
s.sendall(sys.stdin.buffer.read())
s.shutdown(socket.SHUT_WR)
while data := s.recv(65536): sys.stdout.buffer.write(data)
"""


@pytest.fixture
def inside(net, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    with Sandbox(net.policy(write=[net.a.place, net.plain_a.place])) as box:
        yield box


def raw(box, port, data, host="a.test"):
    return box.exec(["python3", "-c", RAW, host, str(port)], stdin=data, timeout=20).stdout_bytes


@pytest.mark.parametrize(
    "framing", ["", "-H 'Transfer-Encoding: chunked'", "-H 'Expect: 100-continue' --expect100-timeout 0.1"]
)
def test_uploads(net, inside, framing):
    inside.files.write("blob", BLOB)
    assert ok(inside, f"curl -s {framing} --data-binary @blob {net.a.url}").endswith(DIGEST)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("client", ["", "--http1.0", "--limit-rate 100M"])
def test_downloads(net, inside, chunked, client):
    async def blob(request):
        response = web.Response(body=BLOB)
        if chunked:
            response.enable_chunked_encoding()
        return response

    net.a.routes["/blob"] = blob
    assert ok(inside, f"curl -s {client} {net.a.url}/blob | sha256sum").startswith(DIGEST)


def test_a_stream_arrives_piece_by_piece(net, inside):
    go_on = asyncio.Event()

    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first\n")
        await go_on.wait()
        await response.write(b"second\n")
        return response

    net.a.routes["/events"] = stream
    process = inside.spawn(f"curl -sN {net.a.url}/events", timeout=20)
    assert process.stdout.readline() == "first\n"
    net.loop.call_soon_threadsafe(go_on.set)
    assert list(process.stdout) == ["second\n"]


@pytest.mark.parametrize("site", ["a", "plain_a"])
@pytest.mark.parametrize("by_proxy", [True, False])
def test_websockets(net, inside, site, by_proxy):
    code = f"""
import aiohttp, asyncio, os
async def main():
    async with aiohttp.ClientSession(trust_env={by_proxy}) as s, s.ws_connect("{getattr(net, site).url}/socket") as ws:
        for size in (1, 70000, 2000000):
            await ws.send_bytes(data := os.urandom(size))
            print(await ws.receive_bytes() == data)
asyncio.run(main())"""
    assert ok(inside, ["python", "-c", code]) == "True\n" * 3


def test_paths_headers_and_compressed_bodies_are_not_rewritten(net, inside):
    packed = gzip.compress(b"hello")

    async def reply(request):
        headers = [
            ("Content-Encoding", "gzip"),
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
            ("X-Fumehood", "no"),
        ]
        return web.Response(body=packed, headers=headers)

    net.a.routes["/packed"] = reply
    target = "/a%2Fb/../%7Ec//d;e?x=%20+&x=%zz&"
    ok(inside, f"curl -s --path-as-is -H 'x-OdD: 1' -u me:key '{net.a.url}{target}'")
    assert (net.a.seen[0].target, net.a.seen[0].headers["x-OdD"]) == (target, "1")
    head, _, body = inside.exec(f"curl -si --noproxy '*' {net.a.url}/packed").stdout_bytes.partition(
        b"\r\n\r\n"
    )
    assert (body, head.count(b"Set-Cookie"), b"fumehood" in head.lower()) == (packed, 2, False)


def test_one_connection_serves_many_requests_and_each_is_judged(net):
    with Sandbox(net.policy(allow=[net.plain_a.place])) as box:
        head = f"HTTP/1.1\r\nHost: {net.plain_a.place}\r\n\r\n"
        replies = raw(box, net.plain_a.port, f"HEAD /1 {head}GET /2 {head}DELETE /3 {head}GET /4 {head}")
    assert [line[9:12] for line in replies.split(b"HTTP/1.1 ")[1:] for line in [b"HTTP/1.1 " + line]] == [
        b"200",
        b"200",
        b"403",
    ]
    assert [seen.target for seen in net.plain_a.seen] == ["/1", "/2"]
    assert net.plain_a.connections == 1


def test_64_new_connections_at_once(net, inside):
    everyone = asyncio.Barrier(64)

    async def together(request):
        await everyone.wait()
        return web.Response(text="x")

    net.a.routes["/together"] = together
    for way in ("", "--noproxy '*'"):
        command = f"curl -s {way} -Z --parallel-immediate --parallel-max 64 '{net.a.url}/together?[1-64]'"
        assert ok(inside, command, timeout=30) == "x" * 64


@pytest.mark.parametrize(
    "request_text",
    [
        "POST / HTTP/1.1\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length : 1\r\n\r\na",
        "POST / HTTP/1.1\r\nContent-Length: +1\r\n\r\na",
        "GET / HTTP/1.1\r\nA: b\r\n Folded: c\r\n\r\n",
        "GET / HTTP/1.1\r\nA: b\nHost: b.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
        "GET / HTTP/1.1\r\nA: " + "a" * 200_000 + "\r\n\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "TRACE / HTTP/1.1\r\n\r\n",
        "CONNECT b.test:443 HTTP/1.1\r\n\r\n",
    ],
    ids=range(12),
)
def test_ambiguous_or_oversized_requests_are_not_sent(net, inside, request_text):
    assert raw(inside, net.plain_a.port, request_text).startswith(b"HTTP/1.1 400")
    assert net.plain_a.connections == 0
    assert raw(inside, net.plain_a.port, "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\na").startswith(
        b"HTTP/1.1 200"
    )


def test_an_upgrade_to_http2_is_dropped(net):
    with Sandbox(net.policy(allow=[net.plain_a.place])) as box:
        ok(box, f"curl -sf --http2 --noproxy '*' {net.plain_a.url}")
    assert not {"Upgrade", "HTTP2-Settings"} & set(net.plain_a.seen[0].headers)


def scripted(net, reply):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        writer.close()

    return f"a.test:{net.raw(serve)}"


@pytest.mark.parametrize(
    ("reply", "exit_code", "said"),
    [
        (b"HTTP/1.0 200 OK\n\nuntil the end", 0, "until the end"),
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", 0, "ok"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", 18, "half"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n", 18, "half"),
        (b"SSH-2.0-x\r\n\r\n", 0, "not valid HTTP"),
        (b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n", 0, "not asked for"),
    ],
    ids=range(6),
)
def test_odd_replies(net, reply, exit_code, said):
    with Sandbox(net.policy(allow=[place := scripted(net, reply)])) as box:
        result = box.exec(f"curl -s http://{place}")
    assert (result.exit_code, said in result.stdout) == (exit_code, True)


def test_a_write_is_on_record_before_it_is_sent_and_its_outcome_after(net):
    on_record = []

    async def look(request):
        on_record.extend(event["method"] for event in events(box, "decision"))
        return web.Response(status=201)

    net.a.routes["/order"] = look
    with Sandbox(net.policy(write=[net.a.place, silent := scripted(net, b"")])) as box:
        ok(box, f"curl -s -X POST {net.a.url}/order")
        assert box.exec(f"curl -s -X PUT http://{silent}").exit_code != 0
    assert on_record == ["POST"]
    assert [(each["outcome"], each.get("status")) for each in events(box, "outcome")] == [
        ("answered", 201),
        ("unknown", None),
    ]


def test_a_tunnel_carries_any_bytes_and_half_closes(net):
    async def digest(reader, writer):
        writer.write(b"ready\n")
        writer.write(hashlib.sha256(await reader.read()).hexdigest().encode())
        writer.close()

    port = net.raw(digest)
    with Sandbox(net.policy(tunnel=[f"a.test:{port}"])) as box:
        assert raw(box, port, BLOB) == b"ready\n" + DIGEST.encode()
        assert raw(box, port, b"x", host="b.test") == b""


@pytest.mark.parametrize("budget", [None, 5 << 20])
def test_a_tunnels_bursts_arrive_in_order_and_within_the_budget(net, monkeypatch, budget):
    async def bursts(_, writer):
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(BLOB), 8 << 20):
                writer.write(BLOB[start : start + (8 << 20)])
                await writer.drain()
                await asyncio.sleep(0.05)
        writer.close()

    monkeypatch.setattr(splicing, "_IDLE_SECONDS", 0.01)  # so that it changes over both ways
    port = net.raw(bursts)
    with Sandbox(net.policy(tunnel=[f"a.test:{port}"], **{"max_bytes_in": budget} if budget else {})) as box:
        box.exec(f"bash -c 'cat < /dev/tcp/a.test/{port} > got'")
        size, digest = int(ok(box, "wc -c < got")), ok(box, "sha256sum got").split()[0]
    assert 0 < size <= budget if budget else size == len(BLOB)
    assert digest == hashlib.sha256(BLOB[:size]).hexdigest()


def test_allow_is_no_tunnel(net):
    with Sandbox(net.policy(write=[net.plain_a.place])) as box:
        code = RAW.replace("s.shutdown(socket.SHUT_WR)", "")
        box.exec(["python3", "-c", code, "a.test", str(net.plain_a.port)], stdin=b"SSH-2.0-client\r\n")
        assert soon(lambda: decisions(box, "deny"))
        assert f'tunnel = ["{net.plain_a.place}"]' in str(box.refusals()[0].remedy)
    assert net.plain_a.connections == 0


def test_a_server_inside_can_take_a_port_that_the_policy_names(net):
    with Sandbox(net.policy(allow=[net.plain_a.place])) as box:
        assert ok(box, f"curl -s --noproxy '*' {net.plain_a.url}").startswith("a.test")
        box.spawn(f"python3 -m http.server --bind 127.0.0.1 {net.plain_a.port}")
        box.wait_for_port(net.plain_a.port)
        assert "Directory listing" in ok(box, f"curl -s localhost:{net.plain_a.port}")


@given(st.binary(max_size=80) | st.binary(max_size=60).map(lambda rest: b"\0\1\1\0\0\1" + bytes(6) + rest))
def test_any_dns_packet_is_answered_or_dropped(packet):
    answer = Names().answer(packet)
    assert answer is None or answer[0][:2] == packet[:2]


HEAD_PARTS = [b"GET ", b"/", b" HTTP/1.1", b"\r\n", b"\n", b"\r", b"Host", b": ", b"a", b" ", b"\0", b"\xff"]


@given(st.lists(st.sampled_from(HEAD_PARTS), max_size=12))
def test_a_parsed_head_cannot_smuggle_a_line(parts):
    with contextlib.suppress(messages.BadMessage):
        head = messages.parse_head(b"GET / HTTP/1.1\r\nA: " + b"".join(parts) + b"\r\n\r\n", request=True)
        assert not set(b"".join(name + value for name, value in head.headers)) & set(b"\r\n\0")
