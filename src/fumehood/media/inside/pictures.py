"""Makes one picture ready for a model, or reads its text."""

import csv
import functools
import itertools
import math
import os
import statistics
import subprocess
from typing import Any, NamedTuple

from PIL import Image, ImageChops, ImageStat

from .reply import Unusable

# Tesseract wants print's resolution: screenshots are doubled, and photographs shrunk, towards a page at 400 dpi.
_MOST_PIXELS_READ = 16_000_000
_LEAST_CONFIDENCE = 40  # of 100, for a line; a photograph's grain is read as words below it
_SURE = 75  # for a word on its own
_COLUMNS, _SCATTERED = "3", "11"  # Tesseract's ways to divide a page
_MARGIN = 4  # pixels around a word's box that its ink still tints
_LONGEST_READ = 32_000  # Tesseract's own limit on a side
_LARGEST_PNG = 1 << 20  # beyond this it is a photograph, and JPEG suits it
_VISIBLE_CHANGE = 48  # of 255; compression noise stays below it


def flattened(image: Image.Image) -> Image.Image:
    """Opaque RGB with no metadata. Light ink on a clear ground gets a dark one, or it would vanish."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda level: level * (1 / 256))
    clear = image.convert("RGBA")
    ink = ImageStat.Stat(clear.convert("L"), clear.getchannel("A"))
    is_light = ink.count[0] and ink.mean[0] > 200
    flat = Image.new("RGB", image.size, "black" if is_light else "white")
    flat.paste(clear, mask=clear)
    return flat


def differs(one: Image.Image, other: Image.Image) -> bool:
    if one.size != other.size:
        return True
    change = ImageChops.difference(one.reduce(2), other.reduce(2))
    return any(high > _VISIBLE_CHANGE for _, high in ImageStat.Stat(change).extrema)


def save(image: Image.Image, name: str, longest: int) -> dict[str, Any]:
    image = image.copy()
    image.thumbnail((longest, longest), Image.Resampling.LANCZOS)
    image.save(name, kind := "png", compress_level=3)
    if os.path.getsize(name) > _LARGEST_PNG:
        image.save(name, kind := "jpeg", quality=88)
    return {"type": f"image/{kind}", "size": image.size}


def _tesseract(*arguments: str) -> str:
    alone = os.environ | {"OMP_THREAD_LIMIT": "1"}  # its threads spin, which makes it slower
    try:
        done = subprocess.run(
            ["tesseract", *arguments], env=alone, capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        raise Unusable(
            "Tesseract is not installed; install it (apt install tesseract-ocr), or use --vision"
        ) from None
    if done.returncode:
        raise Unusable(f"Tesseract failed: {done.stderr.strip()[-300:]}")
    return done.stdout


@functools.cache
def reader(language: str) -> str:
    """Its name and version. Tesseract itself would pass over a missing language among several."""
    known = _tesseract("--list-langs").splitlines()[1:]
    if missing := [each for each in language.split("+") if each not in known]:
        raise Unusable(
            f"Tesseract has no language {missing[0]!r}; install it (apt install tesseract-ocr-{missing[0]}), "
            f"or choose from {', '.join(known)}"
        )
    return f"{_tesseract('--version').splitlines()[0]} ({language})"


class _Word(NamedTuple):
    text: str
    confidence: float
    box: tuple[int, int, int, int]  # left, top, right, bottom


def _word(row: dict[str, str]) -> _Word:
    left, top, width, height = (int(row[side]) for side in ("left", "top", "width", "height"))
    return _Word(row["text"].strip(), float(row["conf"]), (left, top, left + width, top + height))


def _lines(page: Image.Image, language: str, layout: str) -> list[list[_Word]]:
    page.save("page.pgm")
    table = _tesseract("page.pgm", "-", "-l", language, "--psm", layout, "tsv").splitlines()
    rows = (
        row for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE) if row["text"].strip()
    )
    groups = itertools.groupby(rows, lambda row: (row["block_num"], row["par_num"], row["line_num"]))
    lines = [[_word(row) for row in group] for _, group in groups]
    return [line for line in lines if statistics.fmean(each.confidence for each in line) >= _LEAST_CONFIDENCE]


def _around(words: list[_Word]) -> tuple[int, int, int, int]:
    lefts, tops, rights, bottoms = zip(*(each.box for each in words), strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _closed(page: Image.Image, across: int, down: int, doublings: int) -> Image.Image:
    """Without the dark marks that are shorter than 2 ** doublings pixels in that direction."""
    for keep, way in ((ImageChops.lighter, 1), (ImageChops.darker, -1)):
        for step in (way << power for power in range(doublings)):
            page = keep(page, ImageChops.offset(page, across * step, down * step))
    return page


def _unruled(page: Image.Image) -> Image.Image:
    """Without lines that are over 128 pixels long and under 16 thick."""
    unruled = page
    for across, down in ((1, 0), (0, 1)):
        long = _closed(page, across, down, 7)
        unruled = ImageChops.add(unruled, ImageChops.subtract(_closed(long, down, across, 4), long))
    return unruled


def _missed(page: Image.Image, lines: list[list[_Word]], language: str) -> list[list[_Word]]:
    """Tesseract takes ruled tables and parts of forms for pictures. So what it left is read as scattered words."""
    rest = page.copy()
    for left, top, right, bottom in (word.box for line in lines for word in line):
        box = left - _MARGIN, top - _MARGIN, right + _MARGIN, bottom + _MARGIN
        rest.paste(ImageStat.Stat(page.crop(box)).median[0], box)
    ((darkest, lightest),) = ImageStat.Stat(rest).extrema
    if lightest - darkest <= _VISIBLE_CHANGE:
        return []
    scattered = [word for line in _lines(_unruled(rest), language, _SCATTERED) for word in line]
    rows: list[list[_Word]] = []
    for word in sorted(scattered, key=lambda word: word.box[1]):
        if word.confidence >= _SURE and any(map(str.isalnum, word.text)):
            if not rows or (word.box[1] + word.box[3]) / 2 > rows[-1][0].box[3]:
                rows.append([])
            rows[-1].append(word)
    return [sorted(row, key=lambda word: word.box) for row in rows]


def read(image: Image.Image, language: str) -> list[dict[str, Any]]:
    """Each line of text, with its region in the picture's own pixels."""
    reader(language)
    scale = min(2, math.sqrt(_MOST_PIXELS_READ / math.prod(image.size)), _LONGEST_READ / max(image.size))
    size = math.ceil(image.width * scale), math.ceil(image.height * scale)
    page = image.convert("L").resize(size, Image.Resampling.LANCZOS)
    lines = _lines(page, language, _COLUMNS)
    for row in _missed(page, lines, language):
        below = (number for number, line in enumerate(lines) if line[0].box[1] > row[0].box[3])
        lines.insert(next(below, len(lines)), row)
    found = []
    for line in lines:
        left, top, right, bottom = _around(line)
        region = [round(each / scale) for each in (left, top, right - left, bottom - top)]
        found.append({"text": " ".join(word.text for word in line), "region": region})
    return found
