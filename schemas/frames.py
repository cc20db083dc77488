"""Declares the views of a sequence of frames, and the features that each view has."""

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


def frame_level_groups(
    sizes: Mapping[str, int],
    context: Sequence[Feature],
    views: Sequence[str],
    statistics: Sequence[str],
    quantized_range: tuple[float, float],
) -> dict[str, dict[str, Feature]]:
    """Returns the features of each view of frame-level input, in the form of `Schema.groups`.

    Args:
        sizes: The number of values in one frame of each feature list, such as 1,024 for `rgb`.
        context: The features that every view has, such as the id.
        views: The views to write.
        statistics: The statistics that the pooled views and `segments` have for each feature list.
        quantized_range: The values that the bytes 0 to 255 stand for.
    """
    scale, offset = dequantization(*quantized_range)
    common = [*context, Feature("num_frames", "int64")]
    pooled = [
        pooled_feature(statistic, name, size, scale, offset)
        for statistic in statistics
        for name, size in sizes.items()
    ]
    frames = [
        Feature(
            name,
            shape=(None, size),
            axes=("time", "channel"),
            encoding="raw",
            stored_dtype="uint8",
            scale=scale,
            offset=offset,
            length="num_frames",
        )
        for name, size in sizes.items()
    ]
    segment = [
        Feature("segment_label", "int64"),
        Feature("segment_score", analyzed=False),
        Feature("segment_start_time", "int64"),
        Feature("segment_end_time", "int64"),
        carried_feature("video_labels", "int64"),
    ]
    own = {"frames": frames, "segments": [*segment, *pooled]}
    return {f"*/{view}": by_name([*common, *own.get(view, pooled)]) for view in views}


def pooled_feature(statistic: str, name: str, size: int, scale: float, offset: float) -> Feature:
    """Returns the feature that holds one statistic of the feature list `name`.

    Frames are pooled as bytes, so the feature carries the `scale` and `offset` with which the
    transform dequantizes the result. Its shape is [size], or [K, size] for `topK`, or [] for
    `std_all`.
    """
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
