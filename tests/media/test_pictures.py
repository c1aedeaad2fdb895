"""Pictures on the direct path, and the sandbox that decodes them. These need only Pillow."""

import asyncio
import hashlib
import io
import os
import struct
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.recordings import picture, saved
from support.shell import CANARY, events, record_text, sh

from fumehood import AsyncSandbox, MediaError, Policy, media
from fumehood.media import decoder, files
from fumehood.record.masker import Masker
from fumehood.record.store import Store


def only(found):
    [part] = found.attachments[0].parts
    return part, Image.open(io.BytesIO(part.data))


def test_the_record_keeps_the_original_what_is_sent_and_the_resizing(attached, tmp_path):
    path = saved(picture("Total 42", size=(3136, 1000)), tmp_path / "bill.png")
    found, run = attached(path, vision=True)
    part, image = only(found)
    assert image.size == part.size == (1568, 500)
    [original], [sent] = events(run, "media.original"), events(run, "media.part")
    assert original["source"] == "attachment bill.png" and original["decoder"].startswith("Pillow ")
    assert Path(original["path"]).read_bytes() == path.read_bytes()
    assert original["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (sent["resized_from"], sent["size"]) == ([3136, 1000], [1568, 500])
    assert Path(sent["path"]).read_bytes() == part.data
    assert not events(run, "media.text")
    assert [each.id for each in Store().runs()] == [run]


def test_without_content_the_record_has_hashes_alone(attached, tmp_path, state):
    path = saved(picture("Total 42"), tmp_path / "bill.png")
    found, run = attached(path, vision=True, policy=Policy(record={"content": False}))
    assert only(found)[0].resized_from is None
    assert [event["path"] for event in events(run, "media.")] == [None, None]
    assert not list(state.rglob("*.png"))


def test_decoding_prunes_no_run(attached, tmp_path):
    store = Store()
    with store.database.writing() as db:
        db.executemany(
            "INSERT INTO runs (id, started, ended, title, head, tenant) VALUES (?, 1, 2, '', '', 'default')",
            [(f"old{number}",) for number in range(250)],
        )
    attached(
        saved(picture("a"), tmp_path / "a.png"), vision=True, policy=Policy(record={"keep": {"runs": 999}})
    )
    assert len(store.runs()) == 251


def test_a_photograph_is_sent_upright_and_without_its_metadata(attached, tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, CANARY  # the orientation, and the artist
    path = saved(
        picture("Total").rotate(90, expand=True), tmp_path / "misnamed photo.txt", format="JPEG", exif=exif
    )
    part, image = only(attached(path, vision=True)[0])
    assert image.size == (900, 300)
    assert CANARY.encode() in path.read_bytes() and CANARY.encode() not in part.data


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("dark-ink.png", picture("Total", mode="RGBA", ground=(0, 0, 0, 0))),
        ("light-ink.webp", picture("Total", mode="RGBA", ink="white", ground=(255, 255, 255, 0))),
        ("print.jpg", picture("Total").convert("CMYK")),
        ("deep.png", picture("Total", mode="L").convert("I").point(lambda v: v * 200 + 9000).convert("I;16")),
    ],
)
def test_text_stays_visible_however_the_picture_was_saved(attached, tmp_path, name, image):
    darkest, lightest = (
        only(attached(saved(image, tmp_path / name), vision=True)[0])[1].convert("L").getextrema()
    )
    assert lightest - darkest > 150


def test_pages_and_animations_give_each_picture(attached, tmp_path):
    first, rest = picture("one"), {"save_all": True, "append_images": [picture("two")]}
    pages, film = (
        saved(first, tmp_path / "a.tiff", **rest),
        saved(first, tmp_path / "a.gif", duration=1500, **rest),
    )
    captions = [piece.text for piece in attached(pages, film, vision=True)[0].pieces()]
    assert captions == ["page 1", "page 2", "the frame at 0:00.0", "the frame at 0:01.5"]


def bomb(path):
    whole = saved(picture("a"), path).read_bytes()
    header = b"IHDR" + struct.pack(">II", 90_000, 90_000) + whole[24:29]
    path.write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.touch, "it is empty"),
        (Path.mkdir, "not a file"),
        (os.mkfifo, "not a file"),
        (lambda path: (path.touch(), os.truncate(path, 3 << 30)), "larger than 2GiB"),
        (lambda path: os.truncate(saved(picture("Total 42"), path), 900), "it is damaged"),
        (bomb, "pixels; attach a smaller copy"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(attached, tmp_path, state, make, cause):
    make(path := tmp_path / "bad.png")
    with pytest.raises(MediaError, match=f"cannot attach .*bad.png: .*{cause}"):
        attached(path, vision=True)
    assert len(Store().runs()) == 1 and not list(state.rglob("original*.png"))


def test_a_decoder_has_no_network_secret_or_file_of_the_run(net, tmp_path, monkeypatch, state):
    """As if a file had taken its decoder over."""
    monkeypatch.setenv("KEY", CANARY)
    (tmp_path / "diary").write_text(CANARY)
    mounts = [{"source": str(tmp_path / "diary"), "target": "/diary"}]
    sections = {"workspace": {"mounts": mounts}, "env": {"NOTE": CANARY}}
    policy = net.policy(sections, allow=[net.plain_a.place])
    attempt = f"curl -s {net.plain_a.url}/from-$WHO; cat /diary; env"

    async def run():
        async with AsyncSandbox(policy) as box, decoder.decoder_for(policy) as inner:
            return [
                (await each.exec(attempt, env={"WHO": who})).stdout
                for who, each in (("run", box), ("decoder", inner.box))
            ]

    in_run, in_decoder = asyncio.run(run())
    assert in_run.count(CANARY) == 2 and CANARY not in in_decoder
    assert [seen.target for seen in net.plain_a.seen] == ["/from-run"]


def test_the_host_loads_no_decoder(tmp_path):
    path = saved(picture("a", size=(2000, 300)), tmp_path / "a.png")
    (tmp_path / "attach.py").write_text(f"""
import asyncio, sys
from fumehood import AsyncSandbox, media
async def main():
    async with AsyncSandbox() as box:
        print((await media.attach([{str(path)!r}], box, media.Choices(vision=True))).attachments[0].parts[0].size)
asyncio.run(main())
print({{"PIL", "av", "numpy"}} & set(sys.modules))
""")
    assert sh(f"{sys.executable} {tmp_path}/attach.py") == "(1568, 235)\nset()\n"


def test_where_the_web_is_open_an_attachment_is_private(attached, tmp_path):
    path = saved(picture("a"), tmp_path / "a.png")
    for allow, private in ((["*"], ["the attachment a.png"]), (["a.test"], [])):
        _, run = attached(path, vision=True, policy=Policy(network={"allow": allow}))
        assert [event["source"] for event in events(run, "private")] == private


def test_an_original_that_holds_a_secret_is_not_kept(attached, tmp_path, monkeypatch, state):
    monkeypatch.setenv("KEY", CANARY)
    policy = Policy(secrets={"KEY": {"env": "KEY", "origins": ["https://a.test"]}})
    found, run = attached(saved(picture("a"), tmp_path / "a.jpg", comment=CANARY), vision=True, policy=policy)
    assert "holds a secret" in events(run, "media.original")[0]["reason"]
    kept = b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())
    assert CANARY.encode() not in kept + only(found)[0].data + record_text(run).encode()


@given(st.integers(-len(CANARY) - 2, 2))
def test_a_secret_is_found_across_chunks(tmp_path_factory, shift):
    folder, masker = tmp_path_factory.mktemp("chunks"), Masker()
    masker.add(CANARY)
    (folder / "in").write_bytes(bytes((1 << 20) + shift) + CANARY.encode() + b"end")
    assert files.copy_in(folder / "in", folder / "out", masker)[1]
    assert not files.copy_in(folder / "in", folder / "again", Masker())[1]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["é is marmalade4 729 now"], ["é is ***** now"]),
        (["key: marma", "lade4729, and on"], ["key: *****", "*****, and on"]),
        (["marmalade4729 or marmalade 4"], ["***** or marmalade 4"]),
    ],
)
def test_a_secret_that_was_read_in_pieces_is_masked(lines, expected):
    (masker := Masker()).add("marmalade4729")
    passages = [media.Passage(line, "reader") for line in lines]
    assert [each.text for each in media.reading.masked(passages, masker)] == expected


def test_a_screenshot_is_sent_as_taken_and_only_with_vision(net, state):
    net.a.routes["/"] = "<h1>Hello</h1>"

    async def run(vision):
        async with AsyncSandbox(net.policy(allow=[net.a.place])) as box:
            found = media.Media(box, media.Choices(vision=vision))
            await found.look(await box.browser.open(net.a.url))
            return found.pieces(), box.id

    assert asyncio.run(run(False))[0] == []
    [piece], run_id = asyncio.run(run(True))
    assert piece.source == f"screenshot of {net.a.url}/"
    assert Image.open(io.BytesIO(piece.part.data)).size == piece.part.size
    assert Path(events(run_id, "media.part")[0]["path"]).read_bytes() == piece.part.data
