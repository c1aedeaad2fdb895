"""How the command line speaks. Its own messages go to standard error, and nothing in them can drive a terminal."""

import contextlib
import time
from collections.abc import Iterable, Sequence

import click

from fumehood.text import harmless, one_line


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have hung up
        click.echo(f"{click.style('fumehood:', fg='cyan')} {harmless(message)}", err=True)


def show(text: str = "") -> None:
    click.echo(harmless(text))


def show_json(value: object) -> None:
    import json

    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=2))


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(heading), *([one_line(str(cell), 100) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        click.echo(click.style(line, bold=True) if number == 0 else line)
