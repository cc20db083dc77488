"""Collects blocks of sound, of any sample rates and channels, into one mono waveform."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import soxr

from schemas import limits
from schemas.errors import BadRecord

_BLOCK_VALUES = 1 << 20
_QUALITY = "HQ"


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
        # The first block waits here. If no other follows, `resample_together` can take it.
        self._waiting: np.ndarray | None = None

    @staticmethod
    def resample_together(mixdowns: Iterable["Mixdown"]) -> None:
        """Resamples short clips of equal rates and lengths as the channels of one sound.

        Setting up a resampler takes a quarter of the time of resampling a clip of 2 s, and channels
        share that work. Each clip gets the same samples, bit for bit, as it would get alone. No
        block may be added afterwards.
        """
        alike = collections.defaultdict(list)
        for mixdown in mixdowns:
            if mixdown._waiting is not None:
                alike[mixdown._input_rate, mixdown._rate, len(mixdown._waiting)].append(mixdown)
        for (input_rate, rate, _), group in alike.items():
            channels = np.array([mixdown._waiting for mixdown in group])
            resampled = soxr.resample(channels.T, input_rate, rate, _QUALITY).T
            for mixdown, samples in zip(group, resampled, strict=True):
                mixdown._waiting = None
                mixdown._keep(samples)

    @property
    def samples_held(self) -> int:
        """How many float32 samples this object holds in memory."""
        return self._size + (0 if self._waiting is None else len(self._waiting))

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
        """Hands over the kept sound as float32 [samples], and holds none of it afterwards.

        Raises:
            BadRecord: No sound was added.
        """
        self._flush()
        if not self._parts:
            raise BadRecord("empty clip", "the file holds no samples")
        waveform = np.concatenate(self._parts)[: self._needed]
        self._parts, self._size = [], 0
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
        if self._input_rate == self._rate:
            self._keep(mono)
        elif not self._parts and self._waiting is None:
            self._waiting = mono.copy()  # A decoder may reuse the block's memory.
        else:
            self._resample_waiting()
            self._resample(mono)

    def _resample_waiting(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            self._resample(waiting)

    def _resample(self, mono: np.ndarray) -> None:
        if not self._resampler:
            self._resampler = soxr.ResampleStream(self._input_rate, self._rate, 1, quality=_QUALITY)
        self._keep(self._resampler.resample_chunk(mono))

    def _switch_to_rate(self, rate: int) -> None:
        """Prepares for blocks at `rate`, and works out how many of their frames are needed."""
        if rate == self._input_rate or not self._frames_left:
            return
        self._flush()
        self._input_rate, ratio = rate, self._rate / rate
        if self._needed:
            # The resampling filter looks ahead. So a margin of extra frames is read, and the
            # waveform is cut to its length only after resampling.
            margin = 0 if ratio == 1 else math.ceil(512 / min(ratio, 1))
            missing = self._needed - self._size
            self._frames_left = math.ceil(missing / ratio) + margin if missing > 0 else 0

    def _flush(self) -> None:
        """Keeps the samples that the resampler still holds, and drops the resampler."""
        self._resample_waiting()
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
