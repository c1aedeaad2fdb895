"""`fumehood policy suggest` and `policy from-openapi`: lines for a policy, for the owner to read."""

import os
from pathlib import Path
from typing import Any

import click

from fumehood.cli.app import NO
from fumehood.cli.output import say, show
from fumehood.errors import PolicyError, UsageError
from fumehood.policy.actions import Remedy, toml
from fumehood.policy.model import FILE_NAME, Policy
from fumehood.record.refusals import refusals_of
from fumehood.record.store import Run, Store
from fumehood.record.trust import is_trusted, trust
from fumehood.text import one_line

_LARGEST_DESCRIPTION = 128 << 20


def _additions(remedies: list[Remedy]) -> dict[str, dict[str, list[Any]]]:
    sections: dict[str, dict[str, list[Any]]] = {}
    written = [each.value for each in remedies if each.key == "network.write"]
    for remedy in remedies:
        section, _, key = remedy.key.rpartition(".")
        if remedy.key != "network.allow" or remedy.value not in written:
            values = sections.setdefault(section, {}).setdefault(key, [])
            values += [] if remedy.value in values else [remedy.value]
    return sections


def _policy_file(store: Store, run: Run) -> Path:
    source = next(store.events(run, "run.start"), {}).get("policy_source", "")
    if os.path.isabs(source):
        return Path(source)
    if run.project is None:
        raise UsageError("that run had no project and no policy file; name one with --policy FILE")
    return Path(run.project, FILE_NAME)


def _save(store: Store, path: Path, sections: dict[str, dict[str, list[Any]]]) -> None:
    import tomlkit

    before = Policy.load(path) if path.exists() else None
    document: Any = tomlkit.parse(before.text if before else "")
    for section, lists in sections.items():
        table = document
        for part in section.split("."):
            table = table.setdefault(part, tomlkit.table())
        for key, values in lists.items():
            listed = table.setdefault(key, tomlkit.array())
            listed.extend(tomlkit.value(toml(value)) for value in values if value not in listed)
    after = Policy.parse(tomlkit.dumps(document), source=str(path), base=path.parent)
    was_accepted = before is None or is_trusted(store, before)
    path.write_text(after.text, encoding="utf-8")
    if was_accepted:
        trust(store, after)
    say(f"saved to {path}" + "; it is not trusted, as it was not before" * (not was_accepted))


@click.command("suggest")
@click.argument("run", default="last")
@click.option("--write", is_flag=True, help="Add the lines to the run's policy file.")
@click.option("--policy", metavar="FILE", help="With --write: this file instead.")
def suggest(run: str, write: bool, policy: str | None) -> int:
    """Print the narrowest lines that would have allowed what a run was refused.

    Read them first: a hijacked agent's attempts are refusals too.
    """
    store = Store()
    found = store.find(run)
    refusals = refusals_of(store, found)
    for refusal in refusals:
        if refusal.remedy is None:
            say(f"no line is suggested for {one_line(refusal.action, 120)}: {one_line(refusal.reason, 400)}")
    sections = _additions([part for each in refusals if each.remedy for part in each.remedy.parts()])
    if not sections:
        say(f"there is nothing to suggest for run {found.id}")
        return NO if refusals else 0
    blocks = (
        "\n".join([f"[{name}]", *(f"{key} = {toml(values)}" for key, values in lists.items())])
        for name, lists in sections.items()
    )
    show("\n\n".join(blocks))
    if write:
        _save(store, Path(policy).absolute() if policy else _policy_file(store, found), sections)
    return 0


@click.command("from-openapi")
@click.argument("file")
@click.option("--name", default="api", help="The service's name.")
@click.option("--url", help="Its address, if the file has none or the wrong one.")
@click.option(
    "--read",
    "reads",
    metavar="PATTERN",
    multiple=True,
    help="Mark reads in bulk: 'POST /v1/reports/**', an operationId such as 'list*', or tag:NAME.",
)
def from_openapi(file: str, name: str, url: str | None, reads: tuple[str, ...]) -> None:
    """Draft a service from an OpenAPI file. Every operation that is not a plain GET is set to ask."""
    from fumehood.policy.openapi import draft

    try:
        with open(file, encoding="utf-8-sig") as description:
            text = description.read(_LARGEST_DESCRIPTION + 1)
    except UnicodeDecodeError:
        raise PolicyError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _LARGEST_DESCRIPTION:
        raise PolicyError(f"{file} is over the limit of 128MiB")
    show(draft(text, file, name, url, reads))
