"""The mean and standard deviation of each `.npy` sequence and of its halves."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.tuned.passes import Batch, Job, convert, range_of
from shardmill.format.features import Feature

_SIZE = 512
_FEATURES = [
    Feature("id", "string"),
    Feature("num_frames", "int64"),
    Feature("mean_x", "float32", (_SIZE,)),
    Feature("std_x", "float32", (_SIZE,)),
]
_SHORT = 10  # Each half of a sequence of up to this many frames is the whole sequence.
_TASK, _BATCH = 512, 32


def main(source: Path, output: Path) -> None:
    files = [
        (str(path), path.relative_to(source).as_posix().removesuffix(".npy").encode())
        for path in source.rglob("*.npy")
    ]
    tasks = (files[start : start + _TASK] for start in range(0, len(files), _TASK))
    convert(Job(_FEATURES, _decode), tasks, output)


def _decode(files: list[tuple[str, bytes]]) -> Iterator[Batch]:
    for start in range(0, len(files), _BATCH):
        paths, ids = zip(*files[start : start + _BATCH])
        counts, means, squares = _moments_of_halves(paths)
        # The whole follows from its halves, so no frame is read for it again.
        weights = (counts / counts.sum(axis=0)).astype(np.float32)[..., None]
        mean = (weights * means).sum(axis=0)
        between = counts.astype(np.float32)[..., None] * (means - mean) ** 2
        whole = counts.sum(axis=0), mean, (squares + between).sum(axis=0)
        short = whole[0] <= _SHORT
        for of_halves, of_whole in zip((counts, means, squares), whole):
            of_halves[:, short] = of_whole[short]
        views = zip(("all", "first_half", "second_half"), (whole, *zip(counts, means, squares)))
        for view, (frames, mean, summed) in views:
            floats = {"mean_x": mean, "std_x": np.sqrt(summed / frames[:, None].astype(np.float32))}
            ranges = {name: range_of(values) for name, values in floats.items() if view == "all"}
            yield Batch(view, {"id": ids, "num_frames": frames, **floats}, ranges)


def _moments_of_halves(paths: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the numbers of frames, the means, and the sums of squared deviations from the means.

    The first array is [half, sequence], and the other two are [half, sequence, dimension].
    """
    counts = np.zeros((2, len(paths)), np.int64)
    means, squares = np.zeros((2, 2, len(paths), _SIZE), np.float32)
    for row, path in enumerate(paths):
        frames = np.load(path)
        middle = len(frames) // 2
        for half, part in enumerate((frames[:middle], frames[middle:])):
            counts[half, row] = len(part)
            ones = np.ones(len(part), np.float32)  # A product with ones is faster than `sum`.
            means[half, row] = ones @ part / max(len(part), 1)
            part -= means[half, row]
            part *= part
            squares[half, row] = ones @ part
    return counts, means, squares
