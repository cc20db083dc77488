"""Short-time Fourier transforms: computing them, and reading those that exist as TFRecords."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schemas.audio import DB_FLOOR, FULL_SCALE
from schemas.errors import BadRecord, first_few
from shardmill.format import protos


@dataclasses.dataclass(frozen=True)
class MelBands:
    """`low` and `high` are in Hz."""

    count: int
    low: float
    high: float
    sample_rate: int


@functools.lru_cache(maxsize=4)
def mel_weights(bands: MelBands, bins: int) -> np.ndarray:
    """float32 [bins, bands], as `tf.signal.linear_to_mel_weight_matrix` gives them.

    Decoding does not import TensorFlow, which takes seconds.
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
    """As `tf.signal.stft` with its defaults: a periodic Hann window, and no padding at the end."""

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
        frames = 1 + (num_samples - self.frame_length) // self.frame_step
        return frames, self.mel.count if self.mel else self.bins

    def real_frames(self, real_samples: int, num_samples: int) -> int:
        """Those that begin before the padding does."""
        return min(math.ceil(real_samples / self.frame_step), self.shape(num_samples)[0])

    def __call__(self, waveforms: np.ndarray) -> np.ndarray:
        """float32 [clips, samples] to [clips, frames, bins or mel bands]."""
        frames = np.lib.stride_tricks.sliding_window_view(waveforms, self.frame_length, axis=1)
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows is rejected later
            # Without a `norm`, NumPy takes a detour through float64 that is ten times as slow.
            # The window makes up for the division.
            windowed = frames[:, :: self.frame_step] * np.float32(self.window * self.fft_length)
            values: np.ndarray = np.abs(np.fft.rfft(windowed, self.fft_length, norm="forward"))
            if self.scale == "power":
                values *= values
            if self.mel:
                values = values @ mel_weights(self.mel, self.bins)
            if self.scale == "db":
                np.log(np.maximum(values, 10 ** (DB_FLOOR / 20), out=values), out=values)
                values *= np.float32(20 / np.log(10))  # `log10` has no vectorized kernel
        return values


def parse_stft_record(data: bytes, shape: Sequence[int] | None) -> dict[str, Any]:
    """`stft`, `label` and, if the record has one, `id`. A flat tensor is given `shape`."""
    try:
        features, _ = protos.parse_record(data)
        stft, label = features.get("stft"), features.get("label")
        if stft is None or label is None:
            raise BadRecord(
                "not an STFT record", f"it needs stft and label, and has {first_few(features)}"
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
        # A tensor that has its own rows and columns is never cut anew: that would scramble it.
        fits = stft.squeeze().ndim <= 1 or stft.squeeze().shape == tuple(n for n in shape if n > 1)
        if stft.size != math.prod(shape) or not fits:
            raise BadRecord("wrong shape", f"stft is {list(stft.shape)}, not {list(shape)}")
        stft = stft.reshape(shape)
    ids = features.get("id")
    own_id = (
        {"id": ids[0].decode(errors="surrogateescape")}
        if isinstance(ids, list) and len(ids) == 1
        else {}
    )
    return {"stft": stft, "label": label[0], **own_id}


# Waveforms as they are stored.


def as_16_bit(waveforms: np.ndarray) -> np.ndarray:
    """What lies beyond full scale is clipped."""
    steps = np.rint(waveforms.clip(-1, 1) * FULL_SCALE)
    return np.asarray(steps.clip(max=FULL_SCALE - 1), np.int16)
