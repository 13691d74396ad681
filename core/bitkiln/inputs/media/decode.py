"""Decoding pictures and recordings."""

import io
from collections.abc import Sequence
from typing import Any

from bitkiln.compat import extras
from bitkiln.inputs.media.files import MediaFile, spread
from bitkiln.records.errors import BitkilnError

CLIP_SECONDS = 30
_SHORTEST_SECONDS = 0.2
_MOST_PIXELS = 80_000_000
_LONGEST_SIDE = 2048
_MOST_SAMPLES = 50_000_000
"""In one clip, over all its channels."""


def picture(file: MediaFile) -> Any:
    """Decode to RGB, rotated as its EXIF data says."""
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(file.data))
        if image.width * image.height <= _MOST_PIXELS:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):
                upright = upright.point(lambda value: value / 256)
            found = upright.convert("RGB")
            found.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            return found
    except Image.DecompressionBombError:
        pass
    except (OSError, ValueError, SyntaxError):
        raise BitkilnError(
            f"{file.name} cannot be read as a picture. Save it as JPEG or PNG, or remove it."
        ) from None
    raise BitkilnError(f"{file.name} has over {_MOST_PIXELS:,} pixels. Shrink it, or remove it.")


def clips(files: Sequence[MediaFile], rate: int, count: int) -> list[Any]:
    """Up to `count` mono clips at `rate`: the start of each file, and more of them if needed."""
    extras.require("audio", "Reading recordings")
    found: list[Any] = []
    for part in range(count):
        more = (_clip(file, part, rate) for file in spread(files, count))
        heard = [clip for clip in more if len(clip) >= _SHORTEST_SECONDS * rate]
        found += heard
        if not heard or len(found) >= count:
            break
    if not found:
        raise BitkilnError(f"{files[0].name} is empty or too short. Give recordings with speech.")
    return found[:count]


def _clip(file: MediaFile, part: int, rate: int) -> Any:
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(io.BytesIO(file.data)) as sound:
            frames = min(CLIP_SECONDS * sound.samplerate, _MOST_SAMPLES // sound.channels)
            if part * frames >= sound.frames:
                return ()
            sound.seek(part * frames)
            samples = sound.read(frames, dtype="float32", always_2d=True).mean(1)
            return soxr.resample(samples, sound.samplerate, rate)[: CLIP_SECONDS * rate]
    except soundfile.SoundFileError:
        raise BitkilnError(
            f"{file.name} cannot be read as audio. Save it as WAV, FLAC or MP3, or remove it."
        ) from None
