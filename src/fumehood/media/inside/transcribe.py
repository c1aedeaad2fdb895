"""The speech in `input`, a WAV file that decode.py wrote."""

import hashlib
import wave
from pathlib import Path
from typing import Any

from .reply import Unusable, answer


def _loadable(folder: Path) -> Path:
    if (folder / "model.bin").exists():
        return folder
    from . import weights

    weights.convert(folder, converted := Path("converted"))
    return converted


def transcribe(model: str, weights: str, threads: int) -> dict[str, Any]:
    import ctranslate2
    import faster_whisper
    import numpy

    try:
        whisper = faster_whisper.WhisperModel(
            str(_loadable(Path(model))), "cpu", compute_type="int8", cpu_threads=threads
        )
    except ModuleNotFoundError:
        raise
    except Exception as error:  # noqa: BLE001 - safetensors and tokenizers raise nothing narrower
        raise Unusable(f"the Whisper model cannot be loaded ({error!r}); choose another") from None
    with wave.open("input") as sound:
        samples = numpy.frombuffer(sound.readframes(sound.getnframes()), "<i2").astype("float32") / 32768
    # Whisper invents words for silence and music, so only what sounds like a voice is given to it.
    segments, _ = whisper.transcribe(samples, beam_size=1, vad_filter=True, condition_on_previous_text=False)
    with Path(model, weights).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "runtime": f"faster-whisper {faster_whisper.__version__}, CTranslate2 {ctranslate2.__version__}",
        "digest": digest,
        "segments": [
            {
                "text": each.text.strip(),
                "start": round(float(each.start), 2),
                "end": round(float(each.end), 2),
            }
            for each in segments
        ],
    }


if __name__ == "__main__":
    answer(transcribe)
