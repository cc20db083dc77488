"""Pools frames into a view with TensorFlow operations, for serving."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.frames import Cuts, Dequantization
from transforms.front_end import required


@dataclasses.dataclass(frozen=True)
class ViewPooler:
    """Pools one view with TensorFlow, as `views.ViewMaker` pools it with NumPy.

    Attributes:
        view: The name of the view, such as `first_half`.
        statistics: The statistics to compute over the frames, such as `mean`.
        dequantizations: What the values of each feature list stand for.
        cuts: Which frames the view covers. A video that the view leaves out is refused.
    """

    view: str
    statistics: Sequence[str]
    dequantizations: Mapping[str, Dequantization]
    cuts: Cuts

    def __call__(self, frames: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the view's features, given each feature list as ragged [videos, frames, size]."""
        if self.view == "frames":
            return {**frames, "num_frames": next(iter(frames.values())).row_lengths()}
        features: dict[str, Any] = {}
        for name, values in frames.items():
            starts, counts = self._spans(values.row_lengths())
            features |= self.pooled(name, values.flat_values, values.row_starts() + starts, counts)
            features.setdefault("num_frames", counts)
        return features

    def _spans(self, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the view's first frame and count of frames in each video, like `Cuts.span`."""
        zeros, fewest = tf.zeros_like(counts), self.cuts.fewest_frames(self.view)
        if self.view == "all":
            return zeros, counts
        if self.view == "first_half":
            starts, lengths = zeros, counts // 2
        elif self.view == "second_half":
            starts, lengths = counts // 2, counts - counts // 2
        else:
            index = int(self.view.removeprefix("part"))
            size, left = counts // self.cuts.parts, counts % self.cuts.parts
            starts = index * size + tf.minimum(left, index)
            lengths = size + tf.cast(left > index, counts.dtype)
        pieces = "halves" if self.view.endswith("_half") else "parts"
        fault = f"the data set has no {pieces} of videos of {fewest - 1} frames or fewer"
        is_cut = counts >= fewest
        with required(is_cut | (not self.cuts.skip_short), fault):
            return tf.where(is_cut, starts, zeros), tf.where(is_cut, lengths, counts)

    def pooled(
        self, name: str, frames: tf.Tensor, starts: tf.Tensor, counts: tf.Tensor
    ) -> dict[str, Any]:
        """Returns features such as `mean_rgb` as float32 [records, ...], from [all frames, size].

        A record covers `counts` frames from `starts` on. The records are pooled one at a time,
        because the frames of a whole batch would take much memory as float64.
        """
        line = self.dequantizations[name]

        def pool(span: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
            own = tf.cast(frames[span[0] : span[0] + span[1]], tf.float64)
            return {s: tf.cast(self._statistic(s, own, line), tf.float32) for s in self.statistics}

        dtypes = dict.fromkeys(self.statistics, tf.float32)
        pooled = tf.map_fn(pool, (starts, counts), fn_output_signature=dtypes)
        return {f"{statistic}_{name}": values for statistic, values in pooled.items()}

    def _statistic(self, name: str, frames: tf.Tensor, line: Dequantization) -> tf.Tensor:
        """Returns one statistic of float64 [frames, size], as `pooling.Pooling` defines it."""
        if name in ("mean", "std", "min", "max"):
            return getattr(tf.math, f"reduce_{name}")(frames, 0)
        if name == "std_all":
            return tf.math.reduce_std(frames)
        if name == "x3":
            scale, offset = line or (1.0, 0.0)
            mean = tf.reduce_mean((frames * scale + offset) ** 3, 0)
            return tf.sign(mean) * tf.abs(mean) ** (1 / 3)
        ranks = np.arange(int(name[3:]), dtype=np.int32)
        count = tf.minimum(len(ranks), tf.shape(frames)[0])
        largest = tf.transpose(tf.math.top_k(tf.transpose(frames), count).values)
        return tf.gather(largest, tf.minimum(ranks, count - 1))
