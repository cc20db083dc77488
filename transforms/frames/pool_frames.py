"""Offers the pooling of frames as `PoolFrames`, a step for any Beam pipeline."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from schemas.dataset import Schema, by_name
from schemas.errors import BadRecord, UsageError, first_few
from schemas.frames import (
    POOLED_VIEWS,
    SHORT_VIDEO,
    Cuts,
    Dequantization,
    check_statistics,
    own_length,
    pooled_feature,
)
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.elements import staging
from transforms.elements.decoding import dequantized, dequantized_schema
from transforms.elements.elements import REJECTED, Rejecting, rejected, schema_of, with_schema
from transforms.elements.staging import PIPELINE
from transforms.frames.pooling import pool_frames
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source


class PoolFrames(Rejecting):
    """Computes statistics over the frames of each video, for the whole video and for its halves.

    The input elements are `(split, video)` pairs, as `ReadVideos` and `ReadSequences` give them.
    The output has a `("<split>/<view>", record)` pair for each view of each video. Each feature of
    bytes or floats [frames, size], such as `rgb`, is replaced by dequantized float32 statistics,
    such as `mean_rgb`. `num_frames` counts the first such feature's frames in the view, and all
    other features pass through unchanged.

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
        short_videos: With `whole`, a video that is too short to cut goes whole into each half and
            each part. With `skip`, it is left out of them.
        short_video_frames: A video of this many frames or fewer is not halved.
        parts: Adds the views `part0`, `part1` and so on, which cut a video into this many parts.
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
        short_video_frames: int = SHORT_VIDEO,
        parts: int | None = None,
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
        if not isinstance(short_video_frames, int) or short_video_frames < 1:
            raise UsageError("PoolFrames: short_video_frames must be a whole number from 1.")
        if parts is not None and (not isinstance(parts, int) or parts < 2):
            raise UsageError("PoolFrames: parts must be a whole number from 2.")
        cuts = Cuts(short_video_frames, parts or 0, short_videos == "skip")
        self._pooling = _Pooling(stats, [*views, *cuts.part_views], cuts)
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
    cuts: Cuts

    def features(self, group: Mapping[str, Feature]) -> dict[str, Feature]:
        """Returns the features of the output records, given those of the input videos."""
        lists = _frame_lists(group)
        if not lists:
            raise UsageError(
                "PoolFrames needs a raw uint8 feature of the shape (None, size), with one scale "
                "and one offset, or unscaled floats of that shape. "
                f"The schema has: {first_few(group, limit=20)}"
            )
        kept = [f for name, f in group.items() if name not in _replaced(lists)]
        pooled = [self._feature(stat, frames) for stat in self.stats for frames in lists.values()]
        return by_name([*kept, Feature("num_frames", "int64"), *pooled])

    def views_of(
        self, lists: Mapping[str, Feature], frames: Mapping[str, np.ndarray]
    ) -> dict[str, dict[str, Any]]:
        """Returns the statistics and `num_frames` of each view of one video.

        Args:
            lists: The features that hold frames, by name.
            frames: The video's [frames, size] values for each of those features.
        """
        lengths = {name: len(values) for name, values in frames.items()}
        together = {n: count for n, count in lengths.items() if lists[n].length != own_length(n)}
        if len(set(together.values())) > 1:
            detail = ", ".join(f"{name} has {count} frames" for name, count in together.items())
            raise BadRecord("lists of unequal length", detail)
        if empty := [name for name, count in lengths.items() if not count]:
            raise BadRecord("no frames", f"{first_few(empty)}: empty")
        first, fewest = next(iter(lengths.values())), min(lengths.values())
        views = [view for view in self.views if not self.cuts.leaves_out(view, fewest)]
        records: dict[str, dict[str, Any]] = {}
        for view in views:
            start, stop = self.cuts.span(view, first)
            records[view] = {"num_frames": np.int64(stop - start)}
        for name, feature in lists.items():
            features = by_name([self._feature(stat, feature) for stat in self.stats])
            pooled = pool_frames(
                [frames[name]], views, self.stats, _dequantization(feature), self.cuts
            )
            for view, by_stat in pooled.items():
                columns = dequantized(features, dict(zip(features, by_stat.values())))
                records[view] |= {key: column[0] for key, column in columns.items()}
        return records

    def _feature(self, stat: str, frames: Feature) -> Feature:
        return pooled_feature(stat, frames.name, frames.fixed_size, _dequantization(frames))


def _distinct_names(names: Sequence[str]) -> list[str]:
    """Returns each name once, from a sequence or from a string such as `"mean,std"`."""
    return list(dict.fromkeys(names.split(",") if isinstance(names, str) else names))


def _frame_lists(group: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns the features to pool: bytes or floats [frames, size].

    Beside bytes, floats are pooled only if they have a length of their own, as `ReadSequences`
    gives them. Any others may be boxes or time stamps that a user wants to have passed through.
    """
    lists = {name: f for name, f in group.items() if f.varies and len(f.shape) == 2}
    of_bytes = {
        name
        for name, f in lists.items()
        if f.stored_dtype == "uint8" and np.isscalar(f.scale) and np.isscalar(f.offset)
    }
    has_own_lengths = any(f.length == own_length(name) for name, f in lists.items())
    of_floats = {
        name
        for name, f in lists.items()
        if f.staged_dtype.startswith("float") and not f.is_affine
        if not of_bytes or has_own_lengths
    }
    return {name: f for name, f in lists.items() if name in of_bytes | of_floats}


def _replaced(lists: Mapping[str, Feature]) -> set[str]:
    """Returns the names of the features that pooling replaces: the frames and their counts."""
    return {*lists, *map(own_length, lists), "num_frames"}


def _dequantization(frames: Feature) -> Dequantization:
    line: tuple[Any, Any] = (frames.scale, frames.offset)
    return line if frames.stored_dtype == "uint8" else None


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
    kept = {name: value for name, value in video.items() if name not in _replaced(lists)}
    yield from ((f"{split}/{view}", kept | pooled) for view, pooled in views.items())
