"""Computes statistics over a video's frames, for the whole video and for its other views."""

import functools
from collections.abc import Sequence

import numpy as np

from schemas.frames import Cuts, Dequantization
from transforms import kernels
from transforms.frames import pooling_kernels
from transforms.frames.float_pooling import FloatPooling

# Up to this many frames, a float32 holds the sum of squared bytes exactly.
_EXACT_FRAMES = 256
_ONES = np.ones(_EXACT_FRAMES, np.float32)
# The kernel stores its results in the order of these views, and of these statistics.
_VIEWS = ("all", "first_half", "second_half")
_FROM_SUMS = ("mean", "std", "std_all")
# For a topK with a larger K than this, sorting is faster than the kernel.
_MAX_KERNEL_RANKS = 64
_USUAL_CUTS = Cuts()


def pool_frames(
    videos: Sequence[np.ndarray],
    views: Sequence[str],
    statistics: Sequence[str],
    dequantization: Dequantization,
    cuts: Cuts = _USUAL_CUTS,
) -> dict[str, dict[str, np.ndarray]]:
    """Returns `result[view][statistic]` as float32 [videos, ...], for videos of [frames, size].

    `Pooling` and `FloatPooling` describe the arguments and the units of the result.
    """
    pooling = new_pooling(views, statistics, dequantization, cuts, len(videos), videos[0].shape[1])
    for frames in videos:
        pooling.add(frames)
    return pooling.result()


def new_pooling(
    views: Sequence[str],
    statistics: Sequence[str],
    dequantization: Dequantization,
    cuts: Cuts,
    capacity: int,
    size: int,
) -> "Pooling | FloatPooling":
    """Returns the pooling for bytes, or that for floats if there is no `dequantization`."""
    if dequantization is None:
        return FloatPooling(views, statistics, cuts)
    return Pooling(views, statistics, dequantization, cuts, capacity, size)


class Pooling:
    """Pools a batch of videos one at a time, while each video is still in the processor's cache.

    The results are in the units of the bytes, from 0 to 255, and the transform dequantizes them
    later. Only `x3` is dequantized here, because it is not linear. The mean and the standard
    deviation of all three views follow from one pass of exact sums over the two halves.

    Args:
        views: The views to compute, among `all`, the halves and the parts.
        statistics: The statistics to compute, such as `mean` and `top5`.
        dequantization: The scale and offset that turn a byte into its value.
        cuts: Which frames each view covers.
        capacity: The largest number of videos that will be added.
        size: The count of bytes in a frame.
    """

    def __init__(
        self,
        views: Sequence[str],
        statistics: Sequence[str],
        dequantization: tuple[float, float],
        cuts: Cuts,
        capacity: int,
        size: int,
    ) -> None:
        self._views = views
        self._statistics = statistics
        self._dequantization = dequantization
        self._cuts = cuts
        self._lengths: list[int] = []
        # The statistics that do not follow from the sums of the halves get a row for each video.
        self._rows: dict[tuple[str, str], list[np.ndarray]] = {
            (view, name): []
            for view in views
            for name in statistics
            if name not in _FROM_SUMS or view not in _VIEWS
        }
        self._sums = self._means_and_stds = None
        if not {*views} & {*_VIEWS} or not {*statistics} & {*_FROM_SUMS}:
            return
        if kernels.in_use() and "std_all" not in statistics:
            # The axes are the view, the statistic (mean or std), the video and the channel.
            self._means_and_stds = np.empty((3, 2, capacity, size), np.float32)
        else:
            # The axes are the half, the power (values or squares), the video and the channel.
            self._sums = np.zeros((2, 2, capacity, size))

    def add(self, frames: np.ndarray) -> None:
        """Pools one video of uint8 [frames, size]. No reference to `frames` is kept."""
        index, half = len(self._lengths), len(frames) // 2
        self._lengths.append(len(frames))
        if self._means_and_stds is not None:
            is_short = len(frames) <= self._cuts.short_frames
            pooling_kernels.means_and_spreads(frames, is_short, self._means_and_stds, index)
        elif self._sums is not None:
            _add_sums(frames[:half], self._sums[0, :, index])
            _add_sums(frames[half:], self._sums[1, :, index])
        for (view, name), rows in self._rows.items():
            start, stop = self._cuts.span(view, len(frames))
            rows.append(_from_frames(frames[start:stop], name, self._dequantization))

    def result(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns `result[view][statistic]` as float32 [videos, ...], for the videos added."""
        count = len(self._lengths)
        if self._sums is not None:
            sums_by_view = _sums_by_view(
                np.array(self._lengths, np.float64),
                self._sums[:, :, :count],
                self._cuts.short_frames,
            )

        def column(view: str, name: str) -> np.ndarray:
            if (view, name) in self._rows:
                return np.stack(self._rows[view, name], dtype=np.float32)
            if self._means_and_stds is not None:
                return self._means_and_stds[_VIEWS.index(view), _FROM_SUMS.index(name), :count]
            return _from_sums(name, *sums_by_view[view]).astype(np.float32, copy=False)

        return {v: {name: column(v, name) for name in self._statistics} for v in self._views}


def _sums_by_view(
    lengths: np.ndarray, sums: np.ndarray, short_frames: int
) -> dict[str, tuple[np.ndarray, ...]]:
    """Returns each view's counts of frames [videos, 1], sums and sums of squares [videos, size].

    `sums` is float64 [half, power, videos, size]. For a short video, both of its halves are
    overwritten with the sums of the whole video.
    """
    counts, short = lengths[:, None], lengths <= short_frames
    whole = sums[0] + sums[1]
    sums[:, :, short] = whole[:, short]
    return {
        "all": (counts, *whole),
        "first_half": (np.where(short[:, None], counts, counts // 2), *sums[0]),
        "second_half": (np.where(short[:, None], counts, counts - counts // 2), *sums[1]),
    }


def _from_sums(
    statistic: str, count: np.ndarray, total: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    """Returns `mean`, `std` or `std_all` for each video, from one view's sums."""
    if statistic == "mean":
        return np.asarray(total / count)
    if statistic == "std":
        return _std(count, total, squares)
    return _std(count[:, 0] * total.shape[1], total.sum(1), squares.sum(1))


def _add_sums(frames: np.ndarray, sums: np.ndarray) -> None:
    """Adds the frames' exact sums and sums of squares to `sums`, which is float64 [2, size]."""
    for start in range(0, len(frames), _EXACT_FRAMES):
        block = frames[start : start + _EXACT_FRAMES].astype(np.float32)
        ones = _ONES[: len(block)]  # A matrix product adds up columns faster than `sum` does.
        sums[0] += ones @ block
        block *= block
        sums[1] += ones @ block


def _std(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Returns the population standard deviation, from exact sums and sums of squares."""
    # For constant values, both products are the same whole number, so the result is exactly 0.
    spread = count * squares
    spread -= total * total
    return np.asarray(np.sqrt(np.maximum(spread.astype(np.float32), 0)) / np.float32(count))


def _from_frames(
    frames: np.ndarray, statistic: str, dequantization: tuple[float, float]
) -> np.ndarray:
    """Returns a statistic of one view's uint8 [frames, size]."""
    if statistic in _FROM_SUMS:
        sums = np.zeros((2, 1, frames.shape[1]))
        _add_sums(frames, sums[:, 0])
        return np.asarray(_from_sums(statistic, np.full((1, 1), float(len(frames))), *sums)[0])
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
    # topK lists the largest value first. A view with fewer than K frames repeats its smallest.
    ranks = np.minimum(np.arange(int(statistic[3:])), len(frames) - 1)
    if kernels.in_use() and len(ranks) <= _MAX_KERNEL_RANKS:
        return np.asarray(pooling_kernels.largest(frames, len(ranks))[ranks])
    return np.asarray(np.sort(frames.T, axis=1, kind="stable").T[-1 - ranks])


@functools.lru_cache(4)
def _cubes(scale: float, offset: float) -> np.ndarray:
    """Returns the cube of the dequantized value of each of the 256 bytes."""
    return (np.arange(256) * scale + offset) ** 3
