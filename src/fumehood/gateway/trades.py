"""The reply in which a service trades a key for tokens. The sandbox gets stand-ins."""

import base64
import re
from typing import Any

import msgspec

from fumehood.gateway.upstream import Unreachable
from fumehood.policy.services import placeholder
from fumehood.record.masker import SHORTEST, Masker

_SHORTEST_TOKEN = 16  # shorter text, such as "Bearer", passes unless its field's name gives it away
_TOKEN_FIELD = re.compile(r"(?i).*(token|secret|key)")


def _part(value: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(value)).decode().rstrip("=")


def _stand_in(token: str) -> str:
    """A client reads from a JWT when to trade again, so that one claim is kept."""
    try:
        _, claims, _ = token.split(".")
        expiry = int(msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="))["exp"])
    except ValueError, KeyError, TypeError:
        return placeholder("token")
    return f"{_part({'alg': 'none'})}.{_part({'exp': expiry})}.{placeholder('token')}"


def _replaced(value: Any, name: str, masker: Masker) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, key, masker) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, name, masker) for item in value]
    if not isinstance(value, str) or len(value) < SHORTEST:
        return value
    if named := _TOKEN_FIELD.fullmatch(name):
        masker.add(value)
    return _stand_in(value) if named or len(value) >= _SHORTEST_TOKEN else value


def split(reply: bytes | bytearray, field: str, masker: Masker) -> tuple[str, bytes]:
    """The token, and the reply without it or anything else that could be one."""
    try:
        document = msgspec.json.decode(reply)
        token = document[field]
        if re.fullmatch(rf"[!-~]{{{SHORTEST},}}", token):
            masker.add(token)
            return token, msgspec.json.encode(_replaced(document, "", masker) | {field: _stand_in(token)})
    except ValueError, KeyError, TypeError, RecursionError:
        pass
    raise Unreachable(
        f"the reply was withheld: it is not JSON with a token in {field}; check trade in the policy"
    )
