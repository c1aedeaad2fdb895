"""What every section of a policy is built from."""

from typing import Annotated, Any

import msgspec

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 22)]
Tokens = Annotated[int, msgspec.Meta(ge=1)]
Text = Annotated[str, msgspec.Meta(min_length=1, pattern=r"^[^\x00]*\Z")]
STORED_NAME = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"  # it is also a file's
STORED_NAME_RULE = "use up to 64 letters, digits and . _ @ -, starting with a letter or a digit"


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Misfit(ValueError):
    """A value that does not fit with the rest of its section."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def decode(kind: Any, value: object) -> object:
    """Our own types read themselves."""
    return kind.parse(value)


def table[T](value: object, kind: type[T]) -> T:
    """For a type that is written either as a plain value or as a table."""
    try:
        return msgspec.convert(value, kind, dec_hook=decode)
    except msgspec.ValidationError as error:
        known = ", ".join(field.encode_name for field in msgspec.structs.fields(kind))  # type: ignore[arg-type]
        hint = f"; the keys are {known}" if "unknown field" in str(error) else ""
        raise ValueError(str(error).replace("Object contains ", "").replace("$.", "") + hint) from None


def plain(section: object) -> Any:
    """A section as a policy file would have it."""
    return msgspec.to_builtins(
        section, enc_hook=lambda each: getattr(each, "written", str(each)), str_keys=True
    )
