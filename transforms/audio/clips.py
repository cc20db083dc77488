"""Audio files as mono waveforms at one sample rate."""

import dataclasses
import math
import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import soundfile

from schemas.audio import FULL_SCALE
from schemas.errors import BadRecord
from transforms.audio.byte_range import ByteRange
from transforms.audio.mixdown import Mixdown
from transforms.audio.recordings import UNKNOWN_SIZE, recordings
from transforms.io import read_failures
from transforms.io.sources import Source

# libsndfile reads a cut file as a shorter one, and only its log says so.
_CUT_IN_LOG = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_PLAIN_WAV = struct.Struct("<4s4x14sHi4xHH4sI")
_UNKNOWN_FRAMES = 1 << 62  # and above


@dataclasses.dataclass(frozen=True)
class Clip:
    """
    Attributes:
        windows: float32 [windows, length]. The last one is padded with silence.
        num_samples: Those of the windows that are not padding.
        seconds: Of the whole file, kept or not.
        rate: The file's own. Of several, the one that lasts longest.
        channel_peak, mono_peak: Before and after the channels are mixed.
    """

    windows: np.ndarray
    num_samples: int
    seconds: float
    rate: int
    channel_peak: float
    mono_peak: float


def read_clip(source: Source, rate: int, length: int, every_window: bool) -> Clip:
    """The first window of `length` samples, or all."""
    if not source.size:
        raise BadRecord("empty clip", "the file has no bytes")
    mixdown = Mixdown(rate, None if every_window else length)
    with read_failures.checked(), source.open() as file:
        for data, demuxer in recordings(ByteRange(file, 0, source.size)):
            if not demuxer and _read_plain_wav(data, mixdown):
                continue
            if demuxer or not _read_with_libsndfile(data, mixdown):
                from transforms.audio import ffmpeg  # slow to load, and most input needs none of it

                ffmpeg.decode(data, demuxer, mixdown)
    waveform = mixdown.waveform()
    windows = np.zeros((math.ceil(len(waveform) / length), length), np.float32)
    windows.reshape(-1)[: len(waveform)] = waveform
    seconds: Mapping[int, float] = mixdown.seconds
    return Clip(
        windows,
        len(waveform),
        sum(seconds.values()),
        max(seconds, key=seconds.__getitem__),
        mixdown.channel_peak,
        mixdown.mono_peak,
    )


def _read_plain_wav(data: ByteRange, mixdown: Mixdown) -> bool:
    """16-bit sound behind the usual header, whose size is right. Otherwise False.

    Most clips are this, and libsndfile takes longer to open one than NumPy takes to read it.
    """
    head = data.at(0, _PLAIN_WAV.size)
    if len(head) < _PLAIN_WAV.size:
        return False
    riff, form, channels, rate, frame_bytes, bits, chunk, size = _PLAIN_WAV.unpack(head)
    if (riff, form, bits, chunk) != (b"RIFF", b"WAVEfmt \x10\0\0\0\1\0", 16, b"data"):
        return False
    offset, end = len(head), len(head) + size
    if channels not in (1, 2) or frame_bytes != 2 * channels or rate <= 0 or end > data.size:
        return False
    while count := min((end - offset) // frame_bytes, mixdown.frames_wanted(rate, channels)):
        block = np.frombuffer(data.at(offset, count * frame_bytes), "<i2").astype(np.float32)
        block *= 1 / FULL_SCALE
        mixdown.add(block.reshape(-1, channels), rate)
        offset += count * frame_bytes
    mixdown.count_duration((end - offset) // frame_bytes / rate, rate)
    return True


def _read_with_libsndfile(data: ByteRange, mixdown: Mixdown) -> bool:
    """False, with nothing read, if it knows neither the format nor the length."""
    try:
        sound = _SequentialSoundFile(data)
    except soundfile.SoundFileError:
        return False
    with sound:
        cut = _CUT_IN_LOG.search(sound.extra_info)
        if cut and int(cut[2]) + 1 < int(cut[1]) < UNKNOWN_SIZE:
            raise BadRecord("cut clip", f"{int(cut[2]):,} of {int(cut[1]):,} bytes of sound")
        if not sound.frames and sound.format in ("WAV", "WAVEX"):
            return True  # `recordings` has sent those with an unfinished header to FFmpeg
        if not 0 < sound.frames < _UNKNOWN_FRAMES:
            return False
        try:
            _read_blocks(sound, mixdown)
        except soundfile.SoundFileError as error:
            raise BadRecord("unreadable clip", getattr(error, "error_string", str(error))) from None
    return True


def _read_blocks(sound: Any, mixdown: Mixdown) -> None:
    left, rate = sound.frames, sound.samplerate
    while count := min(left, mixdown.frames_wanted(rate, sound.channels)):
        block = sound.read(count, "float32", always_2d=True)
        if not len(block):
            break
        mixdown.add(block, rate)
        left -= len(block)
    # The other formats' lengths have been checked against their bytes.
    if left and sound.format == "FLAC" and (count or not _has_last_sample(sound)):
        raise BadRecord("cut clip", f"it ends before its {sound.frames:,} samples do")
    if not count:
        mixdown.count_duration(left / rate, rate)


def _has_last_sample(sound: Any) -> bool:
    sound.seek(sound.frames - 1)
    return len(sound.read(1)) == 1


class _SequentialSoundFile(soundfile.SoundFile):
    """`soundfile` seeks around every read, which costs time and upsets lossy decoders."""

    def seekable(self) -> bool:
        return False
