"""Back from what a model sees to the units and class ids of the source."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill import locations
from shardmill.format import scaling
from shardmill.format.manifest import read_manifest


def unscale(path: locations.PathLike, values: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes a data set's `--normalize` on an example or a batch, as arrays or tensors.

    The result is in the units of the manifest's statistics. Other features pass through. In a
    feature that has padding or no-data, an exact zero marks them and stays zero; with its
    length feature at hand, the length decides.
    """
    manifest = read_manifest(path)
    normalization = manifest["transform"]["normalization"]
    features = manifest.features
    result = dict(values)
    for name in values.keys() & normalization.keys() & features.keys():
        feature, given = features[name], values[name]
        xp: Any = sys.modules["tensorflow"] if _is_tensor(given) else np
        ragged = hasattr(given, "flat_values")
        dense = given.flat_values if ragged else given if xp is not np else np.asarray(given)
        scale, offset = (np.array(normalization[name][key]) for key in ("scale", "offset"))
        added_axis = feature.num_channels > 1 and dense.shape[-1] == 1
        if added_axis:
            scale, offset = scale[..., None], offset[..., None]
        restored = scaling.cast(
            (scaling.cast(dense, "float64", xp) - offset) / scale, "float32", xp
        )
        if feature.length and feature.length in values and not feature.mask and not ragged:
            trailing = [None] * (len(feature.shape) - 1 + added_axis)
            steps = np.arange(dense.shape[-len(trailing) - 1], dtype=np.int64)
            length = values[feature.length] if xp is not np else np.asarray(values[feature.length])
            real = (length[..., None] > steps)[(..., *trailing)]
            if feature.nodata is not None:
                real = real & (dense != 0)
            restored = xp.where(real, restored, np.float32(0))
        elif feature.nodata is not None:
            restored = xp.where(dense != 0, restored, np.float32(0))
        elif (feature.mask or feature.length) and not ragged:
            within_step = tuple(range(1 - len(feature.shape) - added_axis, 0))
            any_of = np.any if xp is np else xp.reduce_any
            restored = xp.where(any_of(dense != 0, within_step, keepdims=True), restored, 0)
        result[name] = given.with_flat_values(restored) if ragged else restored
    return result


def original_class_ids(path: locations.PathLike, labels: Any) -> np.ndarray:
    """Maps labels or predicted class indices to the ids of the source's class list. -1 stays."""
    class_ids = read_manifest(path).json.get("class_ids")
    if class_ids is None:
        raise ValueError(f"{path} has no class ids of its own: its labels are the source's")
    indices = np.asarray(labels)
    if indices.dtype.kind not in "iu" or ((indices < -1) | (indices >= len(class_ids))).any():
        raise ValueError(
            f"labels must be whole numbers from -1 to {len(class_ids) - 1}; "
            "take the argmax of class scores first"
        )
    return np.asarray(np.array([*class_ids, -1], np.int64)[indices])


def _is_tensor(value: Any) -> bool:
    return "tensorflow" in sys.modules and sys.modules["tensorflow"].is_tensor(value)
