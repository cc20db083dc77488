"""Declares the keys and quantization of YouTube-8M and AudioSet, and their context features."""

from collections.abc import Mapping, Sequence

from schemas.dataset import by_name
from shardmill.format.features import Feature

ID_KEYS = ("id", "video_id")
CLIP_TIMES = ("start_time_seconds", "end_time_seconds")  # AudioSet has one value of each.


def known_class_count(id_key: str, lists: Sequence[str]) -> int:
    """Returns the number of classes in the public release that has these keys, or 0.

    AudioSet has 527 classes. YouTube-8M has 4,716 where its id is `video_id`, and otherwise 3,862.
    """
    if "audio_embedding" in lists:
        return 527
    if {"rgb", "audio"} & set(lists):
        return 4716 if id_key == "video_id" else 3862
    return 0


def context_features(clip_times: Sequence[str]) -> list[Feature]:
    """Returns the features that every view has: the id, the labels and the given clip times."""
    return [
        Feature("id", "string"),
        Feature("labels", "int64", (None,), ("label",), label=True),
        *(Feature(name, analyzed=False) for name in clip_times),
    ]


def video_level_groups(
    sizes: Mapping[str, int], clip_times: Sequence[str]
) -> dict[str, dict[str, Feature]]:
    """Returns `Schema.groups` for input that is already pooled, which has only the view `all`."""
    pooled = [Feature(name, shape=(size,), axes=("channel",)) for name, size in sizes.items()]
    return {"*/all": by_name([*context_features(clip_times), *pooled])}
