"""Collects blocks of sound, of any sample rates and channels, into one mono waveform."""

import math
from typing import Any

import numpy as np
import soxr

from schemas import limits
from schemas.errors import BadRecord

_BLOCK_VALUES = 1 << 20


class Mixdown:
    """Averages the channels of each block that a decoder adds, and resamples the result.

    Args:
        rate: The sample rate of the waveform, in Hz.
        needed: How many samples to keep, or None to keep all. Of any later sound, only the duration
            is counted.

    Attributes:
        seconds: How long the clip lasts at each of its own sample rates.
        channel_peak: The largest absolute sample of the kept sound, before the channels are mixed.
        mono_peak: The largest absolute sample of the kept sound, after the channels are mixed.
    """

    def __init__(self, rate: int, needed: int | None) -> None:
        self.seconds: dict[int, float] = {}
        self.channel_peak = self.mono_peak = 0.0
        self._rate, self._needed = rate, needed
        self._parts: list[np.ndarray] = []
        self._size = 0
        self._input_rate = 0
        self._frames_left = math.inf  # This counts the frames still needed at the input rate.
        self._resampler: Any = None

    def frames_wanted(self, rate: int, channels: int) -> int:
        """Returns the most frames that the next block should have, or 0 if no more are needed.

        A frame is one sample of each channel. `rate` and `channels` describe the next block.
        """
        self._switch_to_rate(rate)
        # Both the block and its resampled form should stay within `_BLOCK_VALUES`.
        values_per_frame = max(channels, self._rate / rate)
        return int(min(self._frames_left, max(1, _BLOCK_VALUES / values_per_frame)))

    def add(self, block: np.ndarray, rate: int) -> None:
        """Adds float32 [frames, channels] whose sample rate is `rate`."""
        self.count_duration(len(block) / rate, rate)
        while len(block) and (count := self.frames_wanted(rate, block.shape[1])):
            self._mix(block[:count])
            block = block[count:]

    def count_duration(self, seconds: float, rate: int) -> None:
        """Adds to the clip's duration. A decoder calls this for sound that it does not decode."""
        if seconds > 0:
            self.seconds[rate] = self.seconds.get(rate, 0) + seconds

    def waveform(self) -> np.ndarray:
        """Returns the kept sound as float32 [samples], or raises `BadRecord` if none was added."""
        if not self._parts:
            raise BadRecord("empty clip", "the file holds no samples")
        self._flush()
        waveform = np.concatenate(self._parts)[: self._needed]
        # A clip can be so short that resampling leaves no sample of it.
        return waveform if len(waveform) else np.zeros(1, np.float32)

    def _mix(self, block: np.ndarray) -> None:
        peak = _peak(block)
        if not math.isfinite(peak):
            raise BadRecord("not finite", "a sample is NaN or infinite")
        is_mono = block.shape[1] == 1
        mono = block[:, 0] if is_mono else block.mean(axis=1)
        self.channel_peak = max(self.channel_peak, peak)
        self.mono_peak = max(self.mono_peak, peak if is_mono else _peak(mono))
        self._frames_left -= len(block)
        self._keep(self._resampler.resample_chunk(mono) if self._resampler else mono)

    def _switch_to_rate(self, rate: int) -> None:
        """Prepares for blocks at `rate`, and works out how many of their frames are needed."""
        if rate == self._input_rate or not self._frames_left:
            return
        self._flush()
        self._input_rate, ratio = rate, self._rate / rate
        if ratio != 1:
            self._resampler = soxr.ResampleStream(rate, self._rate, 1, quality="HQ")
        if self._needed:
            # The resampling filter looks ahead. So a margin of extra frames is read, and the
            # waveform is cut to its length only after resampling.
            margin = 0 if ratio == 1 else math.ceil(512 / min(ratio, 1))
            missing = self._needed - self._size
            self._frames_left = math.ceil(missing / ratio) + margin if missing > 0 else 0

    def _flush(self) -> None:
        """Keeps the samples that the resampler still holds, and drops the resampler."""
        if self._resampler:
            self._keep(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
        self._resampler = None

    def _keep(self, samples: np.ndarray) -> None:
        self._parts.append(samples)
        self._size += len(samples)
        if 4 * self._size > limits.MEMBER:
            raise BadRecord("clip too long", limits.over("the resampled sound", limits.MEMBER))


def _peak(values: np.ndarray) -> float:
    return max(float(values.max()), -float(values.min()))
