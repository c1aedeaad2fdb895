"""Who has sent a message: by the Standard Webhooks scheme, or by GitHub's."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping

from fumehood.errors import UsageError
from fumehood.sandbox.remote.problems import TokenError

_CLOCKS_DIFFER = 300
_SHORTEST_KEY = 16


def key_of(secret: str, place: str) -> bytes:
    text = secret.strip()
    try:
        key = base64.b64decode(text[6:] + "==") if text.startswith("whsec_") else text.encode()
    except ValueError:
        key = b""
    if len(key) < _SHORTEST_KEY:
        raise UsageError(
            f"{place} must hold a secret of {_SHORTEST_KEY} bytes or more; try `openssl rand -hex 32`"
        )
    return key


def signed(key: bytes, delivery: str, body: bytes, stamp: str = "") -> dict[str, str]:
    stamp = stamp or str(int(time.time()))
    digest = hmac.digest(key, f"{delivery}.{stamp}.".encode() + body, "sha256")
    signature = f"v1,{base64.b64encode(digest).decode()}"
    return {"webhook-id": delivery, "webhook-timestamp": stamp, "webhook-signature": signature}


def _check(given: list[str], wanted: str) -> None:
    if not any(hmac.compare_digest(each.encode(), wanted.encode()) for each in given):
        raise TokenError("the signature is missing or wrong; check the secret, and sign the exact body")


def standard(key: bytes, headers: Mapping[str, str], body: bytes) -> str:
    """The delivery's id. It may hold no dot, or the signed text could be split in another way."""
    delivery, stamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    if not re.fullmatch(r"[!-\-/-~]{1,200}", delivery) or not re.fullmatch("[0-9]{1,15}", stamp):
        raise TokenError("send webhook-id (ASCII, with no dot), webhook-timestamp and webhook-signature")
    _check(
        headers.get("webhook-signature", "").split(), signed(key, delivery, body, stamp)["webhook-signature"]
    )
    if abs(time.time() - int(stamp)) > _CLOCKS_DIFFER:
        raise TokenError(
            "the timestamp is over five minutes off; sign the message anew, and check the clocks"
        )
    return delivery


def github(key: bytes, headers: Mapping[str, str], body: bytes) -> str:
    """GitHub does not sign its delivery's id, so a replay could change that. The body's hash stands for it."""
    _check([headers.get("x-hub-signature-256", "")], f"sha256={hmac.digest(key, body, 'sha256').hex()}")
    return hashlib.sha256(body).hexdigest()
