"""Sizes and durations, as people write them."""

import math
import re
from typing import Self

_SIZES = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _SIZES |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LARGEST = 1 << 60  # still fits the kernel's counters


def _quantity(value: object, units: dict[str, int] | dict[str, float]) -> float | None:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units:
        return None
    amount: float = float(match[1]) * units[match[2]]
    return amount if amount <= _LARGEST else None


class Size(int):
    """A number of bytes."""

    @classmethod
    def parse(cls, value: object) -> Self:
        amount = _quantity(value, _SIZES)
        if amount is None or amount < 1:
            raise ValueError(f'{value!r} is not a size; write one above zero, such as "512MiB" or "2GiB"')
        return cls(amount)

    def __str__(self) -> str:
        for unit, factor in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
            if self >= factor:
                return f"{round(self / factor, 1):g}{unit}"
        return f"{int(self)}B"


class Duration(float):
    """A number of seconds. "none" is for ever."""

    @classmethod
    def parse(cls, value: object) -> Self:
        amount = math.inf if value in ("none", math.inf) else _quantity(value, _SECONDS)
        if not amount:
            raise ValueError(
                f'{value!r} is not a duration; write one above zero, such as "90s", "10m" or "1h", or "none"'
            )
        return cls(amount)

    def __str__(self) -> str:
        if math.isinf(self):
            return "none"
        for unit in ("d", "h", "m"):
            if self and self % _SECONDS[unit] == 0:
                return f"{int(self // _SECONDS[unit])}{unit}"
        return f"{self:.3f}".rstrip("0").removesuffix(".") + "s"


class Wait(Duration):
    """A duration that may be zero."""

    @classmethod
    def parse(cls, value: object) -> Self:
        return cls(0) if _quantity(value, _SECONDS) == 0 else super().parse(value)
