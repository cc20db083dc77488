"""From parsed videos to the batches of each view."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from schemas import splits, yt8m
from schemas.errors import BadRecord
from shardmill.format.protos import kind_of
from transforms import columns as cols
from transforms.decode.batches import BATCH_BYTES, Batch
from transforms.decode.choosing import sampling
from transforms.io.ledger import Ledger, Origin
from transforms.yt8m.pooling import pool_frames, view_of
from transforms.yt8m.videos import Layout, Video, parse_video

_POOLED_BYTES = 50_000  # about what pooling adds to a video's memory
LENGTHS = "videos by length"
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
        rows: list[tuple[Origin, Video]] = []
        size = 0
        for origin, data in records:
            try:
                video = parse_video(data, self.layout)
                if not self._is_wanted(video):
                    continue
            except BadRecord as fault:
                self.ledger.reject(origin, fault)
                continue
            if rows and (
                size > 2 * BATCH_BYTES or _context_kinds(video) != _context_kinds(rows[0][1])
            ):
                yield from self._by_split(split, rows)
                rows, size = [], 0
            rows.append((origin, video))
            size += len(data) + (_POOLED_BYTES if self.layout.frame_level else 0)
        if rows:
            yield from self._by_split(split, rows)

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
        self.ledger.observe(LENGTHS, "short" if is_short else "long")
        if has_halves and is_short:
            fate = "left out of the halves" if self.skip_short else "whole in each half"
            self.ledger.note(f"short videos ({yt8m.SHORT_VIDEO} frames or fewer) {fate}")
        if segments or any(self._is_in(video, view) for view in self.views if view != "segments"):
            return True
        self.ledger.skip("too short to halve" if has_halves else "without rated segments")
        return False

    def _is_in(self, video: Video, view: str) -> bool:
        return not (
            self.skip_short and view.endswith("_half") and video.num_frames <= yt8m.SHORT_VIDEO
        )

    def _by_split(self, split: str, rows: _Rows) -> Iterator[Batch]:
        parts: dict[str, list[tuple[Origin, Video]]] = {}
        for row in rows:
            parts.setdefault(splits.held_out(split, row[1].key, self.holdout), []).append(row)
        for final, own in parts.items():
            yield from self._all_views(final, own)

    def _all_views(self, split: str, rows: _Rows) -> Iterator[Batch]:
        videos = [video for _, video in rows]
        as_they_are = {name: [video.values[name] for video in videos] for name in self.layout.sizes}
        if not self.layout.frame_level:
            yield self._batch(f"{split}/all", rows, as_they_are)
            return
        if "frames" in self.views:
            lengths = [video.num_frames for video in videos]
            yield self._batch(f"{split}/frames", rows, as_they_are | {"num_frames": lengths})
        views = [view for view in self.views if view in yt8m.POOLED_VIEWS]
        for view, columns in self._pooled(videos, views).items():
            kept = [index for index, video in enumerate(videos) if self._is_in(video, view)]
            if kept:
                columns = cols.take(columns, kept) if len(kept) < len(rows) else columns
                yield self._batch(f"{split}/{view}", [rows[index] for index in kept], columns)
        if "segments" in self.views:
            yield from self._segment_batches(f"{split}/segments", rows)

    def _pooled(self, videos: Sequence[Video], views: Sequence[str]) -> dict[str, cols.Columns]:
        first = next(iter(self.layout.sizes))
        columns = {
            view: {"num_frames": np.array([len(view_of(v.values[first], view)) for v in videos])}
            for view in views
        }
        for name in self.layout.sizes if views else ():
            frames = [video.values[name] for video in videos]
            pooled = pool_frames(frames, views, self.statistics, self.dequantization)
            for view, by_statistic in pooled.items():
                columns[view] |= {f"{key}_{name}": values for key, values in by_statistic.items()}
        return columns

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
            pooled = self._pooled([segment for _, segment in parts], ["all"])["all"]
            yield self._batch(split, parts, {**pooled, **rated})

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
