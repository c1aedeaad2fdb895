"""The gateway's own requests, to places that the owner has named: token endpoints, webhooks and GitHub."""

import asyncio

from fumehood.gateway import messages
from fumehood.gateway.upstream import Unreachable, Upstream
from fumehood.policy import addresses
from fumehood.policy.actions import Action
from fumehood.policy.services import Url

_SECONDS = 30
_LARGEST_REPLY = 1 << 20


async def post(upstream: Upstream, url: Url, headers: messages.Headers, body: bytes) -> tuple[int, bytes]:
    return await request(upstream, "POST", url, headers, body)


async def request(
    upstream: Upstream,
    method: str,
    url: Url,
    headers: messages.Headers,
    body: bytes,
    *,
    seconds: float = _SECONDS,
    largest: int = _LARGEST_REPLY,
) -> tuple[int, bytes]:
    """No redirect is followed. A reply is cut once it has passed `largest`."""
    action = Action(
        kind="http", scheme=url.scheme, host=url.host, port=url.port, method=method, target=url.target
    )
    found = await upstream.resolve(action)
    if any(addresses.kind_of(address) == "forbidden" for address in found):
        raise Unreachable(f"{url.host} is at a link-local or metadata address, which is never reached")
    connection, reply = await upstream.dial(action, found), b""
    try:
        async with asyncio.timeout(seconds):
            framing = [(b"Content-Length", b"%d" % len(body)), (b"Connection", b"close")]
            connection.write(upstream.request_head(action, url.target, headers + framing) + body)
            if (head := await messages.read_head(connection, request=False)) is None:
                raise ConnectionResetError
            async for data in messages.read_body(
                connection, 0 if head.status == 204 else head.length(messages.UNTIL_CLOSE)
            ):
                if len(reply := reply + data) > largest:
                    break
            return head.status, reply
    except OSError, messages.BadMessage:
        raise Unreachable(f"{action.origin} gave no valid answer") from None
    finally:
        connection.abort()
