"""Makes one picture ready for a model, or reads its text."""

import csv
import functools
import itertools
import math
import os
import statistics
import subprocess
from typing import Any

from PIL import Image, ImageChops, ImageStat

from .reply import Unusable

# Tesseract wants print's resolution: screenshots are doubled, and photographs shrunk, towards a page at 400 dpi.
_MOST_PIXELS_READ = 16_000_000
_LEAST_CONFIDENCE = 40  # of 100, for a line; a photograph's grain is read as words below it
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


def read(image: Image.Image, language: str) -> list[dict[str, Any]]:
    """Each line of text, with its region in the picture's own pixels."""
    reader(language)
    scale = min(2, math.sqrt(_MOST_PIXELS_READ / math.prod(image.size)), _LONGEST_READ / max(image.size))
    size = math.ceil(image.width * scale), math.ceil(image.height * scale)
    image.convert("L").resize(size, Image.Resampling.LANCZOS).save("page.pgm")
    table = _tesseract("page.pgm", "-", "-l", language, "tsv").splitlines()
    rows = csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)
    lines = []
    for _, group in itertools.groupby(rows, lambda row: (row["block_num"], row["par_num"], row["line_num"])):
        line, *words = group
        text = " ".join(word["text"] for word in words).strip()
        if text and statistics.fmean(float(word["conf"]) for word in words) >= _LEAST_CONFIDENCE:
            region = [round(int(line[side]) / scale) for side in ("left", "top", "width", "height")]
            lines.append({"text": text, "region": region})
    return lines
