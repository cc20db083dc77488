"""Statistics over a video's frames, for the whole video and for each half."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from schemas.yt8m import SHORT_VIDEO
from transforms import kernels
from transforms.yt8m import pooling_kernels

# Up to this many frames, a float32 holds the sum of squared bytes exactly.
_EXACT_FRAMES = 256
_ONES = np.ones(_EXACT_FRAMES, np.float32)
_VIEWS, _BY_SUMS = ("all", "first_half", "second_half"), ("mean", "std", "std_all")
_MOST_RANKS = 64  # for more, sorting is faster than the kernel


def view_of(frames: np.ndarray, view: str) -> np.ndarray:
    if view == "all" or len(frames) <= SHORT_VIDEO:
        return frames
    half = len(frames) // 2
    return frames[:half] if view == "first_half" else frames[half:]


def pool_frames(
    videos: Sequence[np.ndarray],
    views: Sequence[str],
    statistics: Sequence[str],
    dequantization: tuple[float, float],
) -> dict[str, dict[str, np.ndarray]]:
    """Pools uint8 [frames, size] videos into view -> statistic -> float32 [videos, ...].

    The results are in the bytes' own units, for the transform to dequantize. Only `x3`, which is
    not linear, is dequantized here. One pass of exact sums over the halves serves all views.
    """
    by_sums = [statistic for statistic in statistics if statistic in _BY_SUMS]
    from_sums = _compiled if kernels.in_use() and "std_all" not in by_sums else _with_numpy
    pooled = from_sums(videos, views, by_sums) if by_sums else {}
    for view, statistic in itertools.product(views, statistics):
        if statistic not in by_sums:
            parts = (view_of(frames, view) for frames in videos)
            rows = [_from_frames(part, statistic, dequantization) for part in parts]
            pooled[view, statistic] = np.stack(rows, dtype=np.float32)
    return {view: {name: pooled[view, name] for name in statistics} for view in views}


def _compiled(
    videos: Sequence[np.ndarray], views: Sequence[str], statistics: Sequence[str]
) -> dict[tuple[str, str], np.ndarray]:
    out = np.empty((3, 2, len(videos), videos[0].shape[1]), np.float32)
    for index, frames in enumerate(videos):
        pooling_kernels.means_and_spreads(frames, len(frames) <= SHORT_VIDEO, out, index)
    return {
        (view, statistic): out[_VIEWS.index(view), _BY_SUMS.index(statistic)]
        for view, statistic in itertools.product(views, statistics)
    }


def _with_numpy(
    videos: Sequence[np.ndarray], views: Sequence[str], statistics: Sequence[str]
) -> dict[tuple[str, str], np.ndarray]:
    counts = np.array([len(frames) for frames in videos], np.float64)[:, None]
    sums = np.zeros((2, 2, len(videos), videos[0].shape[1]))  # half, power, video, dimension
    for index, frames in enumerate(videos):
        half = len(frames) // 2
        _add_sums(frames[:half], sums[0, :, index])
        _add_sums(frames[half:], sums[1, :, index])
    whole = sums[0] + sums[1]
    short = counts[:, 0] <= SHORT_VIDEO
    sums[:, :, short] = whole[:, short]
    moments = {
        "all": (counts, *whole),
        "first_half": (np.where(short[:, None], counts, counts // 2), *sums[0]),
        "second_half": (np.where(short[:, None], counts, counts - counts // 2), *sums[1]),
    }
    pooled = {}
    for view, statistic in itertools.product(views, statistics):
        count, total, squares = moments[view]
        if statistic == "mean":
            values = total / count
        elif statistic == "std":
            values = _std(count, total, squares)
        else:
            values = _std(count[:, 0] * total.shape[1], total.sum(1), squares.sum(1))
        pooled[view, statistic] = values.astype(np.float32, copy=False)
    return pooled


def _add_sums(frames: np.ndarray, sums: np.ndarray) -> None:
    for start in range(0, len(frames), _EXACT_FRAMES):
        block = frames[start : start + _EXACT_FRAMES].astype(np.float32)
        ones = _ONES[: len(block)]  # BLAS adds up columns faster than `sum`
        sums[0] += ones @ block
        block *= block
        sums[1] += ones @ block


def _std(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    # Both products are the same whole number for a constant, so its spread is exactly 0.
    spread = count * squares
    spread -= total * total
    return np.asarray(np.sqrt(np.maximum(spread.astype(np.float32), 0)) / np.float32(count))


def _from_frames(
    frames: np.ndarray, statistic: str, dequantization: tuple[float, float]
) -> np.ndarray:
    if statistic in ("min", "max"):
        return np.asarray(getattr(frames, statistic)(axis=0))
    if statistic == "x3":
        cubes = _cubes(*dequantization)
        blocks = (frames[at : at + _EXACT_FRAMES] for at in range(0, len(frames), _EXACT_FRAMES))
        if kernels.in_use():
            total = sum(pooling_kernels.looked_up_sums(block, cubes) for block in blocks)
        else:
            total = sum(cubes[block].sum(axis=0) for block in blocks)
        return np.asarray(np.cbrt(total / len(frames)))
    # Largest first. A view with fewer than k frames repeats its smallest value.
    ranks = np.minimum(np.arange(int(statistic[3:])), len(frames) - 1)
    if kernels.in_use() and len(ranks) <= _MOST_RANKS:
        return np.asarray(pooling_kernels.largest(frames, len(ranks))[ranks])
    return np.asarray(np.sort(frames.T, axis=1, kind="stable").T[-1 - ranks])


@functools.lru_cache(4)
def _cubes(scale: float, offset: float) -> np.ndarray:
    return (np.arange(256) * scale + offset) ** 3
