"""Turns serialized videos into a view's staged features with TensorFlow operations, for serving."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from schemas import yt8m
from transforms.front_end import all_in_row, required
from transforms.yt8m.videos import Layout


@dataclasses.dataclass(frozen=True)
class ViewDecoder:
    """Computes one view with TensorFlow, as `views.ViewMaker` computes it with NumPy.

    Attributes:
        layout: The features that the input records hold.
        view: The name of the view, such as `first_half`.
        statistics: The statistics to compute over the frames, such as `mean`.
        dequantization: The scale and offset that turn a byte into its value.
        skip_short: Whether a short video is refused in the half views, instead of used whole.
    """

    layout: Layout
    view: str
    statistics: Sequence[str]
    dequantization: tuple[float, float]
    skip_short: bool

    def __call__(self, records: tf.Tensor) -> dict[str, Any]:
        """Returns the features for a batch of serialized records.

        The view `segments` has a row for each rated segment. Other views have a row for each video.
        """
        context, lists = self._parsed(records)
        first, second = (context.pop(key) for key in yt8m.ID_KEYS)
        context["id"] = tf.where(first != "", first, second)
        if not self.layout.frame_level:
            counts = tf.add_n([steps.row_lengths() for steps in lists.values()])
            with required(counts == 0, "a frame-level record, and the data set is video-level"):
                return {name: tf.identity(values) for name, values in context.items()}
        frames = self._frames(lists)
        video = next(iter(frames.values()))
        counts, starts = video.row_lengths(), video.row_starts()
        if self.view == "frames":
            return context | frames | {"num_frames": counts}
        if self.view == "segments":
            context, starts, counts = _segments(context, starts, counts)
        elif self.view != "all":
            starts, counts = self._half(starts, counts)
        for name, values in frames.items():
            pooled = self._pooled(values.flat_values, starts, counts)
            context |= {f"{statistic}_{name}": pooled[statistic] for statistic in pooled}
        return context | {"num_frames": counts}

    def _parsed(self, records: tf.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the context features, and each list as ragged strings [videos, frames]."""
        layout = self.layout
        wanted = {
            "labels": tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64),
            **{key: tf.io.FixedLenFeature([], tf.string, "") for key in yt8m.ID_KEYS},
            **{name: tf.io.FixedLenFeature([], tf.float32, np.nan) for name in layout.clip_times},
        }
        names = list(layout.sizes)
        if not layout.frame_level:
            wanted |= {n: tf.io.FixedLenFeature([layout.sizes[n]], tf.float32) for n in names}
            names = [yt8m.pooled_list(name) or name for name in names]
        if self.view == "segments":
            for name, dtype in yt8m.SEGMENT_LISTS.items():
                wanted[name] = tf.io.RaggedFeature(tf.as_dtype(dtype), row_splits_dtype=tf.int64)
        steps = tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True)
        context, lists, counts = tf.io.parse_sequence_example(
            records, wanted, dict.fromkeys(names, steps)
        )
        return context, {n: tf.RaggedTensor.from_tensor(lists[n], counts[n]) for n in lists}

    def _frames(self, lists: dict[str, Any]) -> dict[str, Any]:
        """Checks the feature lists, and returns each as ragged uint8 [videos, frames, size]."""
        counts = next(iter(lists.values())).row_lengths()
        frames = {}
        for name, size in self.layout.sizes.items():
            steps = lists[name]
            sized = all_in_row(tf.strings.length(steps) == size)
            with (
                required(steps.row_lengths() > 0, f"the record has no frames of {name}"),
                required(steps.row_lengths() == counts, "lists of unequal length"),
                required(sized, f"a frame of {name} does not have {size} bytes"),
            ):
                flat = tf.reshape(tf.io.decode_raw(steps.flat_values, tf.uint8), [-1, size])
                frames[name] = steps.with_flat_values(flat)
        return frames

    def _half(self, starts: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the first frame and the count of frames of this view's half of each video."""
        long = counts > yt8m.SHORT_VIDEO
        fault = f"the data set has no halves of videos of {yt8m.SHORT_VIDEO} frames or fewer"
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


def _segments(
    context: dict[str, Any], starts: tf.Tensor, counts: tf.Tensor
) -> tuple[dict[str, Any], tf.Tensor, tf.Tensor]:
    """Returns the context, the first frame and the count of frames of each rated segment.

    The arguments give the same three things for each video.
    """
    lists = {name: context[name] for name in yt8m.SEGMENT_LISTS}
    begins = lists["segment_start_times"]
    sizes = tf.stack([values.row_lengths() for values in lists.values()], 1)
    with (
        required(all_in_row(sizes == sizes[:, :1]), "segment lists of unequal length"),
        required(sizes[:, 0] > 0, "the video has no rated segments"),
    ):
        owners = tf.identity(begins.value_rowids())
    left = tf.gather(counts, owners) - begins.flat_values
    inside = begins.with_flat_values((begins.flat_values >= 0) & (left > 0))
    with required(all_in_row(inside), "segment outside the video"):
        starts = tf.gather(starts, owners) + begins.flat_values
    rows = {n: tf.gather(values, owners) for n, values in context.items() if n not in lists}
    rows |= {name.removesuffix("s"): values.flat_values for name, values in lists.items()}
    present = rows["segment_score"][:, None] >= 0.5
    rows["video_labels"] = rows["labels"]
    rows["labels"] = tf.ragged.boolean_mask(rows["segment_label"][:, None], present)
    return rows, starts, tf.minimum(left, yt8m.SEGMENT_FRAMES)
