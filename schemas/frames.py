"""Declares the views of a sequence of frames, and the features that each view has."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from schemas.dataset import by_name
from shardmill.format.features import Feature

POOLED_VIEWS = ("all", "first_half", "second_half")
VIEWS = (*POOLED_VIEWS, "frames", "segments")
SHORT_VIDEO = 10  # By default, each half of a video with at most this many frames is all of it.
SEGMENT_FRAMES = 5
SEGMENT_LISTS = {
    "segment_labels": "int64",
    "segment_start_times": "int64",
    "segment_end_times": "int64",
    "segment_scores": "float32",
}

_STATISTIC = r"mean|std_all|std|min|max|x3|top[1-9]\d{0,2}"

# The scale and the offset that turn a byte into its value, or None for frames of floats.
Dequantization = tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class Cuts:
    """Says which frames of a video each pooled view covers.

    Attributes:
        short_frames: A video with at most this many frames is not halved.
        parts: The number of views `part0`, `part1` and so on. A video with fewer frames is not cut.
        skip_short: Whether a video that is not cut is left out of a view, instead of used whole.
    """

    short_frames: int = SHORT_VIDEO
    parts: int = 0
    skip_short: bool = False

    @property
    def part_views(self) -> list[str]:
        return [f"part{index}" for index in range(self.parts)]

    def fewest_frames(self, view: str) -> int:
        """Returns how many frames a video needs to be cut for the view."""
        if view.endswith("_half"):
            return self.short_frames + 1
        return self.parts if view.startswith("part") else 1

    def leaves_out(self, view: str, count: int) -> bool:
        """Returns whether a video of `count` frames has no record in the view."""
        return self.skip_short and count < self.fewest_frames(view)

    def span(self, view: str, count: int) -> tuple[int, int]:
        """Returns the start and the stop of a pooled view's frames, in a video of `count`."""
        if view == "all" or count < self.fewest_frames(view):
            return 0, count
        if view.endswith("_half"):
            return (0, count // 2) if view == "first_half" else (count // 2, count)
        # As in `np.array_split`, each of the first parts takes one of the frames that are left.
        index, (size, left) = int(view.removeprefix("part")), divmod(count, self.parts)
        start = index * size + min(index, left)
        return start, start + size + (index < left)


def check_statistics(names: Sequence[str]) -> None:
    """Raises `ValueError` if a value of `--stats` is not a known statistic."""
    for name in names:
        if not re.fullmatch(_STATISTIC, name):
            raise ValueError(
                f"{name!r} is not one of mean, std, min, max, x3, std_all, or topK with K from 1 "
                "to 999, such as top5"
            )


def pooled_list(feature_name: str) -> str | None:
    """Returns the feature list that a pooled feature comes from, such as `rgb` for `mean_rgb`.

    Returns None if the name does not start with a statistic.
    """
    found = re.fullmatch(f"(?:{_STATISTIC})_(.+)", feature_name)
    return found[1] if found else None


def dequantization(low: float, high: float) -> tuple[float, float]:
    """Returns the scale and offset that turn a byte into its value: `byte * scale + offset`."""
    return (high - low) / 255, (high - low) / 512 + low


def carried_feature(name: str, dtype: str) -> Feature:
    """Returns the declaration of a context feature that is copied from the input unchanged.

    It is declared as a list of any length, because its lengths are unknown until all input is read.
    """
    return Feature(name, dtype, (None,), ("value",), analyzed=False)


def own_length(name: str) -> str:
    """Returns the name of the feature that counts the frames of the feature `name` alone."""
    return f"num_frames_{name}"


def frame_level_groups(
    sizes: Mapping[str, int],
    context: Sequence[Feature],
    views: Sequence[str],
    statistics: Sequence[str],
    dequantizations: Mapping[str, Dequantization],
    own_lengths: bool = False,
) -> dict[str, dict[str, Feature]]:
    """Returns the features of each view of frame-level input, in the form of `Schema.groups`.

    Args:
        sizes: The number of values in one frame of each feature list, such as 1,024 for `rgb`.
        context: The features that every view has, such as the id.
        views: The views to write.
        statistics: The statistics that the pooled views and `segments` have for each feature list.
        dequantizations: What the values of each feature list stand for.
        own_lengths: Whether each feature list after the first has its own length in `frames`.
    """
    common = [*context, Feature("num_frames", "int64")]
    pooled = [
        pooled_feature(statistic, name, size, dequantizations[name])
        for statistic in statistics
        for name, size in sizes.items()
    ]
    frames = []
    for name, size in sizes.items():
        has_own_length = own_lengths and name != next(iter(sizes))
        length = own_length(name) if has_own_length else "num_frames"
        feature = Feature(name, shape=(None, size), axes=("time", "channel"), length=length)
        if line := dequantizations[name]:
            feature = dataclasses.replace(
                feature, encoding="raw", stored_dtype="uint8", scale=line[0], offset=line[1]
            )
        frames += [feature, Feature(length, "int64")] if has_own_length else [feature]
    segment = [
        Feature("segment_label", "int64"),
        Feature("segment_score", analyzed=False),
        Feature("segment_start_time", "int64"),
        Feature("segment_end_time", "int64"),
        carried_feature("video_labels", "int64"),
    ]
    own = {"frames": frames, "segments": [*segment, *pooled]}
    return {f"*/{view}": by_name([*common, *own.get(view, pooled)]) for view in views}


def pooled_feature(statistic: str, name: str, size: int, line: Dequantization) -> Feature:
    """Returns the feature that holds one statistic of the feature list `name`.

    Bytes are pooled as they are, so the feature carries the scale and the offset of `line`, with
    which the transform dequantizes the result. Its shape is [size], or [K, size] for `topK`, or []
    for `std_all`.
    """
    scale, offset = line or (1.0, 0.0)
    shape: tuple[int, ...] = (size,)
    axes: tuple[str, ...] = ("channel",)
    if statistic == "std_all":
        shape, axes = (), ()
    elif statistic.startswith("top"):
        shape, axes = (int(statistic[3:]), size), ("rank", "channel")
    if statistic.startswith("std"):
        offset = 0.0  # Adding an offset to the values does not change their spread.
    elif statistic == "x3":
        scale, offset = 1.0, 0.0  # x3 is not linear, so pooling has already dequantized.
    return Feature(f"{statistic}_{name}", shape=shape, axes=axes, scale=scale, offset=offset)
