"""Count, mean and spread in a form that merges without cancelling."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """float64 arrays of one shape. `m2` is the sum of squared distances from the mean.

    Where `size` is 0, `mean` and `m2` are 0 too.
    """

    size: np.ndarray
    mean: np.ndarray
    m2: np.ndarray


def merged(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of values together, by the formula of Chan, Golub and LeVeque."""
    size = a.size + b.size
    share = b.size / np.maximum(size, 1)
    step = b.mean - a.mean
    return Moments(size, a.mean + step * share, a.m2 + b.m2 + a.size * share * step * step)
