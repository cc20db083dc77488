"""Computes statistics over frames of floats. `pooling` does the same for bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schemas.frames import Cuts

# Frames are widened to float64 in blocks of this many values, which stay in the processor's cache.
_BLOCK_VALUES = 1 << 17
_FROM_MOMENTS = ("mean", "std", "std_all")


class _Moments(NamedTuple):
    """The number of some frames, and each channel's mean and sum of squared distances from it.

    Plain sums of squares would lose the spread of values that lie far from zero.
    """

    frames: int
    mean: np.ndarray
    squares: np.ndarray

    def joined(self, other: "_Moments") -> "_Moments":
        frames, gap = self.frames + other.frames, other.mean - self.mean
        between = gap * gap * (self.frames * other.frames / frames)
        mean = self.mean + gap * (other.frames / frames)
        return _Moments(frames, mean, self.squares + other.squares + between)


class FloatPooling:
    """Pools a batch of videos one at a time, in float64.

    Args:
        views: The views to compute, among `all`, the halves and the parts.
        statistics: The statistics to compute, such as `mean` and `top5`.
        cuts: Which frames each view covers.
    """

    def __init__(self, views: Sequence[str], statistics: Sequence[str], cuts: Cuts) -> None:
        self._cuts = cuts
        self._rows: dict[str, dict[str, list[np.ndarray]]] = {
            view: {name: [] for name in statistics} for view in views
        }

    # A result that overflows is not finite, and the decode loop rejects its record for that.
    @np.errstate(over="ignore", invalid="ignore")
    def add(self, frames: np.ndarray) -> None:
        """Pools one video of floats [frames, size]. No reference to `frames` is kept."""
        known: dict[tuple[int, int], _Moments] = {}
        for view, rows in self._rows.items():
            start, stop = self._cuts.span(view, len(frames))
            for name, own in rows.items():
                if name in _FROM_MOMENTS:
                    values = _from_moments(name, _moments(frames, start, stop, known))
                else:
                    values = _from_frames(name, frames[start:stop])
                own.append(np.array(values, np.float32))

    def result(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns `result[view][statistic]` as float32 [videos, ...], for the videos added."""
        return {
            view: {name: np.stack(own) for name, own in rows.items()}
            for view, rows in self._rows.items()
        }


def _moments(
    frames: np.ndarray, start: int, stop: int, known: dict[tuple[int, int], _Moments]
) -> _Moments:
    """Returns the moments of `frames[start:stop]`, and keeps them in `known`.

    The whole video is always joined from its halves, so the three usual views take one pass.
    """
    if (start, stop) not in known:
        count = stop - start
        if count > 1 and (count == len(frames) or count * frames.shape[1] > _BLOCK_VALUES):
            middle = start + count // 2
            first = _moments(frames, start, middle, known)
            known[start, stop] = first.joined(_moments(frames, middle, stop, known))
        else:
            block = frames[start:stop].astype(np.float64, order="C")
            mean = block.sum(axis=0) / count
            block -= mean
            known[start, stop] = _Moments(count, mean, np.einsum("ij,ij->j", block, block))
    return known[start, stop]


def _from_moments(statistic: str, moments: _Moments) -> np.ndarray:
    """Returns `mean`, `std` or `std_all` of one view."""
    if statistic == "mean":
        return moments.mean
    variance = moments.squares / moments.frames
    if statistic == "std_all":
        variance = variance.mean() + moments.mean.var()
    return np.asarray(np.sqrt(variance))


def _from_frames(statistic: str, frames: np.ndarray) -> np.ndarray:
    """Returns `min`, `max`, `x3` or `topK` of one view's [frames, size]."""
    if statistic in ("min", "max"):
        return np.asarray(getattr(frames, statistic)(axis=0))
    if statistic == "x3":
        cubes = np.einsum("ij,ij,ij->j", frames, frames, frames, dtype=np.float64)
        return np.asarray(np.cbrt(cubes / len(frames)))
    # topK lists the largest value first. A view with fewer than K frames repeats its smallest.
    ranks = np.minimum(np.arange(int(statistic[3:])), len(frames) - 1)
    return np.asarray(np.sort(frames, axis=0)[-1 - ranks])
