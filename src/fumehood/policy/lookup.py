"""[search] and [language_servers]."""

import re
from typing import Annotated, Any

import msgspec

from fumehood.policy.base import Misfit, Section, Text


class Search(Section, frozen=True):
    model: Text | None = None  # OWNER/NAME at the model hub, or a folder that starts with /, . or ~


class LanguageServer(Section, frozen=True):
    command: Annotated[tuple[Text, ...], msgspec.Meta(min_length=1)]
    extensions: tuple[Text, ...] = ()  # for python and typescript, the usual ones
    project_files: tuple[Text, ...] = ()  # a change to one starts the server anew
    options: dict[str, Any] = {}  # the protocol's initializationOptions
    settings: dict[str, Any] = {}  # what the server gets when it asks for its configuration

    def __post_init__(self) -> None:
        for extension in self.extensions:
            if not re.fullmatch(r"\.[^./*\s]+", extension):
                raise Misfit("extensions", f'"{extension}" is not an extension; write one such as ".go"')


def check_servers(servers: dict[str, LanguageServer]) -> None:
    for name, server in servers.items():
        if not server.extensions and name not in ("python", "typescript"):
            raise Misfit(
                f"language_servers.{name}", 'it serves no file; add a list such as extensions = [".go"]'
            )
