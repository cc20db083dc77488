"""YouTube-8M and AudioSet: their keys, their quantization, and the views that are written."""

import re
from collections.abc import Mapping, Sequence

from schemas.dataset import by_name
from shardmill.format.features import Feature

ID_KEYS = ("id", "video_id")
POOLED_VIEWS = ("all", "first_half", "second_half")
VIEWS = (*POOLED_VIEWS, "frames", "segments")
SHORT_VIDEO = 10  # frames; each half of such a video is the whole of it
SEGMENT_FRAMES = 5
SEGMENT_LISTS = {
    "segment_labels": "int64",
    "segment_start_times": "int64",
    "segment_end_times": "int64",
    "segment_scores": "float32",
}
CLIP_TIMES = ("start_time_seconds", "end_time_seconds")  # AudioSet's; one value each

_STATISTIC = r"mean|std_all|std|min|max|x3|top[1-9]\d{0,2}"


def check_statistics(names: Sequence[str]) -> None:
    for name in names:
        if not re.fullmatch(_STATISTIC, name):
            raise ValueError(
                f"{name!r} is not one of mean, std, min, max, x3, std_all, or topK with K from 1 "
                "to 999, such as top5"
            )


def pooled_list(feature_name: str) -> str | None:
    """`rgb` for `mean_rgb`; None for a name that is no statistic of a feature list."""
    found = re.fullmatch(f"(?:{_STATISTIC})_(.+)", feature_name)
    return found[1] if found else None


def dequantization(low: float, high: float) -> tuple[float, float]:
    """The scale and offset that turn a byte into its value."""
    return (high - low) / 255, (high - low) / 512 + low


def known_class_count(id_key: str, lists: Sequence[str]) -> int:
    """The vocabulary size of the release that these keys belong to, or 0."""
    if "audio_embedding" in lists:
        return 527
    if {"rgb", "audio"} & set(lists):
        return 4716 if id_key == "video_id" else 3862
    return 0


def context_features(clip_times: Sequence[str]) -> list[Feature]:
    return [
        Feature("id", "string"),
        Feature("labels", "int64", (None,), ("label",), label=True),
        *(Feature(name, analyzed=False) for name in clip_times),
    ]


def carried_feature(name: str, dtype: str) -> Feature:
    """Any other context feature is a list, because its length is known only when all is read."""
    return Feature(name, dtype, (None,), ("value",), analyzed=False)


def frame_level_groups(
    sizes: Mapping[str, int],
    clip_times: Sequence[str],
    views: Sequence[str],
    statistics: Sequence[str],
    quantized_range: tuple[float, float],
) -> dict[str, dict[str, Feature]]:
    scale, offset = dequantization(*quantized_range)
    common = [*context_features(clip_times), Feature("num_frames", "int64")]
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


def video_level_groups(
    sizes: Mapping[str, int], clip_times: Sequence[str]
) -> dict[str, dict[str, Feature]]:
    pooled = [Feature(name, shape=(size,), axes=("channel",)) for name, size in sizes.items()]
    return {"*/all": by_name([*context_features(clip_times), *pooled])}


def pooled_feature(statistic: str, name: str, size: int, scale: float, offset: float) -> Feature:
    """Pooling works on the bytes, and the transform dequantizes what it gives."""
    shape: tuple[int, ...] = (size,)
    axes: tuple[str, ...] = ("channel",)
    if statistic == "std_all":
        shape, axes = (), ()
    elif statistic.startswith("top"):
        shape, axes = (int(statistic[3:]), size), ("rank", "channel")
    if statistic.startswith("std"):
        offset = 0.0  # a spread does not move with the values
    elif statistic == "x3":
        scale, offset = 1.0, 0.0  # not linear, so pooling has had to dequantize
    return Feature(f"{statistic}_{name}", shape=shape, axes=axes, scale=scale, offset=offset)
