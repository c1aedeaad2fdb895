"""JSON Schemas from callers, who may be hijacked models: none can fetch anything, or stall the process."""

import json
from collections.abc import Iterator
from typing import Any

import jsonschema
from pydantic_core import SchemaError, SchemaValidator, core_schema

from fumehood.errors import UsageError
from fumehood.text import one_line

Schema = dict[str, Any]
_LARGEST, _DEEPEST, _MOST_PARTS = 64 << 10, 32, 20_000
_MOST_WRITTEN, _MOST_PATTERNS = 2000, 100  # of the parts that can be schemas; checking each is slow
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "dependentSchemas")


def _matches(pattern: str) -> SchemaValidator:
    """Rust's engine takes linear time, where Python's can be made to run for years."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern))


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and not _matches(pattern).isinstance_python(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": _pattern})  # type: ignore[no-untyped-call]


class _Inliner:
    def __init__(self, top: Schema) -> None:
        self._top = top
        self._room = _MOST_PARTS
        self._patterns: set[str] = set()

    def walk(self, part: Any, depth: int = 0) -> Any:
        self._room -= 1
        if depth > _DEEPEST or self._room < 0:
            raise ValueError(f"it is recursive, too large, or nested over {_DEEPEST} deep")
        if isinstance(part, list):
            return [self.walk(item, depth + 1) for item in part]
        if not isinstance(part, dict):
            return part
        whole = dict(self.walk(self._target(part["$ref"]), depth + 1)) if "$ref" in part else {}
        for key, item in part.items():
            if key in ("patternProperties", "$dynamicRef"):
                raise ValueError(f"{key} is not supported")
            if key == "pattern" and item not in self._patterns:
                self._patterns.add(item)
                if len(self._patterns) > _MOST_PATTERNS:
                    raise ValueError(f"it has over {_MOST_PATTERNS} patterns")
                _matches(item)
            if key in _BY_NAME:
                whole[key] = {name: self.walk(each, depth + 1) for name, each in item.items()}
            elif key != "definitions" and not key.startswith("$"):
                whole[key] = item if key in _DATA else self.walk(item, depth + 1)
        return whole

    def _target(self, ref: str) -> Any:
        start, *path = ref.split("/")
        found = self._top if start == "#" else None
        for name in path:
            found = found.get(name) if isinstance(found, dict) else None
        if not isinstance(found, dict):
            raise ValueError(f"its $ref {ref!r} names no part of it")
        return found


def checked(schema: object) -> Schema:
    """The same schema, with its references written out."""
    try:
        if not isinstance(schema, dict) or len(text := json.dumps(schema)) > _LARGEST:
            raise ValueError("it is not a JSON object of at most 64 KiB")
        if text.count("{") + text.count("true") + text.count("false") > _MOST_WRITTEN:
            raise ValueError(f"it has over {_MOST_WRITTEN:,} parts")
        jsonschema.Draft202012Validator.check_schema(schema)
        return dict(_Inliner(schema).walk(schema))
    except (
        jsonschema.SchemaError,
        SchemaError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        cause = one_line(str(getattr(error, "message", error)))
        example = '{"type": "object", "properties": {"price": {"type": "number"}}}'
        raise UsageError(
            f"the schema cannot be used: {cause}; give a JSON Schema such as {example}"
        ) from None


def misfit(schema: Schema, value: object) -> str | None:
    error = jsonschema.exceptions.best_match(_Validator(schema).iter_errors(value))
    return error and one_line(f"at {error.json_path}: {error.message}", 300)
