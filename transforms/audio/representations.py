"""Computes the forms in which sound is stored: spectrograms, mel spectrograms and waveforms.

The module also parses spectrograms that already exist as TFRecords.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schemas.audio import DB_FLOOR, FULL_SCALE
from schemas.errors import BadRecord, first_few
from shardmill.format import protos

_BLOCK_VALUES = 1 << 19  # About this many samples of a whole clip go through the FFT at once.


@dataclasses.dataclass(frozen=True)
class MelBands:
    """Describes `count` mel bands from `low` to `high` Hz, for sound at `sample_rate` Hz."""

    count: int
    low: float
    high: float
    sample_rate: int


@functools.lru_cache(maxsize=4)
def mel_weights(bands: MelBands, bins: int) -> np.ndarray:
    """Returns the float32 [bins, bands] weights of `tf.signal.linear_to_mel_weight_matrix`.

    They are computed with NumPy, because importing TensorFlow would cost each worker seconds.
    """

    def mel(hertz: Any) -> Any:
        return 1127 * np.log1p(hertz / 700)

    centres = mel(np.linspace(0, bands.sample_rate / 2, bins))[:, None]
    edges, step = np.linspace(mel(bands.low), mel(bands.high), bands.count + 2, retstep=True)
    return np.asarray(np.maximum(0, 1 - np.abs(centres - edges[1:-1]) / step), np.float32)


@functools.lru_cache(maxsize=4)
def _hann(length: int) -> np.ndarray:
    # For an odd length, TensorFlow's "periodic" window is the symmetric one.
    return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(length) / (length - length % 2))


@dataclasses.dataclass(frozen=True)
class Stft:
    """A short-time Fourier transform, as `tf.signal.stft` computes it with its defaults.

    The window is a periodic Hann window, and the end of the waveform is not padded.

    Attributes:
        frame_length: The count of samples in a frame.
        frame_step: The count of samples from the start of one frame to the start of the next.
        fft_length: The length to which a frame is padded for the FFT.
        scale: One of `magnitude`, `power` and `db`.
        mel: The mel bands into which the frequency bins are summed, or None to keep the bins.
    """

    frame_length: int
    frame_step: int
    fft_length: int
    scale: str
    mel: MelBands | None = None

    @property
    def bins(self) -> int:
        return self.fft_length // 2 + 1

    @property
    def window(self) -> np.ndarray:
        return _hann(self.frame_length)

    def shape(self, num_samples: int) -> tuple[int, int]:
        """Returns (frames, bins or mel bands) for a waveform of `num_samples` samples."""
        frames = 1 + (num_samples - self.frame_length) // self.frame_step
        return frames, self.mel.count if self.mel else self.bins

    def real_frames(self, real_samples: int, num_samples: int) -> int:
        """Returns how many frames begin in the first `real_samples` of `num_samples` samples."""
        return min(math.ceil(real_samples / self.frame_step), self.shape(num_samples)[0])

    def __call__(self, waveforms: np.ndarray) -> np.ndarray:
        """Returns float32 [clips, frames, bins or mel bands] for float32 [clips, samples]."""
        frames = np.lib.stride_tricks.sliding_window_view(waveforms, self.frame_length, axis=1)
        # A spectrogram that overflows needs no warning, because the decode loop rejects it.
        with np.errstate(over="ignore", invalid="ignore"):
            # Without a `norm`, NumPy takes a detour through float64 that is ten times as slow.
            # "forward" divides by the FFT length, so the window is multiplied by that length.
            windowed = frames[:, :: self.frame_step] * np.float32(self.window * self.fft_length)
            values: np.ndarray = np.abs(np.fft.rfft(windowed, self.fft_length, norm="forward"))
            if self.scale == "power":
                values *= values
            if self.mel:
                values = values @ mel_weights(self.mel, self.bins)
            if self.scale == "db":
                values.clip(10 ** (DB_FLOOR / 20), np.inf, out=values)  # `np.maximum` is slower.
                np.log(values, out=values)
                values *= np.float32(20 / np.log(10))  # `np.log10` is not vectorized.
        return values

    def of_whole_clip(self, waveform: np.ndarray) -> np.ndarray:
        """Returns float32 [frames, bins or mel bands] for float32 [samples] of any length.

        A waveform that is shorter than one frame is padded to one frame. A long waveform is
        transformed in blocks, so that the FFT's temporary arrays stay small.
        """
        if len(waveform) < self.frame_length:
            waveform = np.pad(waveform, (0, self.frame_length - len(waveform)))
        values = np.empty(self.shape(len(waveform)), np.float32)
        count = max(1, _BLOCK_VALUES // self.fft_length)
        block_samples = (count - 1) * self.frame_step + self.frame_length
        for first in range(0, len(values), count):
            start = first * self.frame_step
            values[first : first + count] = self(waveform[None, start : start + block_samples])[0]
        return values


def parse_stft_record(data: bytes, shape: Sequence[int] | None) -> dict[str, Any]:
    """Returns `stft`, `label` and, if the record has one, `id` from a serialized Example.

    Args:
        shape: The shape that `stft` must have. A tensor that was stored flat is reshaped to it.
            With None, any shape is accepted.

    Raises:
        BadRecord: The record is not an STFT record, or its tensor does not fit `shape`.
    """
    try:
        features, _ = protos.parse_record(data)
        stft, label = features.get("stft"), features.get("label")
        if stft is None or label is None:
            raise BadRecord(
                "not an STFT record",
                f"the record needs stft and label, and has {first_few(features)}",
            )
        if isinstance(stft, list) and len(stft) == 1:
            stft = protos.parse_tensor(stft[0])
    except ValueError as error:
        raise BadRecord("not an STFT record", str(error)) from None
    if isinstance(stft, list) or stft.dtype != np.float32 or not stft.size:
        raise BadRecord("not an STFT record", "stft is not one float32 tensor with values")
    if protos.kind_of(label) != "int64" or len(label) != 1:
        raise BadRecord("not an STFT record", "label is not one int64")
    if shape:
        # A tensor that already has other rows and columns would be scrambled by reshaping.
        fits = stft.squeeze().ndim <= 1 or stft.squeeze().shape == tuple(n for n in shape if n > 1)
        if stft.size != math.prod(shape) or not fits:
            raise BadRecord("wrong shape", f"stft is {list(stft.shape)}, not {list(shape)}")
        stft = stft.reshape(shape)
    ids = features.get("id")
    record = {"stft": stft, "label": label[0]}
    if isinstance(ids, list) and len(ids) == 1:
        record["id"] = ids[0].decode(errors="surrogateescape")
    return record


def as_16_bit(waveforms: np.ndarray) -> np.ndarray:
    """Returns float samples as int16 of the same shape. Samples beyond -1 and 1 are clipped."""
    steps = np.rint(waveforms.clip(-1, 1) * FULL_SCALE)
    return np.asarray(steps.clip(max=FULL_SCALE - 1), np.int16)
