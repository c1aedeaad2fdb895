"""Whose a stored thing is."""

import re

from fumehood.errors import UsageError
from fumehood.text import one_line

OWNER = "default"  # the tenant of all that names none


def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}", name):
        raise UsageError(
            f"{one_line(repr(name), 80)} cannot name a {what}; "
            "use up to 64 letters, digits and . _ @ -, starting with a letter or a digit"
        )
    return name
