"""Turns waveforms into the audio job's staged features with TensorFlow operations, for serving."""

from typing import Any

import numpy as np
import tensorflow as tf

from schemas.audio import DB_FLOOR, FULL_SCALE
from transforms.audio.representations import Stft, mel_weights
from transforms.front_end import FrontEnd, all_in_row, required

_SPECS = (
    tf.TensorSpec([None, None], tf.float32, name="raw"),
    tf.RaggedTensorSpec([None, None], tf.float32, ragged_rank=1),
)


def for_waveforms(name: str, length: int, every_window: bool, stft: Stft | None) -> FrontEnd:
    """Returns a front end for float32 [clips, samples], which may be ragged.

    The clips must be mono, and at the data set's sample rate.

    Args:
        name: The name of the feature that holds the sound.
        length: The count of samples in a window.
        every_window: Whether a long clip gives a record for each window, or only for the first.
        stft: How to compute a window's spectrogram, or None to store the window as int16 samples.
    """

    def decode(clips: Any) -> dict[str, tf.Tensor]:
        if not isinstance(clips, tf.RaggedTensor):
            clips = tf.RaggedTensor.from_tensor(clips)
        windows, numbers, real = _windows(clips, length, every_window)
        if stft is None:
            steps = tf.round(tf.clip_by_value(windows, -1, 1) * FULL_SCALE)
            sound = tf.cast(tf.minimum(steps, FULL_SCALE - 1), tf.int16)[..., None]
        else:
            sound = _spectrograms(windows, stft)
            real = tf.minimum(_divide_up(real, stft.frame_step), stft.shape(length)[0])
        return {name: sound, "window": numbers, "num_frames": real}

    return FrontEnd(_SPECS, decode)


def _windows(clips: Any, length: int, every_window: bool) -> tuple[tf.Tensor, ...]:
    """Cuts ragged float32 [clips, samples] into windows that are padded with silence.

    Returns:
        The windows as float32 [windows, length], each window's number within its clip, and each
            window's count of samples that are not padding.
    """
    sizes = clips.row_lengths()
    with (
        required(sizes > 0, "the waveform has no samples"),
        required(all_in_row(tf.math.is_finite(clips)), "the waveform is not finite"),
    ):
        windows_per_clip = _divide_up(sizes, length) if every_window else tf.ones_like(sizes)
        numbers = tf.ragged.range(windows_per_clip)
    owners, before = numbers.value_rowids(), numbers.flat_values * length
    real = tf.minimum(tf.gather(sizes, owners) - before, length)
    starts = tf.gather(clips.row_starts(), owners) + before
    samples = tf.gather(clips.flat_values, tf.ragged.range(starts, starts + real))
    return samples.to_tensor(shape=[None, length]), numbers.flat_values, real


def _divide_up(counts: tf.Tensor, divisor: int) -> tf.Tensor:
    """Divides whole numbers, and rounds the quotients up."""
    return -(-counts // divisor)


def _spectrograms(windows: tf.Tensor, stft: Stft) -> tf.Tensor:
    """Returns float32 [windows, frames, bins or mel bands], as `Stft` computes it with NumPy."""
    frames = tf.signal.frame(windows, stft.frame_length, stft.frame_step)
    # The values are scaled up and down again as in `Stft`, so that both round in the same way.
    # In decibels, a faint bin shows even the smallest difference in rounding.
    spectra = tf.signal.rfft(frames * np.float32(stft.window * stft.fft_length), [stft.fft_length])
    values = tf.abs(spectra * np.complex64(1 / stft.fft_length))
    if stft.scale == "power":
        values *= values
    if stft.mel:
        values = tf.matmul(values, mel_weights(stft.mel, stft.bins))
    if stft.scale == "db":
        values = tf.math.log(tf.maximum(values, 10 ** (DB_FLOOR / 20))) * (20 / np.log(10))
    return values
