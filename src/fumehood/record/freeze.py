"""The freeze: a file in the state folder, which every run looks for before each write."""

import os
from pathlib import Path


def is_frozen(home: Path) -> bool:
    return os.access(f"{home}/frozen", os.F_OK)


def set_frozen(home: Path, frozen: bool) -> None:
    if frozen:
        (home / "frozen").touch()
    else:
        (home / "frozen").unlink(missing_ok=True)
