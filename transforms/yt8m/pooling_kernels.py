"""The loops over a video's bytes, which give the same bits as `pooling`'s NumPy."""

import numpy as np

from transforms.kernels import kernel

_BLOCK_FRAMES = 1 << 15  # whose squares a uint32 can add up


@kernel()
def means_and_spreads(frames: np.ndarray, is_short: bool, out: np.ndarray, video: int) -> None:
    """Fills `out[view, statistic, video]` for all frames, the first half and the second."""
    count, size = frames.shape
    sums = np.zeros((3, 2, size))
    totals, squares = np.empty(size, np.uint32), np.empty(size, np.uint32)
    for view, first, last in ((1, 0, count // 2), (2, count // 2, count)):
        for start in range(first, last, _BLOCK_FRAMES):
            stop = min(start + _BLOCK_FRAMES, last)
            totals[:] = 0
            squares[:] = 0
            # Told that a row is contiguous, the compiler takes many bytes at a time.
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
    """uint8 [count, size], largest first. Each frame sinks through the rows that are kept."""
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
    """`table[frames].sum(axis=0)`"""
    sums = np.zeros(frames.shape[1])
    for at in range(len(frames)):
        frame = np.ascontiguousarray(frames[at])
        for i in range(len(sums)):
            sums[i] += table[frame[i]]
    return sums
