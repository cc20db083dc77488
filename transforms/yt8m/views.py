"""From parsed videos to the batches of each view."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from schemas import splits, yt8m
from schemas.errors import BadRecord
from shardmill.format.protos import kind_of
from transforms import columns as cols
from transforms.decode import sampling
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.io.ledger import Ledger, Origin
from transforms.yt8m.pooling import Pooling, pool_frames, view_of
from transforms.yt8m.videos import Layout, Video, parse_video

_BATCH_VALUES = 1 << 17  # for each view and, of top-k, each rank
VIDEO_LENGTHS = "videos by length"
_Rows = Sequence[tuple[Origin, Video]]


@dataclasses.dataclass(frozen=True)
class ViewMaker:
    layout: Layout
    analyzed: Collection[str]  # the names of all views' analyzed features
    views: Sequence[str]
    statistics: Sequence[str]
    dequantization: tuple[float, float]
    skip_short: bool
    ledger: Ledger
    holdout: Sequence[str] = ()
    sample: float | None = None

    def batches(self, split: str, records: Iterable[tuple[Origin, bytes]]) -> Iterator[Batch]:
        open_batches: dict[str, _OpenBatch] = {}  # by the split that they end up in
        for origin, data in records:
            try:
                video = parse_video(data, self.layout)
                if not self._is_wanted(video):
                    continue
            except BadRecord as fault:
                self.ledger.reject(origin, fault)
                continue
            final_split, kinds = (
                splits.held_out(split, video.key, self.holdout),
                _context_kinds(video),
            )
            if final_split in open_batches and not open_batches[final_split].has_room_for(kinds):
                yield from self._all_views(final_split, open_batches.pop(final_split))
            if final_split not in open_batches:
                open_batches[final_split] = self._new_batch(kinds)
            open_batches[final_split].add(origin, video, len(data))
        for final_split, open_batch in open_batches.items():
            yield from self._all_views(final_split, open_batch)

    def _new_batch(self, kinds: dict[str, Any]) -> "_OpenBatch":
        sizes = self.layout.sizes if self.layout.frame_level else {}
        values = sum(sizes.values()) * len(self.statistics)
        capacity = min(_BATCH_VALUES // max(values, 1) + 1, 1024)
        views = self._pooled_views
        poolings = {
            name: Pooling(views, self.statistics, self.dequantization, capacity, size)
            for name, size in sizes.items()
        }
        keeps_values = not self.layout.frame_level or len(views) < len(self.views)
        return _OpenBatch(kinds, capacity, poolings, keeps_values)

    @property
    def _pooled_views(self) -> list[str]:
        return [view for view in self.views if view in yt8m.POOLED_VIEWS]

    def _is_wanted(self, video: Video) -> bool:
        """Whether any view gets a record from this video. Counts it if none does."""
        if not splits.is_sampled(video.key, self.sample):
            self.ledger.skip(sampling.SKIPPED)
            return False
        if not self.layout.frame_level:
            return True
        segments = _segments(video) if "segments" in self.views else []
        has_halves = "first_half" in self.views or "second_half" in self.views
        is_short = video.num_frames <= yt8m.SHORT_VIDEO
        self.ledger.observe(VIDEO_LENGTHS, "short" if is_short else "long")
        if has_halves and is_short:
            fate = "left out of the halves" if self.skip_short else "whole in each half"
            self.ledger.note(f"short videos ({yt8m.SHORT_VIDEO} frames or fewer) {fate}")
        if segments or any(
            self._is_in_view(video, view) for view in self.views if view != "segments"
        ):
            return True
        self.ledger.skip("too short to halve" if has_halves else "without rated segments")
        return False

    def _is_in_view(self, video: Video, view: str) -> bool:
        return not (
            self.skip_short and view.endswith("_half") and video.num_frames <= yt8m.SHORT_VIDEO
        )

    def _all_views(self, split: str, open_batch: "_OpenBatch") -> Iterator[Batch]:
        rows = open_batch.rows
        videos = [video for _, video in rows]
        unpooled = {name: [video.values[name] for video in videos] for name in self.layout.sizes}
        if not self.layout.frame_level:
            yield self._batch(f"{split}/all", rows, unpooled)
            return
        if "frames" in self.views:
            lengths = [video.num_frames for video in videos]
            yield self._batch(f"{split}/frames", rows, unpooled | {"num_frames": lengths})
        pooled = {name: pooling.result() for name, pooling in open_batch.poolings.items()}
        for view in self._pooled_views:
            columns = _pooled_columns(videos, view, pooled)
            kept = [index for index, video in enumerate(videos) if self._is_in_view(video, view)]
            if kept:
                columns = cols.take(columns, kept) if len(kept) < len(rows) else columns
                yield self._batch(f"{split}/{view}", [rows[index] for index in kept], columns)
        if "segments" in self.views:
            yield from self._segment_batches(f"{split}/segments", rows)

    def _segment_batches(self, split: str, rows: _Rows) -> Iterator[Batch]:
        parts, ratings = [], []
        for origin, video in rows:
            context = {n: v for n, v in video.context.items() if n not in yt8m.SEGMENT_LISTS}
            for index, (label, start, end, score) in enumerate(_segments(video)):
                frames = {
                    n: v[start : start + yt8m.SEGMENT_FRAMES] for n, v in video.values.items()
                }
                # A rater who gave 0 saw that the class is absent, so it is no label to train on.
                labels = np.array([label] if score >= 0.5 else [], np.int64)
                segment = Video(video.id, labels, video.clip_times, frames, context)
                parts.append((origin._replace(part=index), segment))
                ratings.append((label, score, start, end, video.labels))
        if parts:
            names = ("segment_label", "segment_score", "segment_start_time", "segment_end_time")
            rated = dict(zip((*names, "video_labels"), zip(*ratings, strict=True), strict=True))
            segments, how = [own for _, own in parts], (self.statistics, self.dequantization)
            pooled = {
                name: pool_frames([segment.values[name] for segment in segments], ["all"], *how)
                for name in self.layout.sizes
            }
            yield self._batch(split, parts, _pooled_columns(segments, "all", pooled) | rated)

    def _batch(self, split: str, rows: _Rows, own: dict[str, Any]) -> Batch:
        videos = [video for _, video in rows]
        columns = own | {
            "id": [video.id for video in videos],
            "labels": [video.labels for video in videos],
            **{
                name: [video.clip_times[name] for video in videos]
                for name in self.layout.clip_times
            },
        }
        extra = {}
        for name, dtype in _context_kinds(videos[0]).items():
            # The official extractor puts a `mean_rgb` of its own into the context.
            stored = f"source_{name}" if name in columns or name in self.analyzed else name
            extra[stored] = yt8m.carried_feature(stored, dtype)
            columns[stored] = [video.context[name] for video in videos]
        return Batch(split, [origin for origin, _ in rows], columns, extra)


@dataclasses.dataclass
class _OpenBatch:
    """The videos of one batch, which have the same `kinds` of context."""

    kinds: dict[str, Any]
    capacity: int
    poolings: dict[str, Pooling]
    keeps_values: bool
    rows: list[tuple[Origin, Video]] = dataclasses.field(default_factory=list)
    size: int = 0

    def has_room_for(self, kinds: dict[str, Any]) -> bool:
        has_room = len(self.rows) < self.capacity and self.size <= 2 * BATCH_BYTES
        return has_room and kinds == self.kinds

    def add(self, origin: Origin, video: Video, size: int) -> None:
        for name, pooling in self.poolings.items():
            pooling.add(video.values[name])
        if not self.keeps_values:  # so the next record is read into memory that is in the cache
            for name, frames in video.values.items():
                size -= frames.size
                video.values[name] = np.empty((len(frames), 0), np.uint8)
        self.rows.append((origin, video))
        self.size += size


def _pooled_columns(videos: Sequence[Video], view: str, pooled: dict[str, Any]) -> dict[str, Any]:
    """`pooled` has each feature list's result."""
    first = next(iter(pooled))
    lengths = np.array([len(view_of(video.values[first], view)) for video in videos])
    return {"num_frames": lengths} | {
        f"{statistic}_{name}": values
        for name, by_view in pooled.items()
        for statistic, values in by_view[view].items()
    }


def _context_kinds(video: Video) -> dict[str, Any]:
    return {name: kind_of(values) for name, values in video.context.items()}


def _segments(video: Video) -> list[tuple[int, int, int, float]]:
    """Each rated segment's label, start, end and score."""
    lists = {name: video.context.get(name, ()) for name in yt8m.SEGMENT_LISTS}
    if len({len(values) for values in lists.values()}) > 1:
        detail = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise BadRecord("segment lists of unequal length", detail)
    for name, values in lists.items():
        if len(values) and kind_of(values) != yt8m.SEGMENT_LISTS[name]:
            raise BadRecord("wrong type", f"{name} is not {yt8m.SEGMENT_LISTS[name]}")
    segments = list(zip(*lists.values(), strict=True))
    for _, start, _, score in segments:
        if not 0 <= start < video.num_frames:
            detail = f"it starts at frame {start} of {video.num_frames}"
            raise BadRecord("segment outside the video", detail)
        if not np.isfinite(score):
            raise BadRecord("not finite", f"a segment's score is {score}")
    return segments
