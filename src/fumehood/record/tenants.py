"""Whose a stored thing is."""

import re

from fumehood.errors import UsageError
from fumehood.policy.base import STORED_NAME, STORED_NAME_RULE
from fumehood.text import one_line

OWNER = "default"  # the tenant of all that names none


def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(STORED_NAME, name):
        raise UsageError(f"{one_line(repr(name), 80)} cannot name a {what}; {STORED_NAME_RULE}")
    return name
