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


def for_waveforms(name: str, length: int | None, every_window: bool, stft: Stft | None) -> FrontEnd:
    """Returns a front end for float32 [clips, samples], which may be ragged.

    The clips must be mono, and at the data set's sample rate.

    Args:
        name: The name of the feature that holds the sound.
        length: The count of samples in a window, or None to keep each clip at its own length.
        every_window: Whether a long clip gives a record for each window, or only for the first.
        stft: How to compute a window's spectrogram, or None to store the window as int16 samples.
    """

    def decode(clips: Any) -> dict[str, tf.Tensor]:
        if not isinstance(clips, tf.RaggedTensor):
            clips = tf.RaggedTensor.from_tensor(clips)
        with (
            required(clips.row_lengths() > 0, "the waveform has no samples"),
            required(all_in_row(tf.math.is_finite(clips)), "the waveform is not finite"),
        ):
            clips = tf.identity(clips)
        if length is None:
            whole = _whole_clips(clips, stft)
            return {name: whole, "num_frames": whole.row_lengths()}
        windows, numbers, real = _windows(clips, length, every_window)
        if stft is None:
            sound = _as_16_bit(windows)
        else:
            sound = _spectra(tf.signal.frame(windows, stft.frame_length, stft.frame_step), stft)
            real = tf.minimum(_divide_up(real, stft.frame_step), stft.shape(length)[0])
        return {name: sound, "window": numbers, "num_frames": real}

    return FrontEnd(_SPECS, decode)


def _whole_clips(clips: Any, stft: Stft | None) -> tf.RaggedTensor:
    """Returns ragged float32 [clips, samples] as ragged spectrograms, or as ragged int16 samples.

    A clip that is shorter than one frame of the spectrogram is padded to one frame.
    """
    if stft is None:
        return clips.with_flat_values(_as_16_bit(clips.flat_values))
    sizes = clips.row_lengths()
    counts = 1 + tf.maximum(sizes - stft.frame_length, 0) // stft.frame_step
    numbers = tf.ragged.range(counts)
    owners, before = numbers.value_rowids(), numbers.flat_values * stft.frame_step
    frames, _ = _stretches(clips, owners, before, stft.frame_length)
    return numbers.with_flat_values(_spectra(frames, stft))


def _as_16_bit(samples: tf.Tensor) -> tf.Tensor:
    """Returns float32 samples as int16, with a last axis of size 1."""
    steps = tf.round(tf.clip_by_value(samples, -1, 1) * FULL_SCALE)
    return tf.cast(tf.minimum(steps, FULL_SCALE - 1), tf.int16)[..., None]


def _windows(clips: Any, length: int, every_window: bool) -> tuple[tf.Tensor, ...]:
    """Cuts ragged float32 [clips, samples] into windows that are padded with silence.

    Returns:
        The windows as float32 [windows, length], each window's number within its clip, and each
            window's count of samples that are not padding.
    """
    sizes = clips.row_lengths()
    numbers = tf.ragged.range(_divide_up(sizes, length) if every_window else tf.ones_like(sizes))
    windows, real = _stretches(clips, numbers.value_rowids(), numbers.flat_values * length, length)
    return windows, numbers.flat_values, real


def _stretches(clips: Any, owners: Any, before: Any, length: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns float32 [stretches, length], padded with silence, and their counts of real samples.

    Args:
        owners: The number of the clip that each stretch is cut from.
        before: How many samples of that clip lie before the stretch.
    """
    real = tf.minimum(tf.gather(clips.row_lengths(), owners) - before, length)
    starts = tf.gather(clips.row_starts(), owners) + before
    samples = tf.gather(clips.flat_values, tf.ragged.range(starts, starts + real))
    return samples.to_tensor(shape=[None, length]), real


def _divide_up(counts: tf.Tensor, divisor: int) -> tf.Tensor:
    """Divides whole numbers, and rounds the quotients up."""
    return -(-counts // divisor)


def _spectra(frames: tf.Tensor, stft: Stft) -> tf.Tensor:
    """Turns float32 [..., frame_length] into [..., bins or mel bands], as `Stft` does in NumPy."""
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
