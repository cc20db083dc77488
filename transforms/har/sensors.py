"""Checks parsed HAR lines, and cuts them into accelerometer and gyroscope arrays."""

from collections.abc import Sequence

import numpy as np

from schemas.errors import BadRecord
from schemas.har import SENSORS
from transforms.columns import Columns
from transforms.io.ledger import Origin


def find_faults(
    values: np.ndarray, num_classes: int, origins: Sequence[Origin]
) -> dict[int, BadRecord]:
    """Returns a fault for each row that is not finite, or whose label is not one-hot.

    Args:
        values: The samples as float32 [samples, readings + classes].
        origins: Where each sample comes from, for the messages.
    """
    hot = values[:, -num_classes:]
    finite = np.asarray(np.isfinite(values).all(axis=1))
    one_hot = ((hot == 0) | (hot == 1)).all(axis=1) & ((hot == 1).sum(axis=1) == 1)
    faults = {}
    for row in np.flatnonzero(~(finite & one_hot)).tolist():
        if finite[row]:
            first, last = values.shape[1] - num_classes + 1, values.shape[1]
            place = f"{origins[row].place}, columns {first} to {last}"
            detail = " ".join(f"{value:g}" for value in hot[row, :20])
            faults[row] = BadRecord("label is not one-hot", detail, place)
        else:
            column = int(np.argmin(np.isfinite(values[row])))
            detail = (
                "NaN" if np.isnan(values[row, column]) else "infinity, or too large for float32"
            )
            faults[row] = BadRecord(
                "not finite", detail, f"{origins[row].place}, column {column + 1}"
            )
    return faults


def cut_sensors(values: np.ndarray, steps: int, step_size: int, layout: str) -> Columns:
    """Returns the features of `schemas.har`, apart from `id`, for a batch of samples.

    Each sensor is float32 [samples, steps, step_size // 2], and has an int64 [samples, steps] mask
    that is 0 for padding. A step is padding if all of its readings are zero.

    Args:
        values: The samples as float32 [samples, steps * step_size + classes].
        layout: `steps` gives each sensor half of every step. `blocks` gives the first half of the
            line to `acc`, and the second half to `gyro`.
    """
    readings = values[:, : steps * step_size].reshape(-1, steps, 2, step_size // 2)
    real = np.asarray(readings.any(axis=(2, 3)))
    masks = np.repeat(real[:, :, None], 2, axis=2).astype(np.int64)
    if layout == "blocks":
        readings = readings.reshape(-1, 2, steps, step_size // 2).swapaxes(1, 2)
        masks = masks.reshape(-1, 2, steps).swapaxes(1, 2)
    columns = {"label": values[:, steps * step_size :].argmax(axis=1), "length": real.sum(axis=1)}
    for index, name in enumerate(SENSORS):
        columns[name], columns[f"{name}_mask"] = readings[:, :, index], masks[:, :, index]
    return columns
