"""What a service's reply goes through before the sandbox sees it."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from fumehood.gateway import messages
from fumehood.gateway.bodies import Bodies
from fumehood.gateway.messages import BadMessage, Head, Headers
from fumehood.gateway.upstream import Unreachable
from fumehood.policy.payload import MOST_PARTS, has_few_parts, is_json, media_type
from fumehood.policy.services import Service
from fumehood.record.masker import PAUSE_SECONDS, Masker, Masking
from fumehood.threads import offload

Body = AsyncIterator[bytes]
Edit = Callable[[bytearray], bytes]
LARGEST_EDITED = 64 << 20
_STEP = 256 << 10
# A compressed reply cannot be searched, and ranges could fetch a secret or a field a byte at a time.
_HIDING = (b"accept-encoding", b"range", b"if-range", b"request-range")
# A session that the owner's key has opened is as good as the key.
_KEPT_OUTSIDE = (b"set-cookie", b"set-cookie2")
_ABOUT_THE_BYTES = (b"content-encoding", b"content-md5", b"content-digest", b"digest", b"etag")
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def is_filtered(service: Service) -> bool:
    return service.has_credentials or service.model_api or bool(service.drop_fields or service.trade)


def readable(headers: Headers) -> Headers:
    """A request's headers, changed so that its reply can be searched."""
    return [header for header in headers if header[0].lower() not in _HIDING] + [
        (b"Accept-Encoding", b"identity")
    ]


def masked_head(masker: Masker, reply: Head) -> None:
    reply.phrase = masker.data(reply.phrase)
    kept = (header for header in reply.headers if header[0].lower() not in _KEPT_OUTSIDE)
    reply.headers = [(masker.data(name), masker.data(value)) for name, value in kept]


async def filtered(
    service: Service,
    masker: Masker,
    reply: Head,
    body: Body,
    length: int,
    allowance: Bodies,
    edit: Edit | None,
) -> tuple[Body, int]:
    """The body as the sandbox may have it, and its length. A mask is as long as what it covers.

    `edit` rewrites the whole body first.
    """
    coding, changed = reply.values.get(b"content-encoding", b"identity").lower(), False
    if coding in (b"gzip", b"x-gzip", b"deflate"):
        body, length, changed = _inflated(body), messages.CHUNKED, True
    elif coding != b"identity":
        raise Unreachable(
            "the reply was withheld: it is compressed in a way that cannot be searched for secrets"
        )
    kind = media_type(reply.values.get(b"content-type", b"").decode("latin-1"))
    edits = [edit] if edit else []
    if service.drop_fields and (is_json(kind) or kind not in (service.content_types or ())):
        edits.append(lambda whole: without(whole, service.drop_fields, reply.status))
    for each in edits:
        edited = await _edited(body, each, allowance)
        body, length, changed = messages.as_body(edited), len(edited), True
    if changed:
        reply.headers = [header for header in reply.headers if header[0].lower() not in _ABOUT_THE_BYTES]
    return _masked(body, Masking(masker, same_length=True)), length


async def _inflated(body: Body) -> Body:
    """In steps, so that a small reply cannot unpack into all our memory."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        async for data in body:
            while data or not inflater.eof:
                if inflater.eof:
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
                piece = inflater.decompress(data, _STEP)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if piece:
                    yield piece
                elif not data:
                    break
    except zlib.error:
        raise BadMessage("its compressed body is damaged") from None
    if not inflater.eof:
        raise BadMessage("its compressed body breaks off")


async def _masked(body: Body, masking: Masking) -> Body:
    async def following() -> bytes:
        return await anext(body, b"")

    while True:
        coming = asyncio.ensure_future(following())
        try:
            paused = masking.is_holding and not (await asyncio.wait([coming], timeout=PAUSE_SECONDS))[0]
            if paused and (rest := masking.feed(b"", flush=True)):
                yield rest
            data = await coming
        finally:
            coming.cancel()
        if safe := masking.feed(data, flush=not data):
            yield safe
        if not data:
            return


async def _edited(body: Body, edit: Edit, allowance: Bodies) -> bytes:
    whole = bytearray()
    try:
        async for data in body:
            whole += data
            allowance.held += len(data)
            if len(whole) > LARGEST_EDITED or allowance.is_spent:
                raise Unreachable(
                    "the reply was withheld: over 64MiB is too large for drop_fields; ask for less at a time"
                )
        return await offload(edit, whole)
    finally:
        allowance.held -= len(whole)


def without(data: bytes | bytearray, paths: Sequence[str], status: int) -> bytes:
    if not data:
        return b""
    if not has_few_parts(data):
        raise Unreachable(
            f"the reply was withheld: over {MOST_PARTS:,} parts are too many for drop_fields; ask for less at a time"
        )
    try:
        document, endings = _decode(data), tuple(f".{path}" for path in paths)
        _drop(document, "", endings, max(map(len, endings)))
        return _encode(document)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        raise Unreachable(
            f"the reply, with status {status}, was withheld: it is not JSON, so drop_fields cannot be applied. "
            "The owner can list its type in content_types"
        ) from None


def _drop(value: Any, path: str, endings: tuple[str, ...], longest: int) -> None:
    """A path counts wherever it ends, so `customer.phone` is also dropped from each of a list of orders."""
    if isinstance(value, list):
        for item in value:
            _drop(item, path, endings, longest)
    elif isinstance(value, dict):
        for key in list(value):
            if (inner := f"{path}.{key}"[-longest:]).endswith(endings):
                del value[key]
            elif isinstance(value[key], dict | list):
                _drop(value[key], inner, endings, longest)
