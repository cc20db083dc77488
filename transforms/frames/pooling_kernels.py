"""Holds the Numba kernels for pooling. They give the same bits as the NumPy code in `pooling`."""

import numpy as np

from transforms.kernels import kernel

# A uint32 can hold the sum of the squared bytes of this many frames.
_BLOCK_FRAMES = 1 << 15


@kernel()
def means_and_spreads(frames: np.ndarray, is_short: bool, out: np.ndarray, video: int) -> None:
    """Writes one video's mean and standard deviation for each of the three views into `out`.

    Args:
        frames: The video as uint8 [frames, size].
        is_short: Whether each half is to be the whole video.
        out: A float32 [3, 2, videos, size] array. Its first axis is the whole video, the first half
            and the second half. Its second axis is the mean and the standard deviation.
        video: The video's index on the third axis of `out`.
    """
    count, size = frames.shape
    sums = np.zeros((3, 2, size))
    totals, squares = np.empty(size, np.uint32), np.empty(size, np.uint32)
    for view, first, last in ((1, 0, count // 2), (2, count // 2, count)):
        for start in range(first, last, _BLOCK_FRAMES):
            stop = min(start + _BLOCK_FRAMES, last)
            totals[:] = 0
            squares[:] = 0
            # `ascontiguousarray` tells the compiler that it can take many bytes of a row at a time.
            # The first loop adds four frames in each round, and the second adds the frames left.
            for at in range(start, stop - 3, 4):
                a, b = np.ascontiguousarray(frames[at]), np.ascontiguousarray(frames[at + 1])
                c, d = np.ascontiguousarray(frames[at + 2]), np.ascontiguousarray(frames[at + 3])
                for i in range(size):
                    totals[i] += a[i] + b[i] + c[i] + d[i]
                    squares[i] += a[i] * a[i] + b[i] * b[i] + c[i] * c[i] + d[i] * d[i]
            for at in range(stop - (stop - start) % 4, stop):
                a = np.ascontiguousarray(frames[at])
                for i in range(size):
                    totals[i] += a[i]
                    squares[i] += a[i] * a[i]
            for i in range(size):
                sums[view, 0, i] += totals[i]
                sums[view, 1, i] += squares[i]
    for i in range(size):
        sums[0, 0, i] = sums[1, 0, i] + sums[2, 0, i]
        sums[0, 1, i] = sums[1, 1, i] + sums[2, 1, i]
    for view in range(3):
        own = 0 if is_short else view
        number = np.float64((count, count // 2, count - count // 2)[own])
        total, square = sums[own, 0], sums[own, 1]
        mean, std = out[view, 0, video], out[view, 1, video]
        for i in range(size):
            mean[i] = total[i] / number
            spread = np.float32(number * square[i] - total[i] * total[i])
            std[i] = np.sqrt(max(spread, np.float32(0))) / np.float32(number)


@kernel()
def largest(frames: np.ndarray, count: int) -> np.ndarray:
    """Returns each channel's `count` largest bytes as uint8 [count, size], the largest first.

    Each frame is compared with the kept rows in turn. A row keeps the larger byte of each channel,
    and passes the smaller byte on to the next row.
    """
    size = frames.shape[1]
    top, rest = np.zeros((count, size), np.uint8), np.empty(size, np.uint8)
    for at in range(len(frames)):
        frame = np.ascontiguousarray(frames[at])
        for i in range(size):
            rest[i] = frame[i]
        for rank in range(count):
            kept = top[rank]
            for i in range(size):
                kept[i], rest[i] = max(kept[i], rest[i]), min(kept[i], rest[i])
    return top


@kernel()
def looked_up_sums(frames: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Returns `table[frames].sum(axis=0)` as float64 [size], without building `table[frames]`."""
    sums = np.zeros(frames.shape[1])
    for at in range(len(frames)):
        frame = np.ascontiguousarray(frames[at])
        for i in range(len(sums)):
            sums[i] += table[frame[i]]
    return sums
