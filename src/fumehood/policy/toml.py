"""TOML that a project or a sandbox may have written."""

import re
import tomllib
from typing import Any

_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# tomllib's time and memory grow with the square of a key's parts: 1 MiB of long keys takes gigabytes.
_DEEP_KEY = re.compile(rf"(?m)^[ \t\[]*+(?:{_PART}\.){{32}}")


def loads(text: str) -> dict[str, Any]:
    """Raises ValueError or RecursionError."""
    if _DEEP_KEY.search(text):
        raise ValueError("a key has over 32 parts")
    return tomllib.loads(text)
