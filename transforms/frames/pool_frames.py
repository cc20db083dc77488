"""Offers the pooling of `shardmill yt8m` as `PoolFrames`, a step for any Beam pipeline."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from schemas.dataset import Schema, by_name
from schemas.errors import BadRecord, UsageError, first_few
from schemas.frames import POOLED_VIEWS, SHORT_VIDEO, check_statistics, pooled_feature
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.elements import staging
from transforms.elements.decoding import dequantized, dequantized_schema
from transforms.elements.elements import REJECTED, Rejecting, rejected, schema_of, with_schema
from transforms.elements.staging import PIPELINE
from transforms.frames.pooling import pool_frames, view_of
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source


class PoolFrames(Rejecting):
    """Computes statistics over the frames of each video, for the whole video and for its halves.

    The input elements are `(split, video)` pairs, as `ReadVideos` gives them. The output has a
    `("<split>/<view>", record)` pair for each view of each video. Each uint8 [frames, size]
    feature, such as `rgb`, is replaced by dequantized float32 statistics, such as `mean_rgb`.
    `num_frames` counts the frames of the view, and all other features pass through unchanged.

        with beam.Pipeline() as pipeline:
            (
                pipeline
                | ReadVideos("frames")
                | PoolFrames(stats=["mean", "top5"], views=["all"])
                | WriteDataset("out/videos")
            )

    Args:
        stats: The statistics to compute, among `mean`, `std`, `min`, `max`, `x3`, `std_all` and
            `topK`, such as `top5`.
        views: The views to give, among `all`, `first_half` and `second_half`.
        short_videos: With `whole`, each half of a video of 10 frames or fewer is the whole video.
            With `skip`, such a video is left out of the halves.
        schema: The schema of the input videos. It is needed only if no earlier step of the
            pipeline, such as `ReadVideos`, has supplied the schema.

    Raises:
        UsageError: An argument has a value that is not listed above.
    """

    def __init__(
        self,
        stats: Sequence[str] = ("mean", "std"),
        views: Sequence[str] = POOLED_VIEWS,
        *,
        short_videos: str = "whole",
        schema: Schema | None = None,
    ) -> None:
        super().__init__()
        stats, views = _distinct_names(stats), _distinct_names(views)
        try:
            check_statistics(stats or [""])
        except ValueError as error:
            raise UsageError(f"PoolFrames: stats: {error}") from None
        if not views or {*views} - {*POOLED_VIEWS}:
            raise UsageError(f"PoolFrames: the views are among {first_few(POOLED_VIEWS)}.")
        if short_videos not in ("whole", "skip"):
            raise UsageError("PoolFrames: short_videos must be 'whole' or 'skip'.")
        self._pooling = _Pooling(stats, views, short_videos == "skip")
        self._schema = schema

    def expand(self, videos: beam.PCollection) -> Any:
        """Adds the pooling step. Beam calls this method for `videos | PoolFrames()`."""
        schema = schema_of(videos, self._schema, "PoolFrames")
        groups = {
            f"{pattern}/{view}": self._pooling.features(group)
            for pattern, group in schema.groups.items()
            for view in self._pooling.views
        }
        pool = beam.FlatMap(_pool_video, self._pooling, schema, self.keeps_rejects)
        pooled = videos | "Pool" >> pool.with_outputs(REJECTED, main="records")
        result = dequantized_schema(dataclasses.replace(schema, groups=groups, id_feature=None))
        return self.outputs(with_schema(pooled.records, result), pooled[REJECTED])


@dataclasses.dataclass(frozen=True)
class _Pooling:
    """The checked arguments of `PoolFrames`, and the work that it does for one video."""

    stats: Sequence[str]
    views: Sequence[str]
    skip_short: bool

    def features(self, group: Mapping[str, Feature]) -> dict[str, Feature]:
        """Returns the features of the output records, given those of the input videos."""
        lists = _frame_lists(group)
        if not lists:
            raise UsageError(
                "PoolFrames needs a raw uint8 feature of the shape (None, size), with one scale "
                f"and one offset. The schema has: {first_few(group, limit=20)}"
            )
        kept = [f for name, f in group.items() if name not in (*lists, "num_frames")]
        pooled = [self._feature(stat, frames) for stat in self.stats for frames in lists.values()]
        return by_name([*kept, Feature("num_frames", "int64"), *pooled])

    def views_of(
        self, lists: Mapping[str, Feature], frames: Mapping[str, np.ndarray]
    ) -> dict[str, dict[str, Any]]:
        """Returns the statistics and `num_frames` of each view of one video.

        Args:
            lists: The features that hold frames, by name.
            frames: The video's uint8 [frames, size] values for each of those features.
        """
        lengths = {name: len(values) for name, values in frames.items()}
        if len(set(lengths.values())) > 1:
            detail = ", ".join(f"{name} has {count} frames" for name, count in lengths.items())
            raise BadRecord("lists of unequal length", detail)
        first = next(iter(frames.values()))
        if not len(first):
            raise BadRecord("no frames", f"{first_few(lengths)}: empty")
        is_skipped = self.skip_short and len(first) <= SHORT_VIDEO
        views = [view for view in self.views if view == "all" or not is_skipped]
        records = {view: {"num_frames": np.int64(len(view_of(first, view)))} for view in views}
        for name, feature in lists.items():
            features = by_name([self._feature(stat, feature) for stat in self.stats])
            pooled = pool_frames([frames[name]], views, self.stats, _dequantization(feature))
            for view, by_stat in pooled.items():
                columns = dequantized(features, dict(zip(features, by_stat.values())))
                records[view] |= {key: column[0] for key, column in columns.items()}
        return records

    def _feature(self, stat: str, frames: Feature) -> Feature:
        return pooled_feature(stat, frames.name, frames.fixed_size, *_dequantization(frames))


def _distinct_names(names: Sequence[str]) -> list[str]:
    """Returns each name once, from a sequence or from a string such as `"mean,std"`."""
    return list(dict.fromkeys(names.split(",") if isinstance(names, str) else names))


def _frame_lists(group: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns the features that can be pooled: uint8 [frames, size] with one scale and offset."""
    return {
        name: f
        for name, f in group.items()
        if f.varies and len(f.shape) == 2 and f.stored_dtype == "uint8"
        if np.isscalar(f.scale) and np.isscalar(f.offset)
    }


def _dequantization(frames: Feature) -> tuple[Any, Any]:
    return frames.scale, frames.offset


def _pool_video(
    element: Any, pooling: _Pooling, schema: Schema, keeps_rejects: bool
) -> Iterator[Any]:
    """Yields an element for each view of a video, or a reject if the video cannot be pooled."""
    split, video = staging.split_and_record(element)
    try:
        lists = _frame_lists(staging.features_of(split, schema))
        if missing := [name for name in lists if name not in video]:
            raise ValueError(f"it has no {first_few(missing)}")
        frames = {name: cols.as_column(f, [video[name]])[0] for name, f in lists.items()}
    except ValueError as error:
        raise staging.misfit(split, video, error) from None
    try:
        views = pooling.views_of(lists, frames)
    except BadRecord as fault:
        ledger = Ledger()
        ledger.reject(Origin(Source("", PIPELINE, 0), place=staging.place_of(split, video)), fault)
        yield rejected(ledger.rejects[0], keeps_rejects)
        return
    kept = {name: value for name, value in video.items() if name not in lists}
    yield from ((f"{split}/{view}", kept | pooled) for view, pooled in views.items())
