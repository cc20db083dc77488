"""Turns videos into batches, with a split of its own for each view of the videos."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.errors import BadRecord
from schemas.frames import (
    SEGMENT_FRAMES,
    SEGMENT_LISTS,
    Cuts,
    Dequantization,
    carried_feature,
    own_length,
)
from shardmill.format.protos import kind_of
from transforms import columns as cols
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.frames.float_pooling import FloatPooling
from transforms.frames.pooling import Pooling, new_pooling, pool_frames
from transforms.io.ledger import Ledger, Origin

# A batch has about this many pooled values in each view. A topK counts as a single statistic.
_BATCH_VALUES = 1 << 17
# Under this name, the ledger counts how many videos are short and how many are long.
VIDEO_LENGTHS = "videos by length"


@dataclasses.dataclass(frozen=True)
class Video:
    """One decoded video, or any other sequence of frames.

    Attributes:
        fields: The values that go into every view, such as `id` and `labels`, by feature.
        values: Each feature list as [frames, size]. For a video-level record, each pooled feature
            as float32 [size].
        context: The record's other context features, which are carried over to the output.
        size: Roughly how many bytes the video takes, with its frames.
    """

    fields: dict[str, Any]
    values: dict[str, np.ndarray]
    context: dict[str, Any]
    size: int = 0

    @property
    def num_frames(self) -> int:
        """The number of frames of the first feature list."""
        return len(next(iter(self.values.values())))

    @property
    def fewest_frames(self) -> int:
        """The number of frames of the shortest feature list."""
        return min(map(len, self.values.values()))


_Rows = Sequence[tuple[Origin, Video]]


@dataclasses.dataclass(frozen=True)
class ViewMaker:
    """Pools the frames of videos, and gives the batches of every view.

    Attributes:
        sizes: The count of values in a frame of each feature list.
        dequantizations: What the values of each feature list stand for.
        analyzed: The names of the analyzed features of all views. A context feature with one of
            these names is stored with the prefix `source_`.
        views: The views to give, among `schemas.frames.VIEWS` and the parts.
        statistics: The statistics to compute over the frames, such as `mean`.
        cuts: Which frames each view covers.
        ledger: Receives the videos that are rejected or skipped.
        num_classes: A label from this number on makes a bad record.
        frame_level: Whether the videos hold frames, and not features that are already pooled.
        own_lengths: Whether each feature list after the first has its own length in `frames`.
    """

    sizes: Mapping[str, int]
    dequantizations: Mapping[str, Dequantization]
    analyzed: Collection[str]
    views: Sequence[str]
    statistics: Sequence[str]
    cuts: Cuts
    ledger: Ledger
    num_classes: int | None = None
    frame_level: bool = True
    own_lengths: bool = False

    def batches(self, videos: Iterable[tuple[str, Origin, Video]]) -> Iterator[Batch]:
        """Yields batches of the splits `<split>/<view>`, given each video with its final split."""
        open_batches: dict[str, _OpenBatch] = {}  # There is one for each split.
        for split, origin, video in videos:
            try:
                self._check_labels(video)
                if not self._is_wanted(video):
                    continue
            except BadRecord as fault:
                self.ledger.reject(origin, fault)
                continue
            kinds = _context_kinds(video)
            if split in open_batches and not open_batches[split].has_room_for(kinds):
                yield from self._all_views(split, open_batches.pop(split))
            if split not in open_batches:
                open_batches[split] = self._new_batch(kinds)
            open_batches[split].add(origin, video)
        for split, open_batch in open_batches.items():
            yield from self._all_views(split, open_batch)

    def _new_batch(self, kinds: dict[str, Any]) -> "_OpenBatch":
        sizes = self.sizes if self.frame_level else {}
        values = sum(sizes.values()) * len(self.statistics)
        capacity = min(_BATCH_VALUES // max(values, 1) + 1, 1024)
        views = self._pooled_views
        poolings = {
            name: new_pooling(
                views, self.statistics, self.dequantizations[name], self.cuts, capacity, size
            )
            for name, size in sizes.items()
        }
        keeps_values = not self.frame_level or len(views) < len(self.views)
        return _OpenBatch(kinds, capacity, poolings, keeps_values)

    @property
    def _pooled_views(self) -> list[str]:
        return [view for view in self.views if view not in ("frames", "segments")]

    def _check_labels(self, video: Video) -> None:
        """Raises `BadRecord` if a label does not fit `--num-classes`."""
        if not self.num_classes:
            return
        for label in np.ravel(video.fields.get("labels", video.fields.get("label", ()))):
            if label >= self.num_classes:
                detail = f"{label} is not below --num-classes {self.num_classes}"
                raise BadRecord("label out of range", detail)

    def _is_wanted(self, video: Video) -> bool:
        """Returns whether any view gets a record from the video, and counts it in the ledger."""
        if not self.frame_level:
            return True
        cuts, count = self.cuts, video.fewest_frames
        segments = _segments(video) if "segments" in self.views else []
        has_halves = "first_half" in self.views or "second_half" in self.views
        is_short = count <= cuts.short_frames
        self.ledger.observe(VIDEO_LENGTHS, "short" if is_short else "long")
        if has_halves and is_short:
            fate = "left out of the halves" if cuts.skip_short else "whole in each half"
            self.ledger.note(f"short videos ({cuts.short_frames} frames or fewer) {fate}")
        if count < cuts.parts:
            fate = "left out of the parts" if cuts.skip_short else "whole in each part"
            self.ledger.note(f"short videos (fewer than {cuts.parts} frames) {fate}")
        if segments or any(
            not cuts.leaves_out(view, count) for view in self.views if view != "segments"
        ):
            return True
        self.ledger.skip("too short to halve" if has_halves else "without rated segments")
        return False

    def _all_views(self, split: str, open_batch: "_OpenBatch") -> Iterator[Batch]:
        """Yields a batch for each view in which any of the collected videos has a record."""
        rows = open_batch.rows
        videos = [video for _, video in rows]
        unpooled = {name: [video.values[name] for video in videos] for name in self.sizes}
        if not self.frame_level:
            yield self._batch(f"{split}/all", rows, unpooled)
            return
        if "frames" in self.views:
            lengths = {"num_frames": [video.num_frames for video in videos]}
            if self.own_lengths:
                others = list(self.sizes)[1:]
                lengths |= {own_length(name): list(map(len, unpooled[name])) for name in others}
            yield self._batch(f"{split}/frames", rows, unpooled | lengths)
        pooled = {name: pooling.result() for name, pooling in open_batch.poolings.items()}
        counts = [video.fewest_frames for video in videos]
        for view in self._pooled_views:
            columns = _pooled_columns(videos, view, pooled, self.cuts)
            kept = [at for at, count in enumerate(counts) if not self.cuts.leaves_out(view, count)]
            if kept:
                columns = cols.take(columns, kept) if len(kept) < len(rows) else columns
                yield self._batch(f"{split}/{view}", [rows[index] for index in kept], columns)
        if "segments" in self.views:
            yield from self._segment_batches(f"{split}/segments", rows)

    def _segment_batches(self, split: str, rows: _Rows) -> Iterator[Batch]:
        """Yields one batch with a record for each rated segment, unless there are no segments."""
        parts, ratings = [], []
        for origin, video in rows:
            context = {n: v for n, v in video.context.items() if n not in SEGMENT_LISTS}
            for index, (label, start, end, score) in enumerate(_segments(video)):
                frames = {n: v[start : start + SEGMENT_FRAMES] for n, v in video.values.items()}
                # A score of 0 means that the rater found the class absent from the segment.
                labels = np.array([label] if score >= 0.5 else [], np.int64)
                segment = Video(video.fields | {"labels": labels}, frames, context)
                parts.append((origin._replace(part=index), segment))
                ratings.append((label, score, start, end, video.fields["labels"]))
        if parts:
            names = ("segment_label", "segment_score", "segment_start_time", "segment_end_time")
            rated = dict(zip((*names, "video_labels"), zip(*ratings, strict=True), strict=True))
            segments = [segment for _, segment in parts]
            pooled = {}
            for name in self.sizes:
                values = [segment.values[name] for segment in segments]
                pooled[name] = pool_frames(
                    values, ["all"], self.statistics, self.dequantizations[name]
                )
            yield self._batch(
                split, parts, _pooled_columns(segments, "all", pooled, self.cuts) | rated
            )

    def _batch(self, split: str, rows: _Rows, own: dict[str, Any]) -> Batch:
        """Returns a batch of a view's `own` columns, with the videos' fields and context."""
        videos = [video for _, video in rows]
        columns = own | {name: [v.fields[name] for v in videos] for name in videos[0].fields}
        extra = {}
        for name, dtype in _context_kinds(videos[0]).items():
            # Names can clash: YouTube-8M's feature extractor puts a `mean_rgb` into the context.
            stored = f"source_{name}" if name in columns or name in self.analyzed else name
            extra[stored] = carried_feature(stored, dtype)
            columns[stored] = [video.context[name] for video in videos]
        return Batch(split, [origin for origin, _ in rows], columns, extra)


@dataclasses.dataclass
class _OpenBatch:
    """The videos that have been collected for one batch.

    Attributes:
        kinds: The type of each context feature, by name. All videos of a batch have the same ones.
        capacity: The largest number of videos that the batch may have.
        poolings: The pooled statistics so far, for each feature list.
        keeps_values: Whether the videos' values are still needed after they have been pooled.
        rows: The videos, each with its origin.
        size: Roughly how many bytes the videos take.
    """

    kinds: dict[str, Any]
    capacity: int
    poolings: dict[str, Pooling | FloatPooling]
    keeps_values: bool
    rows: list[tuple[Origin, Video]] = dataclasses.field(default_factory=list)
    size: int = 0

    def has_room_for(self, kinds: dict[str, Any]) -> bool:
        """Returns whether a video with these kinds of context features can join the batch."""
        has_room = len(self.rows) < self.capacity and self.size <= 2 * BATCH_BYTES
        return has_room and kinds == self.kinds

    def add(self, origin: Origin, video: Video) -> None:
        """Pools a video and adds it to the batch."""
        size = video.size
        for name, pooling in self.poolings.items():
            pooling.add(video.values[name])
        if not self.keeps_values:
            # Freeing the frames lets the next record reuse memory that is in the processor's cache.
            # An empty array takes their place, so that the count of frames is still known.
            for name, frames in video.values.items():
                size -= frames.nbytes
                video.values[name] = np.empty((len(frames), 0), np.uint8)
        self.rows.append((origin, video))
        self.size += size


def _pooled_columns(
    videos: Sequence[Video], view: str, pooled: dict[str, Any], cuts: Cuts
) -> dict[str, Any]:
    """Returns a view's `num_frames` and its columns of statistics, such as `mean_rgb`.

    `pooled` holds the result of `Pooling` for each feature list.
    """
    spans = (cuts.span(view, video.num_frames) for video in videos)
    lengths = np.array([stop - start for start, stop in spans])
    return {"num_frames": lengths} | {
        f"{statistic}_{name}": values
        for name, by_view in pooled.items()
        for statistic, values in by_view[view].items()
    }


def _context_kinds(video: Video) -> dict[str, Any]:
    """Returns the type of each of the video's context features, by name."""
    return {name: kind_of(values) for name, values in video.context.items()}


def _segments(video: Video) -> list[tuple[int, int, int, float]]:
    """Returns each rated segment's label, start, end and score, or raises `BadRecord`."""
    lists = {name: video.context.get(name, ()) for name in SEGMENT_LISTS}
    if len({len(values) for values in lists.values()}) > 1:
        detail = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise BadRecord("segment lists of unequal length", detail)
    for name, values in lists.items():
        if len(values) and kind_of(values) != SEGMENT_LISTS[name]:
            raise BadRecord("wrong type", f"{name} is not {SEGMENT_LISTS[name]}")
    segments = list(zip(*lists.values(), strict=True))
    for _, start, _, score in segments:
        if not 0 <= start < video.num_frames:
            detail = f"it starts at frame {start} of {video.num_frames}"
            raise BadRecord("segment outside the video", detail)
        if not np.isfinite(score):
            raise BadRecord("not finite", f"a segment's score is {score}")
    return segments
