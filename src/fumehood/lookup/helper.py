"""What this package needs from a sandbox."""

from typing import Protocol


class Helper(Protocol):
    """A program inside that answers questions. It starts when first asked, and again if it has gone."""

    starts: int

    async def ask[T](self, method: str, kind: type[T], patience: float = ..., /, **arguments: object) -> T:
        """The answer is masked and has the form of `kind`. Nothing else about it is to be believed."""
