"""Reads an audio file as windows of a mono waveform at a chosen sample rate.

`mix_down` divides the file into its recordings. Each recording goes to the first decoder that can
read it: NumPy for plain 16-bit WAV, then libsndfile, then FFmpeg. All three hand their samples to
one `Mixdown`.
"""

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

# libsndfile reads a file that was cut short without an error. Only its log tells of the loss.
_CUT_IN_LOG = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# The fields of the usual WAV header, which `_read_plain_wav` names.
_PLAIN_WAV = struct.Struct("<4s4x14sHi4xHH4sI")
# libsndfile reports this many frames, or more, when it cannot tell a file's length.
_UNKNOWN_FRAMES = 1 << 62


@dataclasses.dataclass(frozen=True)
class Clip:
    """The sound that is kept of one audio file, and some facts about the whole file.

    Attributes:
        windows: The sound as float32 [windows, length]. The last window is padded with silence.
        num_samples: How many samples of `windows` are not padding.
        seconds: The duration of the whole file, including any part that is not kept.
        rate: The file's own sample rate in Hz. If the file joins recordings of several rates, this
            is the rate that lasts longest.
        channel_peak: The largest absolute sample of the kept sound, before the channels are mixed.
        mono_peak: The largest absolute sample of the kept sound, after the channels are mixed.
    """

    windows: np.ndarray
    num_samples: int
    seconds: float
    rate: int
    channel_peak: float
    mono_peak: float


def read_clip(source: Source, rate: int, length: int | None, every_window: bool) -> Clip:
    """Returns the file's sound, mixed down to mono, resampled and cut into windows.

    Args:
        source: The audio file. Its content tells the format, and its name plays no part.
        rate: The sample rate of the result, in Hz.
        length: The count of samples in a window. With None, the whole sound is one window.
        every_window: Whether to keep the whole sound. Otherwise only the first window is kept.

    Raises:
        BadRecord: The file is empty, cut short, damaged, or in no known format.
    """
    return into_windows(mix_down(source, rate, length, every_window), length)


def mix_down(source: Source, rate: int, length: int | None, every_window: bool) -> Mixdown:
    """Decodes the file. This is the first half of `read_clip`, and has the same arguments."""
    if not source.size:
        raise BadRecord("empty clip", "the file has no bytes")
    mixdown = Mixdown(rate, None if every_window else length)
    with read_failures.checked(), source.open() as file:
        for data, demuxer in recordings(ByteRange(file, 0, source.size)):
            if not demuxer and _read_plain_wav(data, mixdown):
                continue
            if demuxer or not _read_with_libsndfile(data, mixdown):
                # FFmpeg is slow to load, and most inputs never need it.
                from transforms.audio import ffmpeg

                ffmpeg.decode(data, demuxer, mixdown)
    return mixdown


def into_windows(mixdown: Mixdown, length: int | None) -> Clip:
    """Finishes the resampling, and cuts the sound. This is the second half of `read_clip`."""
    waveform = mixdown.waveform()
    length = length or len(waveform)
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
    """Reads a 16-bit WAV file with the usual 44-byte header, and returns whether `data` is one.

    Most clips have this form, and libsndfile takes longer to open such a file than NumPy takes to
    read it. A file that is shorter than its header states is left to the other decoders.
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
    """Reads a recording with libsndfile, and returns whether libsndfile could read it.

    The result is False, and nothing is read, if libsndfile cannot tell the format or the length.
    """
    try:
        sound = _SequentialSoundFile(data)
    except soundfile.SoundFileError:
        return False
    with sound:
        cut = _CUT_IN_LOG.search(sound.extra_info)
        if cut:
            stated, present = int(cut[1]), int(cut[2])
            if present + 1 < stated < UNKNOWN_SIZE:
                detail = f"the file has only {present:,} of {stated:,} bytes of sound"
                raise BadRecord("cut clip", detail)
        if not sound.frames and sound.format in ("WAV", "WAVEX"):
            # The file is really empty: `recordings` sends one with an unfinished header to FFmpeg.
            return True
        if not 0 < sound.frames < _UNKNOWN_FRAMES:
            return False
        try:
            _read_blocks(sound, mixdown)
        except soundfile.SoundFileError as error:
            raise BadRecord("unreadable clip", getattr(error, "error_string", str(error))) from None
    return True


def _read_blocks(sound: Any, mixdown: Mixdown) -> None:
    """Gives `mixdown` the samples that it wants from the file, and the duration of the rest."""
    left, rate = sound.frames, sound.samplerate
    while count := min(left, mixdown.frames_wanted(rate, sound.channels)):
        block = sound.read(count, "float32", always_2d=True)
        if not len(block):
            break
        mixdown.add(block, rate)
        left -= len(block)
    # Only FLAC needs this check. For the other formats, the stated length has already been
    # compared with the size of the file.
    if left and sound.format == "FLAC" and (count or not _has_last_sample(sound)):
        raise BadRecord(
            "cut clip", f"the file has fewer samples than the {sound.frames:,} it states"
        )
    if not count:
        mixdown.count_duration(left / rate, rate)


def _has_last_sample(sound: Any) -> bool:
    sound.seek(sound.frames - 1)
    return len(sound.read(1)) == 1


class _SequentialSoundFile(soundfile.SoundFile):
    """A sound file that claims it cannot seek.

    Otherwise `soundfile` seeks around every read, which costs time and upsets lossy decoders.
    """

    def seekable(self) -> bool:
        return False
