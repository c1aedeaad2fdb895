"""Real Tesseract, FFmpeg's libraries and Whisper, on pictures, speech and films that the tests make."""

import hashlib
import io
import itertools
import wave
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from support.recordings import picture, recording, saved, speech
from support.shell import events, record_text, write

from fumehood import MediaError, Policy
from fumehood.media import whisper as models

pytestmark = pytest.mark.big
SLIDES = [picture("Open the orders"), picture("Open the orders"), picture("Press the green button")]


def silence(path, seconds):
    with wave.open(str(path), "wb") as out:
        out.setparams((1, 2, 8000, 0, "NONE", ""))
        out.writeframes(bytes(16000 * seconds))
    return path


def test_a_pictures_text_keeps_its_source_original_processor_and_region(attached, tmp_path):
    path = saved(picture("Invoice 7731\nTotal 42 dollars", at=(200, 80)), tmp_path / "bill.png")
    found, run = attached(path, saved(picture(""), tmp_path / "blank.png"))
    assert [(piece.source, piece.text, piece.part) for piece in found.pieces()] == [
        ("attachment bill.png", "Invoice 7731\nTotal 42 dollars", None),
        ("attachment blank.png", "(no text or speech was found in it)", None),
    ]
    text = events(run, "media.text")[0]
    first = text["passages"][0]
    assert text["source"] == "attachment bill.png" and first["processor"].startswith("tesseract 5.")
    left, top, width, height = first["region"]
    assert 200 <= left < 210 and 80 <= top < 100 and 150 < width < 250 and 20 < height < 40
    assert Path(events(run, "media.original")[0]["path"]).read_bytes() == path.read_bytes()
    assert not events(run, "media.part")


def test_a_ruled_table_is_read_row_by_row(attached, tmp_path):
    rows = [("Name", "City", "Amount"), ("Ada", "Lima", "1200"), ("Grace", "Quito", "3400")]
    draw = ImageDraw.Draw(page := picture("", (1000, 200)))
    for row, column in itertools.product(range(3), repeat=2):
        left, top = 8 + 300 * column, 70 + 35 * row
        draw.rectangle((left, top, left + 300, top + 35), outline="black", width=3)
        draw.text((left + 9, top + 8), rows[row][column], "black", font_size=16)
    found, _ = attached(saved(page, tmp_path / "table.png"))
    assert "Ada Lima 1200\nGrace Quito 3400" in found.pieces()[0].text


def test_a_film_gives_its_words_and_its_speech_with_their_times(attached, tmp_path, whisper):
    path = recording(
        tmp_path / "how.mp4",
        SLIDES,
        speech("Please open the shop and find the red book.", tmp_path / "s.wav"),
    )
    found, run = attached(path, whisper_model=whisper, local_only=True)
    [film] = found.attachments
    shown = [(each.start, each.text) for each in film.passages if each.region]
    assert [text for _, text in shown] == ["Open the orders", "Press the green button"]
    assert shown[0][0] == 0 and 4 <= shown[1][0] < 5.1
    [said] = [each for each in events(run, "media.text")[0]["passages"] if "end" in each]
    assert "open the shop" in said["text"].lower() and said["start"] < 1 < 2 < said["end"] < 7
    weights = Path(models.find(whisper, may_download=False)[1]["model.safetensors"]).read_bytes()
    assert "faster-whisper 1." in said["processor"] and whisper in said["processor"]
    assert hashlib.sha256(weights).hexdigest() in said["processor"]
    assert "shown] Press the green button" in found.pieces()[0].text


def test_a_model_can_be_a_folder(attached, tmp_path, converted, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_WHISPER_MODEL", str(converted))
    words = speech("Good morning, my friend.", tmp_path / "s.wav")
    path = recording(tmp_path / "note.ogg", sound=words, codecs=("", "libopus"))
    assert "good morning" in attached(path)[0].pieces()[0].text.lower()
    broken = write(tmp_path / "broken", dict.fromkeys(("model.bin", "config.json", "tokenizer.json"), "{}"))
    with pytest.raises(MediaError, match="the Whisper model cannot be loaded"):
        attached(path, whisper_model=str(broken))


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({}, "no Whisper model was chosen"),
        (
            {"whisper_model": "openai/whisper-base", "local_only": True},
            "not on this machine, and this run is local",
        ),
        ({"whisper_model": "./missing"}, "is not a folder"),
        ({"whisper_model": "/usr"}, "not a whole Whisper model"),
    ],
)
def test_no_model_is_fetched_unasked(attached, tmp_path, whisper, choices, cause):
    with pytest.raises(MediaError, match=cause):
        attached(speech("Hello there.", tmp_path / "s.wav"), **choices)


def test_a_silent_or_a_muted_film_needs_no_model(attached, tmp_path):
    silent = recording(tmp_path / "a.mp4", SLIDES[:1], silence(tmp_path / "quiet.wav", 2))
    spoken = recording(tmp_path / "b.mp4", SLIDES[:1], speech("Hello.", tmp_path / "s.wav"))
    for found, _ in (attached(silent), attached(spoken, whisper_model="none")):
        assert found.attachments[0].text == "[0:00.0 shown] Open the orders"


def test_films_as_phones_and_browsers_save_them(attached, tmp_path):
    sideways = [slide.rotate(-90, expand=True) for slide in SLIDES]
    phone = recording(tmp_path / "a.mov", sideways, rotation=90)
    browser = recording(tmp_path / "a.webm", SLIDES, codecs=("libvpx", ""), options={"live": "1"})
    old = recording(tmp_path / "a.avi", SLIDES, codecs=("mpeg4", ""))
    old.write_bytes(old.read_bytes().replace(b"Lavf", b"caf\xe9"))  # a tag that is not UTF-8
    for film in attached(phone, browser, old)[0].attachments:
        assert [each.text for each in film.passages] == ["Open the orders", "Press the green button"]


def test_sent_directly_a_film_is_frames_and_sound_and_no_transcript(attached, tmp_path):
    path = recording(tmp_path / "how.mp4", SLIDES, speech("Hello there.", tmp_path / "s.wav"))
    found, run = attached(path, vision=True, direct_audio=True)
    *frames, sound = found.attachments[0].parts
    assert [Image.open(io.BytesIO(each.data)).size for each in frames] == [(900, 300)] * 2
    with wave.open(io.BytesIO(sound.data)) as heard:
        assert heard.getframerate() == 16000 and heard.getnframes() > 8000
    recorded = events(run, "media.part")
    assert recorded[1]["at"] >= 4 and recorded[2]["converted"].startswith("from aac, 48000 Hz")
    assert Path(recorded[2]["path"]).read_bytes() == sound.data
    assert not events(run, "media.text")


@pytest.mark.parametrize(
    "content", ["Just some notes.\n" * 200, "ffconcat version 1.0\nfile input\n", "%PDF-1.4\n"]
)
def test_what_is_no_media_is_refused(attached, tmp_path, content):
    (tmp_path / "a.mp4").write_text(content)
    with pytest.raises(MediaError, match="of a kind that cannot be read"):
        attached(tmp_path / "a.mp4")


def test_too_long_a_film_and_a_missing_language_are_refused(attached, tmp_path):
    with pytest.raises(MediaError, match="longer than 120 minutes"):
        attached(recording(tmp_path / "a.mkv", SLIDES, seconds=2600))
    with pytest.raises(MediaError, match="no language 'xyz'"):
        attached(saved(picture("a"), tmp_path / "a.png"), ocr_language="eng+xyz")


def test_a_legible_secret_reaches_no_model(attached, tmp_path, monkeypatch, state):
    monkeypatch.setenv("KEY", "marmalade-harbour")
    policy = Policy(secrets={"KEY": {"env": "KEY", "origins": ["https://a.test"]}})
    path = saved(picture("Password marmalade-harbour"), tmp_path / "a.png")
    found, run = attached(path, policy=policy)
    assert found.pieces()[0].text == "Password *****" and "marmalade" not in record_text(run)
    with pytest.raises(MediaError, match="shows one of this run's secrets"):
        attached(path, policy=policy, vision=True)
    assert not list(state.rglob("*.png"))
    assert attached(saved(picture("Password hidden"), path), policy=policy, vision=True)[0].pieces()[0].part


@pytest.mark.parametrize("codec", ["libx264", "prores"], ids=["one key frame", "all key frames"])
def test_a_long_film_is_sampled_throughout(attached, tmp_path, codec):
    path = recording(tmp_path / "a.mkv", SLIDES, codecs=(codec, ""), seconds=600)
    [film] = attached(path)[0].attachments
    assert [(each.start, each.text) for each in film.passages] == [
        (0, "Open the orders"),
        (1200, "Press the green button"),
    ]
