import io

import av
import numpy as np
import pytest
import soundfile

from schemas.errors import BadRecord
from tests.inputs import clip, tone
from transforms.audio.clips import read_clip
from transforms.io.sources import Source

RATE = 16_000
CODECS = {"mp3": "libmp3lame", "adts": "aac", "ipod": "aac", "flac": "flac", "wav": "pcm_s16le"}
CODECS |= {"ogg": "libopus", "aiff": "pcm_s16be", "au": "pcm_s16be"}
FORMATS = [*CODECS, "vorbis"]
ID3 = b"ID3\3\0\0\0\0\2\0" + b"\xff\xfb\x90\x64" * 64
ID3V1 = b"TAG" + b"a title".ljust(125, b"\0")


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(format, hertz=500, seconds=2, rate=RATE, channels=1, file=io.BytesIO, title=None):
    sound = np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate))
    sound, out = np.tile(sound, (channels, 1)), file()
    # FFmpeg 9 writes another delay into an MP3's header, which adds 529 samples for any reader.
    if format == "vorbis" or (format == "mp3" and out.seekable()):
        soundfile.write(out, sound.T, rate, format={"vorbis": "OGG", "mp3": "MP3"}[format])
        return out.getvalue()
    layout = ("mono", "stereo")[channels - 1]
    with av.open(out, "w", format) as container:
        stream = container.add_stream(CODECS[format], rate, layout=layout)
        if title:
            container.metadata["title"] = stream.metadata["title"] = title
        frame = av.AudioFrame.from_ndarray(sound, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return out.getvalue()


def read(data, every_window=True, length=RATE):
    return read_clip(Source("x.mp3", "x.mp3", len(data), data=data), RATE, length, every_window)


def pitches(clip):
    whole = clip.windows[: clip.num_samples // RATE]
    return pytest.approx(np.abs(np.fft.rfft(whole)).argmax(axis=1).tolist(), abs=2)


def about(seconds, format):
    """A bare AAC stream does not say what its encoder added."""
    return pytest.approx(seconds, abs=0.25 if format == "adts" else 0.002)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("before", "after"), [(b"", b""), (ID3, ID3V1)], ids=["bare", "tagged"])
def test_joined_files_are_read_whole(format, before, after):
    first = before + encoded(format) + after
    assert read(first).seconds == about(2, format)
    joined = first + before + encoded(format, 900, 3, 48_000, 2) + after
    clip = read(joined)
    assert (clip.num_samples / RATE, clip.rate) == (about(5, format), 48_000)
    assert pitches(clip) == [500, 500, 900, 900, 900]
    start = read(joined, every_window=False)
    assert start.seconds == pytest.approx(clip.seconds, abs=0.03)
    np.testing.assert_allclose(start.windows, clip.windows[:1], atol=1e-6)


@pytest.mark.parametrize("format", sorted({*CODECS} - {"ipod"}))
def test_streamed_files_are_read_whole(format):
    clip = read(encoded(format, seconds=3, file=Pipe))
    assert 3 <= round(clip.seconds, 3) < 3.15 and pitches(clip) == [500] * 3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("every_window", [True, False])
def test_a_cut_file_is_bad(format, every_window):
    data = encoded(format, seconds=9)
    with pytest.raises(BadRecord):
        read(data[: len(data) * 4 // 5 + 1], every_window)


@pytest.mark.parametrize("format", ["mp3", "adts", "ipod", "flac", "ogg", "vorbis"])
def test_a_file_with_a_hole_is_bad(format):
    data = encoded(format, seconds=9)
    middle = len(data) * 3 // 4
    with pytest.raises(BadRecord):
        read(data[:middle] + bytes(1500) + data[middle + 1500 :])


@pytest.mark.parametrize("format", ["ipod", "matroska"])
def test_tags_that_are_not_utf8_do_no_harm(format, monkeypatch):
    monkeypatch.setitem(CODECS, "matroska", "flac")
    data = encoded(format, title="cafe au lait")
    assert b"cafe au lait" in data
    clip = read(data.replace(b"cafe au lait", "café au lait".encode("latin-1")))
    assert clip.seconds == about(2, format) and pitches(clip) == [500, 500]


def test_a_wav_that_goes_on_after_its_stated_end_is_bad():
    data = encoded("wav")
    with pytest.raises(BadRecord, match="more follow"):
        read(data + data[-9000:])
    assert read(data + bytes(9000)).seconds == 2


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, text):
    (tmp_path / "other.wav").write_bytes(encoded("wav"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadRecord, match="unreadable"):
        read(text.encode())


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("vbr-without-length.mp3", 2),
        ("two-joined.mp3", 6),
        ("long-stereo.mp3", 14),
        ("header-never-finished.wav", 2),
    ],
)
def test_the_known_cases(real_data, name, seconds):
    clip = read((real_data.parent / "cases/audio" / name).read_bytes(), length=RATE // 20)
    assert clip.seconds == pytest.approx(seconds, abs=0.04)
    loudness = clip.windows[1 : 20 * seconds - 1].std(axis=1)
    assert loudness.min() > 0.5 * np.median(loudness) > 0


@pytest.mark.parametrize("format", ["AIFF", "AU", "CAF", "RF64", "W64", "NIST"])
def test_a_stated_size_is_held_against_the_bytes(format):
    whole = clip(tone(500, 2, RATE), RATE, format)
    assert read(whole).seconds == 2 and read(whole + whole).seconds == 4
    with pytest.raises(BadRecord, match="cut clip"):
        read(whole[:-2000])
    with pytest.raises(BadRecord, match="damaged clip"):
        read(whole[: len(whole) // 2] + whole)


def test_a_flac_that_states_too_few_samples_is_read_whole():
    whole = clip(tone(500, 2, RATE), RATE, "FLAC")
    assert read(whole[:22] + RATE.to_bytes(4) + whole[26:]).seconds == 2
