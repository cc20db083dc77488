"""Statistics over a video's frames, for the whole video and for each half."""

import itertools
from collections.abc import Sequence

import numpy as np

from schemas.yt8m import SHORT_VIDEO

# Up to this many frames, a float32 holds the sum of squared bytes exactly.
_EXACT_FRAMES = 256
_ONES = np.ones(_EXACT_FRAMES, np.float32)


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
    counts = np.array([len(frames) for frames in videos], np.float64)[:, None]
    sums = np.zeros((2, 2, len(videos), videos[0].shape[1]))  # half, power, video, dimension
    if {"mean", "std", "std_all"} & set(statistics):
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

    pooled: dict[str, dict[str, np.ndarray]] = {view: {} for view in views}
    for view, statistic in itertools.product(views, statistics):
        count, total, squares = moments[view]
        if statistic == "mean":
            values = total / count
        elif statistic == "std":
            values = _std(count, total, squares)
        elif statistic == "std_all":
            values = _std(count[:, 0] * total.shape[1], total.sum(1), squares.sum(1))
        else:
            parts = (view_of(frames, view) for frames in videos)
            values = np.stack([_from_frames(part, statistic, dequantization) for part in parts])
        pooled[view][statistic] = values.astype(np.float32, copy=False)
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
        cubes = (np.arange(256) * dequantization[0] + dequantization[1]) ** 3
        blocks = (frames[at : at + _EXACT_FRAMES] for at in range(0, len(frames), _EXACT_FRAMES))
        return np.asarray(np.cbrt(sum(cubes[block].sum(axis=0) for block in blocks) / len(frames)))
    # Largest first. A view with fewer than k frames repeats its smallest value.
    ranks = np.minimum(np.arange(int(statistic[3:])), len(frames) - 1)
    return np.asarray(np.sort(frames.T, axis=1, kind="stable").T[-1 - ranks])
