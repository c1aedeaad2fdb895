"""How each script answers: one JSON object on standard output."""

import json
import sys
from collections.abc import Callable
from typing import Any


class Unusable(Exception):
    """Its text is for the owner: the cause, then the remedy."""


def answer(work: Callable[..., dict[str, Any]]) -> None:
    try:
        print(json.dumps(work(**json.loads(sys.argv[1]))))
    except Unusable as problem:
        sys.exit(str(problem))
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is not installed; install '.[media]' from fumehood's clone")
