"""Short-time Fourier transforms: computing them, and reading those that exist as TFRecords."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schemas.audio import DB_FLOOR
from schemas.errors import BadRecord, some
from shardmill.format import protos


@dataclasses.dataclass(frozen=True)
class Stft:
    """As `tf.signal.stft` with its defaults: a periodic Hann window, and no padding at the end."""

    frame_length: int
    frame_step: int
    fft_length: int
    scale: str

    def shape(self, num_samples: int) -> tuple[int, int]:
        return 1 + (num_samples - self.frame_length) // self.frame_step, self.fft_length // 2 + 1

    def __call__(self, waveforms: np.ndarray) -> np.ndarray:
        """float32 [clips, samples] to [clips, frames, bins]."""
        # For an odd length, TensorFlow's "periodic" window is the symmetric one.
        period = self.frame_length - self.frame_length % 2
        window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(self.frame_length) / period)
        frames = np.lib.stride_tricks.sliding_window_view(waveforms, self.frame_length, axis=1)
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows is rejected later
            # Without a `norm`, NumPy takes a detour through float64 that is ten times as slow.
            # The window makes up for the division.
            windowed = frames[:, :: self.frame_step] * np.float32(window * self.fft_length)
            values: np.ndarray = np.abs(np.fft.rfft(windowed, self.fft_length, norm="forward"))
            if self.scale == "power":
                values *= values
            elif self.scale == "db":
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
                "not an STFT record", f"it needs stft and label, and has {some(features)}"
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
