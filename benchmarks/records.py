"""One input record to its output values, as a user's script would do it, for both baselines."""

import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf


def video_views(serialized: bytes) -> Iterator[tuple[str, dict[str, Any]]]:
    video = tf.train.SequenceExample.FromString(serialized)
    frames = {}
    for name, size in (("rgb", 1024), ("audio", 128)):
        steps = video.feature_lists.feature_list[name].feature
        data = np.frombuffer(b"".join(step.bytes_list.value[0] for step in steps), np.uint8)
        frames[name] = data.reshape(-1, size).astype(np.float32) * (4 / 255) + (4 / 512 - 2)
    count = len(frames["rgb"])
    halves = (
        (slice(None), slice(None)) if count <= 10 else (slice(count // 2), slice(count // 2, None))
    )
    for view, part in zip(("all", "first_half", "second_half"), (slice(None), *halves)):
        record = {
            "id": video.context.feature["id"].bytes_list.value[0],
            "labels": list(video.context.feature["labels"].int64_list.value),
            "num_frames": len(frames["rgb"][part]),
        }
        for name, values in frames.items():
            record[f"mean_{name}"] = values[part].mean(axis=0)
            record[f"std_{name}"] = values[part].std(axis=0)
        yield view, record


def har_members(path: str) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(path, "r|gz") as archive:
        for member in archive:
            if member.name.endswith(".csv") and (file := archive.extractfile(member)):
                yield member.name, file.read()


def har_sample(member: tuple[str, bytes]) -> tuple[str, dict[str, Any]]:
    name, line = member
    values = np.array(line.split(b","), np.float32)
    steps = values[:2400].reshape(20, 120)
    return name.split("/")[-2], {
        "id": name.encode(),
        "acc": steps[:, :60].ravel(),
        "gyro": steps[:, 60:].ravel(),
        "label": int(values[2400:].argmax()),
        "length": int(steps.any(axis=1).sum()),
    }
