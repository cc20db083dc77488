"""Audio files as mono waveforms at one sample rate."""

import math
import re
from typing import Any

import numpy as np
import soundfile
import soxr

from schemas import limits
from schemas.errors import BadRecord
from transforms.io.sources import Source

_BLOCK_VALUES = 1 << 20
# libsndfile reads a cut file as a shorter one, and only its log says so.
_CUT = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7FFF0000  # and above: what a program that writes to a pipe puts in the header


def read_windows(source: Source, rate: int, length: int, every_window: bool) -> np.ndarray:
    """float32 [windows, length]: the first window or all, the last one padded with silence."""
    if not source.size:
        raise BadRecord("empty clip", "the file has no bytes")
    try:
        with source.open() as file, soundfile.SoundFile(file) as clip:
            cut = _CUT.search(clip.extra_info)
            if cut and int(cut[2]) + 1 < int(cut[1]) < _UNKNOWN_SIZE:
                raise BadRecord("cut clip", f"{int(cut[2]):,} of {int(cut[1]):,} bytes of sound")
            waveform = _mono(clip, rate, None if every_window else length)
    except soundfile.SoundFileError as error:
        raise BadRecord("unreadable clip", getattr(error, "error_string", str(error))) from None
    count = math.ceil(len(waveform) / length) if every_window else 1
    windows = np.zeros(count * length, np.float32)
    windows[: len(waveform)] = waveform[: len(windows)]
    return windows.reshape(count, length)


def _mono(clip: Any, rate: int, needed: int | None) -> np.ndarray:
    ratio = rate / clip.samplerate
    left = clip.frames
    if needed:
        # The filter looks ahead, so the cut comes after resampling and a little more is read.
        margin = 0 if ratio == 1 else math.ceil(512 / min(ratio, 1))
        left = min(left, math.ceil(needed / ratio) + margin)
    stream = soxr.ResampleStream(clip.samplerate, rate, 1, quality="HQ") if ratio != 1 else None
    block_frames = max(1, int(_BLOCK_VALUES / max(clip.channels, ratio)))
    parts = []
    size = 0
    while left and len(block := clip.read(min(left, block_frames), "float32", always_2d=True)):
        left -= len(block)
        if not np.isfinite(block).all():
            raise BadRecord("not finite", "a sample is NaN or infinite")
        mono = block[:, 0] if clip.channels == 1 else block.mean(axis=1)
        parts.append(stream.resample_chunk(mono) if stream else mono)
        size += parts[-1].nbytes
        if size > limits.MEMBER:
            raise BadRecord("clip too long", limits.over("the resampled sound", limits.MEMBER))
    if not parts:
        raise BadRecord("empty clip", "it holds no samples")
    if stream:
        parts.append(stream.resample_chunk(np.zeros(0, np.float32), last=True))
    waveform = np.concatenate(parts)
    return waveform if len(waveform) else np.zeros(1, np.float32)  # shorter than one new sample
