"""A condition on one value: a query's, a JSON field's or a tool argument's."""

import re
from collections.abc import Callable
from typing import Self

import msgspec

from fumehood.policy.base import Section, Text, table

Scalar = str | int | float | bool
Vouched = Callable[[str, object], bool]  # whether a source has given this value
_LONGEST_MATCHED = 100_000  # the owner's pattern may be slow on hostile text


class _Test(Section, frozen=True):
    one_of: list[Scalar] | None = None
    min: float | None = None
    max: float | None = None
    pattern: Text | None = None
    sources: list[Text] = msgspec.field(default=[], name="from")
    optional: bool = False


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _same(one: object, other: object) -> bool:
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Condition:
    """A value, a list of the values that pass, or a table of tests that must all pass."""

    def __init__(self, written: object, test: _Test) -> None:
        self.written = written
        self.sources = test.sources
        self._test = test
        try:
            self._pattern = re.compile(test.pattern, re.DOTALL) if test.pattern else None
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None

    @classmethod
    def parse(cls, value: object) -> Self:
        whole = (
            value
            if isinstance(value, dict)
            else {"one_of": value if isinstance(value, list | tuple) else [value]}
        )
        test = table(whole, _Test)
        if test.one_of == [] or (test.min is not None and test.max is not None and test.min > test.max):
            raise ValueError("no value can meet this condition")
        return cls(value, test)

    def holds(self, value: object, vouched: Vouched, *, text: bool = False) -> bool:
        """Each item of a list must pass. None is a value that is absent. A query's values are all `text`."""
        if value is None or value == []:
            return self._test.optional
        items = value if isinstance(value, list) else [value]
        return all(isinstance(item, Scalar) and self._passes(item, vouched, text) for item in items)

    def _passes(self, value: Scalar, vouched: Vouched, text: bool) -> bool:
        test = self._test
        if test.one_of and not any(_same(value, _as_text(each) if text else each) for each in test.one_of):
            return False
        if test.min is not None or test.max is not None:
            number = float(value) if text and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", str(value)) else value
            if isinstance(number, str) or not _is_number(number):
                return False
            if not ((test.min is None or number >= test.min) and (test.max is None or number <= test.max)):
                return False
        if self._pattern and not (
            len(str(value)) <= _LONGEST_MATCHED and self._pattern.fullmatch(_as_text(value))
        ):
            return False
        return not self.sources or any(vouched(source, value) for source in self.sources)

    def may_hold(self, value: object, vouched: Vouched, *, text: bool = False) -> bool:
        """For a rule that restricts: true unless the value is plainly another, however a server coerces it."""
        test = self._test
        items = value if isinstance(value, list) else [value]
        for item in items:
            if item is None or not isinstance(item, Scalar) or self._passes(item, vouched, text):
                return True
            loosely = _as_text(item).strip().casefold()
            if any(loosely == _as_text(each).casefold() for each in test.one_of or ()):
                return True
            wants_number = (
                test.min is not None or test.max is not None or any(map(_is_number, test.one_of or ()))
            )
            if wants_number and not (
                re.fullmatch(r"-?[1-9][0-9]{0,17}|0", str(item)) if text else _is_number(item)
            ):
                return True
        return not items
