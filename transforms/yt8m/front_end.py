"""Turns serialized videos into a view's staged features with TensorFlow operations, for serving."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from schemas import yt8m
from schemas.frames import SEGMENT_FRAMES, SEGMENT_LISTS, pooled_list
from transforms.frames.front_end import ViewPooler
from transforms.front_end import all_in_row, required
from transforms.yt8m.videos import Layout


@dataclasses.dataclass(frozen=True)
class ViewDecoder:
    """Computes one view with TensorFlow, as `views.ViewMaker` computes it with NumPy.

    Attributes:
        layout: The features that the input records hold.
        pooler: Pools the frames of the view.
    """

    layout: Layout
    pooler: ViewPooler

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
        if self.pooler.view != "segments":
            return context | self.pooler(frames)
        video = next(iter(frames.values()))
        context, starts, counts = _segments(context, video.row_starts(), video.row_lengths())
        for name, values in frames.items():
            context |= self.pooler.pooled(name, values.flat_values, starts, counts)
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
            names = [pooled_list(name) or name for name in names]
        if self.pooler.view == "segments":
            for name, dtype in SEGMENT_LISTS.items():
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


def _segments(
    context: dict[str, Any], starts: tf.Tensor, counts: tf.Tensor
) -> tuple[dict[str, Any], tf.Tensor, tf.Tensor]:
    """Returns the context, the first frame and the count of frames of each rated segment.

    The arguments give the same three things for each video.
    """
    lists = {name: context[name] for name in SEGMENT_LISTS}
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
    return rows, starts, tf.minimum(left, SEGMENT_FRAMES)
