"""Pools frames into a view with TensorFlow operations, for serving."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.frames import SHORT_VIDEO
from transforms.front_end import required


@dataclasses.dataclass(frozen=True)
class ViewPooler:
    """Pools one view with TensorFlow, as `views.ViewMaker` pools it with NumPy.

    Attributes:
        view: The name of the view, such as `first_half`.
        statistics: The statistics to compute over the frames, such as `mean`.
        dequantization: The scale and offset that turn a byte into its value.
        skip_short: Whether a short video is refused in the half views, instead of used whole.
    """

    view: str
    statistics: Sequence[str]
    dequantization: tuple[float, float]
    skip_short: bool

    def _half(self, starts: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the first frame and the count of frames of this view's half of each video."""
        long = counts > SHORT_VIDEO
        fault = f"the data set has no halves of videos of {SHORT_VIDEO} frames or fewer"
        with required(long | (not self.skip_short), fault):
            half = counts // 2
        if self.view == "first_half":
            return starts, tf.where(long, half, counts)
        return tf.where(long, starts + half, starts), tf.where(long, counts - half, counts)

    def _pooled(self, frames: tf.Tensor, starts: tf.Tensor, counts: tf.Tensor) -> Any:
        """Returns each statistic as float32 [records, ...], from uint8 [all frames, size].

        A record covers `counts` frames from `starts` on. The records are pooled one at a time,
        because the frames of a whole batch would take much memory as float64.
        """

        def pool(span: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
            own = tf.cast(frames[span[0] : span[0] + span[1]], tf.float64)
            return {s: tf.cast(self._statistic(s, own), tf.float32) for s in self.statistics}

        dtypes = dict.fromkeys(self.statistics, tf.float32)
        return tf.map_fn(pool, (starts, counts), fn_output_signature=dtypes)

    def _statistic(self, name: str, frames: tf.Tensor) -> tf.Tensor:
        """Returns one statistic of float64 [frames, size], as `pooling.Pooling` defines it."""
        if name in ("mean", "std", "min", "max"):
            return getattr(tf.math, f"reduce_{name}")(frames, 0)
        if name == "std_all":
            return tf.math.reduce_std(frames)
        if name == "x3":
            scale, offset = self.dequantization
            mean = tf.reduce_mean((frames * scale + offset) ** 3, 0)
            return tf.sign(mean) * tf.abs(mean) ** (1 / 3)
        ranks = np.arange(int(name[3:]), dtype=np.int32)
        count = tf.minimum(len(ranks), tf.shape(frames)[0])
        largest = tf.transpose(tf.math.top_k(tf.transpose(frames), count).values)
        return tf.gather(largest, tf.minimum(ranks, count - 1))
