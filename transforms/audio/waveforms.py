"""Waveforms as they are stored."""

import numpy as np

from schemas.audio import FULL_SCALE


def as_16_bit(waveforms: np.ndarray) -> np.ndarray:
    """What lies beyond full scale is clipped."""
    steps = np.rint(waveforms.clip(-1, 1) * FULL_SCALE)
    return np.asarray(steps.clip(max=FULL_SCALE - 1), np.int16)
