"""Learns the layout of YouTube-8M and AudioSet records, and parses each record into a `Video`.

A frame-level record is a SequenceExample whose feature lists, such as `rgb`, have a byte string for
each frame. A video-level record is an Example with pooled floats, such as `mean_rgb`.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from schemas import yt8m
from schemas.errors import BadRecord, JobError, UsageError, first_few
from schemas.frames import pooled_list
from shardmill.format import protos
from transforms.frames.views import Video
from transforms.io.ledger import Ledger, describe_reject
from transforms.io.sources import Source
from transforms.io.tfrecord_input import first_records


@dataclasses.dataclass(frozen=True)
class Layout:
    """The features that the records of an input hold.

    Attributes:
        frame_level: Whether the records hold frames, and not features that are already pooled.
        id_key: The name of the feature that holds a video's id, which is `id` or `video_id`.
        sizes: The count of bytes in a frame of each feature list. For video-level records, it is
            the count of floats in each pooled feature.
        clip_times: The names of AudioSet's start and end times, if the records have them.
        narrowed: Whether the user chose features with `--features`. If so, a record may have other
            features too, and they are left out.
    """

    frame_level: bool
    id_key: str
    sizes: dict[str, int]
    clip_times: Sequence[str]
    narrowed: bool = False

    def to_details(self) -> dict[str, Any]:
        """Returns the layout for the manifest's `schema.details`.

        The extra key `transform_takes` gives the units in which the saved transform takes features
        such as `mean_rgb`.
        """
        units = "quantized" if self.frame_level else "dequantized"
        return dataclasses.asdict(self) | {"transform_takes": units}

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> "Layout":
        """Returns the layout that `to_details` has described."""
        return cls(**{key: value for key, value in details.items() if key != "transform_takes"})


def learn_layout(sources: Sequence[Source], chosen: Sequence[str]) -> Layout:
    """Returns the layout that most of the first records have, so one odd record does no harm.

    Args:
        chosen: The names given with `--features`. If there are none, all features are kept.
    """
    ledger = Ledger()
    seen: list[Layout] = []
    try:
        for origin, data in first_records(sources, ledger):
            try:
                seen.append(_layout_of(data))
            except BadRecord as fault:
                ledger.reject(origin, fault)
    except JobError:
        # If there were good records, decoding reports this error later, after any bad record that
        # comes before it in the file.
        if not seen:
            raise
    if not seen:
        faults = [describe_reject(reject) for reject in ledger.rejects[:3]]
        raise JobError(
            "\n".join(faults) or f"{first_few(sources)}: there are no records in the input."
        )
    votes = collections.Counter(map(repr, seen))
    layout = max(seen, key=lambda candidate: votes[repr(candidate)])
    if not chosen:
        return layout
    names = {key: key if layout.frame_level else pooled_list(key) for key in layout.sizes}
    if unknown := [name for name in chosen if name not in {*names, *names.values()}]:
        known = first_few(dict.fromkeys(names.values()), limit=20)
        raise UsageError(f"--features: the input has no {unknown[0]!r}. It has: {known}")
    sizes = {key: n for key, n in layout.sizes.items() if key in chosen or names[key] in chosen}
    return dataclasses.replace(layout, sizes=sizes, narrowed=True)


def parse_video(data: bytes, layout: Layout) -> Video:
    """Parses a serialized record, and raises `BadRecord` if the record does not fit `layout`."""
    context, lists = _parse_record(data)
    id_key = _id_key(context)
    [video_id] = _pop_feature(context, id_key, "string", 1)
    labels = (
        _pop_feature(context, "labels", "int64") if "labels" in context else np.zeros(0, np.int64)
    )
    times = {name: _pop_feature(context, name, "float32", 1)[0] for name in layout.clip_times}

    pooled = [name for name in context if _is_pooled(name, context[name])]
    present = list(lists) if layout.frame_level else pooled
    if bool(lists) != layout.frame_level:
        found, others = ("frame", "video") if lists else ("video", "frame")
        if lists or pooled:
            raise BadRecord(f"{found}-level record", f"the first records are {others}-level")
        raise BadRecord("no frames", "the record has no feature lists")
    if missing := [name for name in layout.sizes if name not in present]:
        remedy = f"it has {first_few(present)}; choose what all records have with --features"
        raise BadRecord("missing feature", f"the record has no {missing[0]}: {remedy}")
    if not layout.narrowed and (unexpected := [n for n in present if n not in layout.sizes]):
        remedy = "choose what all records have with --features"
        raise BadRecord(
            "unexpected feature", f"the first records have no {unexpected[0]}: {remedy}"
        )

    if layout.frame_level:
        values = {name: _frames(name, lists[name], size) for name, size in layout.sizes.items()}
        lengths = {name: len(frames) for name, frames in values.items()}
        if len(set(lengths.values())) > 1:
            detail = ", ".join(f"{name} has {count} frames" for name, count in lengths.items())
            raise BadRecord("lists of unequal length", detail)
        if 0 in lengths.values():
            raise BadRecord("no frames", f"{first_few(lengths)}: empty")
    else:
        values = {
            name: _pop_feature(context, name, "float32", n) for name, n in layout.sizes.items()
        }
        context = {name: rest for name, rest in context.items() if name not in pooled}
    return Video({"id": video_id, "labels": labels, **times}, values, context, len(data))


def _layout_of(data: bytes) -> Layout:
    """Returns the layout of one serialized record."""
    context, lists = _parse_record(data)
    if lists:
        sizes = {}
        for name in sorted(lists):
            steps = _parse_steps(name, lists[name])
            if not steps:
                raise BadRecord("no frames", f"{name}: empty")
            lengths = collections.Counter(
                len(s[0]) if isinstance(s, list) and s else 0 for s in steps
            )
            sizes[name] = lengths.most_common(1)[0][0]
    else:
        sizes = {n: len(context[n]) for n in sorted(context) if _is_pooled(n, context[n])}
        if not sizes:
            detail = (
                "the record has no feature lists and no feature like mean_rgb, only "
                f"{first_few(sorted(context))}"
            )
            raise BadRecord("no frames", detail)
    times = [name for name in yt8m.CLIP_TIMES if name in context]
    return Layout(bool(lists), _id_key(context), sizes, times)


def _parse_record(data: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns a record's context features, and its feature lists, which are still serialized."""
    try:
        context, lists = protos.parse_in_place(data)
    except ValueError as error:
        raise BadRecord("not a video record", str(error)) from None
    return {
        name: list(map(bytes, values)) if isinstance(values, list) else values
        for name, values in context.items()
        if values is not None
    }, lists


def _is_pooled(name: str, values: Any) -> bool:
    return protos.kind_of(values) == "float32" and pooled_list(name) is not None


def _id_key(context: dict[str, Any]) -> str:
    for key in yt8m.ID_KEYS:
        if key in context:
            return key
    raise BadRecord("no id", f"neither id nor video_id is among {first_few(sorted(context))}")


def _pop_feature(context: dict[str, Any], name: str, dtype: str, count: int | None = None) -> Any:
    """Removes a feature from `context` and returns its values, after checking type and count."""
    if name not in context:
        raise BadRecord("missing feature", f"the record has no {name}")
    values = context.pop(name)
    if protos.kind_of(values) != dtype:
        raise BadRecord("wrong type", f"{name} is {protos.kind_of(values)}, not {dtype}")
    if count is not None and len(values) != count:
        raise BadRecord("wrong size", f"{name} has {len(values)} values, not {count}")
    return values


def _frames(name: str, encoded: bytes, size: int) -> np.ndarray:
    """Returns a serialized feature list as uint8 [frames, size], if possible without a copy."""
    # Frames of one size lie at a fixed stride, and the same few protobuf bytes come before each.
    # Checking those bytes and viewing the frames in place saves making an object for each frame.
    head = protos.frame_head(size)
    if size and len(encoded) % (len(head) + size) == 0:
        rows = np.frombuffer(encoded, np.uint8).reshape(-1, len(head) + size)
        if rows[:, : len(head)].view(f"V{len(head)}").tobytes() == head * len(rows):
            return rows[:, len(head) :]
    frames = []
    for index, step in enumerate(_parse_steps(name, encoded)):
        if not isinstance(step, list) or len(step) != 1:
            detail = f"frame {index} of {name} is not one byte string; --features can leave it out"
            raise BadRecord("frame that is not bytes", detail)
        if len(step[0]) != size or not size:
            detail = f"frame {index} of {name} has {len(step[0])} bytes, not {size or 'more'}"
            raise BadRecord("wrong frame size", detail)
        frames.append(step[0])
    return np.frombuffer(b"".join(frames), np.uint8).reshape(len(frames), size)


def _parse_steps(name: str, encoded: bytes) -> list[protos.Values]:
    try:
        return protos.parse_feature_list(encoded)
    except ValueError as error:
        raise BadRecord("not a video record", f"{name} is {error}") from None
