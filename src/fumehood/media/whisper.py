"""Finds the Whisper model that the owner chose. None is ever chosen, or fetched, for them."""

import os
import re
from pathlib import Path

from fumehood.errors import MediaError
from fumehood.text import one_line

VARIABLE = "FUMEHOOD_WHISPER_MODEL"
NO_SPEECH = "none"
# As CTranslate2 saves a model, and as Whisper's makers publish one. Neither holds code or a pickle.
_LAYOUTS = {
    "model.bin": ("config.json", "tokenizer.json"),
    "model.safetensors": (
        "config.json",
        "tokenizer.json",
        "generation_config.json",
        "preprocessor_config.json",
    ),
}
_FILES = sorted({*_LAYOUTS, *_LAYOUTS["model.safetensors"], "vocabulary.json", "vocabulary.txt"})


def _weights_in(folder: Path) -> str | None:
    whole = (
        name for name, rest in _LAYOUTS.items() if all((folder / each).is_file() for each in (name, *rest))
    )
    return next(whole, None)


def _from_hub(name: str, *, may_download: bool) -> Path:
    try:
        import huggingface_hub
    except ModuleNotFoundError:
        raise MediaError("speech needs an extra; install '.[media]' from fumehood's clone") from None
    cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str) and _weights_in(Path(cached).parent):
        return Path(cached).parent
    if not may_download:
        raise MediaError(
            f"the Whisper model {name} is not on this machine, and this run is local only; "
            "run once without --local-only, or name a folder"
        )
    try:
        return Path(str(huggingface_hub.snapshot_download(name, allow_patterns=_FILES)))
    except Exception as error:  # noqa: BLE001 - the hub's client lets its HTTP library's errors through
        cause = one_line(str(error).strip().partition("\n")[0])
        raise MediaError(
            f"the Whisper model {name} could not be fetched ({cause}); check the name, or name a folder"
        ) from None


def find(choice: str | None, *, may_download: bool) -> tuple[str, dict[str, str]]:
    """The name of its weights, and each of its files' real path. Blocks."""
    if not choice:
        raise MediaError(
            "it has sound, and no Whisper model was chosen. Use --whisper-model with a folder, or with a name "
            f"on Hugging Face to download, such as openai/whisper-small; or {NO_SPEECH} to leave the sound out"
        )
    folder = Path(choice).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", choice):
            raise MediaError(
                f"the Whisper model {one_line(choice)!r} is not a folder, or a name such as openai/whisper-small"
            )
        folder = _from_hub(choice, may_download=may_download)
    if not (weights := _weights_in(folder)):
        layouts = "; or ".join(", ".join((name, *rest)) for name, rest in _LAYOUTS.items())
        raise MediaError(f"{one_line(choice)} is not a whole Whisper model; it needs {layouts}")
    return weights, {name: os.path.realpath(folder / name) for name in _FILES if (folder / name).is_file()}
