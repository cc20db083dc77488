"""Mean and standard deviation of each video and its halves, from one pass of exact sums."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tuned import wire
from benchmarks.tuned.passes import Batch, Job, convert, range_of
from shardmill.format import protos
from shardmill.format.features import Feature
from shardmill.format.records import read_records, record_at_or_after

_SIZES = {"rgb": 1024, "audio": 128}
_FEATURES = [
    Feature("id", "string"),
    Feature("labels", "int64", (None,)),
    Feature("num_frames", "int64"),
    *(
        Feature(f"{s}_{n}", "float32", (size,))
        for s in ("mean", "std")
        for n, size in _SIZES.items()
    ),
]
_TASK_BYTES = 64 << 20
_BATCH = 32
_EXACT = 256  # up to this many frames, a float32 holds the sum of squared bytes exactly
_ONES = np.ones(_EXACT, np.float32)


def main(source: Path, output: Path) -> None:
    tasks = []
    for path in sorted(source.iterdir()):
        size = path.stat().st_size
        cuts = np.linspace(0, size, size // _TASK_BYTES + 2).astype(int).tolist()
        tasks += [(path, start, stop) for start, stop in itertools.pairwise(cuts)]
    convert(Job(_FEATURES, _decode), tasks, output)


def _decode(task: tuple[Path, int, int]) -> Iterator[Batch]:
    path, start, stop = task
    with path.open("rb") as file:
        if not (first := record_at_or_after(file, start)):
            return
        file.seek(0)
        records = read_records(file, str(path), offset=first[0], number=first[1])
        own = itertools.takewhile(lambda record: record.offset < stop, records)
        videos = (_summed(record.data) for record in own)
        while batch := list(itertools.islice(videos, _BATCH)):
            yield from _views(*zip(*batch))


def _summed(data: bytes) -> tuple[Any, Any, int, np.ndarray]:
    """The id, the labels, the number of frames, and sums as [half, power, dimension]."""
    context, lists = map(wire.entries, wire.fields(memoryview(data)))
    sums, at = np.zeros((2, 2, sum(_SIZES.values()))), 0
    for name, size in _SIZES.items():
        head = len(protos.frame_head(size))
        frames = np.frombuffer(lists[name], np.uint8).reshape(-1, head + size)[:, head:]
        count = len(frames)
        for half, part in enumerate((frames[: count // 2], frames[count // 2 :])):
            for start in range(0, len(part), _EXACT):
                block = part[start : start + _EXACT].astype(np.float32)
                ones = _ONES[: len(block)]
                sums[half, 0, at : at + size] += ones @ block
                block *= block
                sums[half, 1, at : at + size] += ones @ block
        at += size
    labels = np.asarray(protos.listed(bytes(context["labels"]), "int64"), np.int64)
    return bytes(wire.only(wire.only(context["id"]))), labels, count, sums


def _views(ids: Any, labels: Any, lengths: Any, summed: Any) -> Iterator[Batch]:
    counts, sums = np.array(lengths), np.stack(summed)
    whole, short = sums[:, 0] + sums[:, 1], counts <= 10
    sums[short] = whole[short, None]
    for view, frames, moments in (
        ("all", counts, whole),
        ("first_half", np.where(short, counts, counts // 2), sums[:, 0]),
        ("second_half", np.where(short, counts, counts - counts // 2), sums[:, 1]),
    ):
        count, total = frames[:, None].astype(float), moments[:, 0]
        step = (4 / 255 / count).astype(np.float32)
        mean = total.astype(np.float32) * step + np.float32(4 / 512 - 2)
        std = np.sqrt((count * moments[:, 1] - total * total).astype(np.float32)) * step
        floats = {}
        for name, values in (("mean", mean), ("std", std)):
            floats[f"{name}_rgb"], floats[f"{name}_audio"] = np.hsplit(values, [_SIZES["rgb"]])
        ranges = {name: range_of(values) for name, values in floats.items() if view == "all"}
        yield Batch(view, {"id": ids, "labels": labels, "num_frames": frames, **floats}, ranges)
