"""Takes windows of raw values for serving, in TensorFlow operations and in Python.

A served window is already cut and has the data set's rate, so only its scaling is left to do.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.front_end import FrontEnd, as_staged


def for_windows(sensors: Mapping[str, Feature]) -> FrontEnd:
    """Returns a front end for a dict of float32 [batch, steps, channels], by sensor.

    If there is one sensor, it also takes that sensor's tensor alone.
    """
    by_sensor = as_staged(sensors.values())
    if len(sensors) > 1:
        return by_sensor

    def decode(batch: Any) -> dict[str, Any]:
        return by_sensor.decode(batch if isinstance(batch, dict) else dict.fromkeys(sensors, batch))

    [specs] = by_sensor.specs
    return FrontEnd([*specs.values(), specs], decode)


def as_batch(raw: Any, sensors: Mapping[str, Feature]) -> dict[str, np.ndarray]:
    """Returns what `load_transform` was given as float32 [batch, steps, channels], by sensor.

    Args:
        raw: A dict with a window [steps, channels] or a batch of windows for each sensor, or a list
            of dicts with a window each. If there is one sensor, its array may be given alone.
        sensors: The features of the data set's sensors, by name.

    Raises:
        ValueError: A sensor is missing, or its values have another shape or are not finite.
    """
    if isinstance(raw, list | tuple) and raw and all(isinstance(one, Mapping) for one in raw):
        parts = [as_batch(one, sensors) for one in raw]
        return {name: np.concatenate([part[name] for part in parts]) for name in sensors}
    if len(sensors) == 1 and not isinstance(raw, Mapping | str | bytes):
        raw = dict.fromkeys(sensors, raw)
    if not isinstance(raw, Mapping) or set(raw) != set(sensors):
        shapes = ", ".join(f"{name} {list(feature.shape)}" for name, feature in sensors.items())
        raise ValueError(f"A raw input must be a dict with a window of each sensor: {shapes}.")
    batch = {name: _windows_of(feature, raw[name]) for name, feature in sensors.items()}
    if len({len(windows) for windows in batch.values()}) > 1:
        raise ValueError("The sensors differ in batch size.")
    return batch


def _windows_of(sensor: Feature, values: Any) -> np.ndarray:
    """Returns one window or a batch of windows as a checked float32 [batch, steps, channels]."""
    shape = np.shape(values)
    if len(shape) > 3 or shape[-2:] != sensor.shape:
        raise ValueError(
            f"{sensor.name} has the shape {list(shape)}, and a window is {list(sensor.shape)}."
        )
    windows = cols.as_column(sensor, np.reshape(values, (-1, *shape[-2:])))
    is_finite = np.isfinite(windows).all(axis=(1, 2))
    if not is_finite.all():
        raise ValueError(f"input {is_finite.argmin()}: {sensor.name} is not finite")
    return windows
