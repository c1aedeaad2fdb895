"""Pictures, speech and films made on the spot. Speech and films need what scripts/needs/media.sh installs."""

import subprocess
from fractions import Fraction

from PIL import Image, ImageDraw, ImageFont


def picture(text, size=(900, 300), at=(40, 100), ink="black", ground="white", mode="RGB", points=36):
    image = Image.new(mode, size, ground)
    ImageDraw.Draw(image).text(at, text, ink, ImageFont.load_default(points), spacing=points)
    return image


def saved(image, path, **options):
    image.save(path, **options)
    return path


def speech(text, path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "135", "-w", path, text], check=True)
    return path


def recording(path, slides=(), sound=None, codecs=("libx264", "aac"), seconds=2, rotation=0, **options):
    """Each slide lasts `seconds`. `sound` is another file."""
    import av

    with av.open(str(path), "w", **options) as out:
        film = slides and out.add_stream(codecs[0], rate=Fraction(4) / seconds)
        track = sound and out.add_stream(codecs[1], rate=48000)
        if film:
            film.codec_context.width, film.codec_context.height = slides[0].size
            film.codec_context.pix_fmt = film.codec_context.codec.video_formats[0].name
            if rotation:
                film.set_display_rotation(rotation)
            for slide in slides:
                for _ in range(4):
                    out.mux(film.encode(av.VideoFrame.from_image(slide)))
            out.mux(film.encode())
        if track:
            with av.open(str(sound)) as source:
                for frame in source.decode(audio=0):
                    out.mux(track.encode(frame))
            out.mux(track.encode())
    return path
