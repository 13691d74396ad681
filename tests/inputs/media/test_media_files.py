import io
import shutil
import tarfile

import numpy as np
import pytest
import soundfile
from PIL import Image

from bitkiln import BitkilnError
from bitkiln.inputs.media import decode, defaults
from bitkiln.inputs.media.files import MediaFile, open_media
from bitkiln.inputs.text.corpus import open_corpus
from bitkiln.records.access import Access
from support import kinds


def opened(path, **options):
    return open_corpus(str(path), Access(), **options)


def audio(samples, rate, format="WAV"):
    soundfile.write(stream := io.BytesIO(), samples, rate, format=format)
    return MediaFile("a", "audio", stream.getvalue())


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", None])
def test_an_archive_or_an_untidy_folder_reads_like_a_clean_one(packing, tmp_path):
    clean = kinds.pictures(tmp_path / "clean")
    inner = shutil.copytree(clean, tmp_path / "untidy/My Photos")
    (inner / "1.png").rename(inner / "1.PNG")
    for name in ("._0.png", ".DS_Store", "Thumbs.db", "labels.csv", "../__MACOSX/2.png"):
        (inner / name).parent.mkdir(exist_ok=True)
        (inner / name).write_text("not a picture")
    given = shutil.make_archive(tmp_path / "a", packing, inner.parent) if packing else inner.parent
    assert opened(given).digest == opened(clean).digest
    assert opened(clean).digest != opened(kinds.pictures(tmp_path / "fewer", 3)).digest


def test_a_dataset_with_a_picture_in_it_is_still_text(tmp_path):
    folder = kinds.pictures(tmp_path / "dataset", 1)
    (folder / "train.jsonl").write_text('{"text": "Hello there."}')
    assert opened(folder).documents == ["Hello there."]


def test_bad_files_are_named(tmp_path, monkeypatch):
    folder = kinds.pictures(tmp_path / "pictures")
    archive = tmp_path / "cut.zip"
    with open(shutil.make_archive(tmp_path / "whole", "zip", folder), "rb") as whole:  # noqa: PTH123
        archive.write_bytes(whole.read(500))
    with pytest.raises(BitkilnError, match=r"cut\.zip cannot be unpacked"):
        opened(archive)
    with pytest.raises(BitkilnError, match=r"b\.heic cannot be read as a picture"):
        decode.picture(MediaFile("b.heic", "pictures", b"junk"))
    with pytest.raises(BitkilnError, match=r"b\.m4a cannot be read as audio"):
        decode.clips([MediaFile("b.m4a", "audio", b"junk")], 16000, 1)
    with pytest.raises(BitkilnError, match="too short"):
        decode.clips([audio(np.zeros(10), 16000)], 16000, 1)
    with pytest.raises(BitkilnError, match="no local path"):
        open_corpus(str(folder), Access(hosted=True))
    monkeypatch.setenv("BITKILN_MAX_MEDIA_MB", "0.001")
    with pytest.raises(BitkilnError, match="BITKILN_MAX_MEDIA_MB"):
        opened(folder)


@pytest.mark.parametrize(("rate", "format"), [(44100, "WAV"), (48000, "FLAC")])
def test_stereo_at_another_rate_gives_the_same_sound(rate, format):
    sound = kinds.sound(0, rate)
    (clip,) = decode.clips([audio(np.stack([1.5 * sound, sound / 2], 1), rate, format)], 16000, 4)
    assert np.abs(clip - kinds.sound(0))[100:-100].max() < 1e-2


def test_a_long_recording_gives_several_clips():
    clips = decode.clips([audio(np.zeros(70 * 800), 800), audio(np.zeros(800), 800)], 800, 9)
    assert [len(clip) / 800 for clip in clips] == [30, 1, 30, 10]


def test_pictures_are_upright_and_in_eight_bits():
    (exif := Image.Exif())[0x112] = 6
    Image.fromarray(np.full((2, 4), 0x8000, "u2")).save(stream := io.BytesIO(), "PNG", exif=exif)
    found = decode.picture(MediaFile("a.png", "pictures", stream.getvalue()))
    assert (found.size, found.getpixel((0, 0))) == ((2, 4), (128, 128, 128))


def test_no_default_picture_is_both_calibrated_and_measured_on():
    parts = [{f.data for f in defaults.default_pictures(p)} for p in ("calibration", "measure")]
    assert len(parts[0] | parts[1]) == 16


def test_an_unsorted_tar_is_read_without_seeking_back_for_each_file(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        for name in ("c.png", "a.txt", "b.png", "a.png"):
            archive.addfile(tarfile.TarInfo(name))
    offsets, extract = [], tarfile.TarFile.extractfile

    def recording(archive, member):
        offsets.append(member.offset)
        return extract(archive, member)

    monkeypatch.setattr(tarfile.TarFile, "extractfile", recording)
    assert [file.name for file in open_media(tmp_path / "a.tar.gz")] == ["a.png", "b.png", "c.png"]
    assert len(offsets) == 4 and offsets == sorted(offsets)
